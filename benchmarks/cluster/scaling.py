"""The driver's cost for a request as workers are added, and for merging as hosts are.

    python benchmarks/cluster/scaling.py driver          needs root
    python benchmarks/cluster/scaling.py merging RUN     a run of `diagnose --ray`, with one worker

The peer of the first is the same load without Ray; that of the second, the smallest merge.
"""

import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace
from namespace_hosts import lab_hosts, ray_cluster
from replica_servers import serving

from stallscope import Load
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.engines.address import parse_address
from stallscope.run.catalogue import CLIENT_TABLES
from stallscope.run.fleet_tables import ClockReading
from stallscope.run.manifest import Host, part_folder
from stallscope.run.reader import read_run
from stallscope.run.schema import file_name
from stallscope.run.tables import ClientTime
from stallscope.run.writer import RunWriter
from stallscope.units import counted
from stallscope.workflows.recording import record

WORKERS, HOSTS, ROUNDS = (1, 2, 4, 8), (2, 4, 8, 16, 32, 64), 3
RATE_EACH, SECONDS, TOKENS = 50, 12, 16
SERVER = Path(__file__).parents[1] / "clients/paced_server.py"


def one_load(url, ray, workers, rate):
    """CPU time of all the driver's threads while requests were sent, and for merging after."""
    marks = []
    load = Load(
        rate=float(rate),
        duration=SECONDS,
        output_tokens=TOKENS,
        workers=int(workers),
        ray=ray or None,
    )

    def progress(ok, failed):
        marks.append((time.process_time(), ok))

    with tempfile.TemporaryDirectory() as scratch:
        record(parse_address(url), load, None, out=Path(scratch), progress=progress)
        read_run(Path(scratch))
        began_s = time.process_time()
        requests = read_run(Path(scratch)).tables[CLIENT_TABLES[0]].num_rows
        merging_s = time.process_time() - began_s
        size = sum(file.stat().st_size for file in Path(scratch).rglob("*.arrows"))
    (from_s, first), (until_s, last) = marks[2], marks[SECONDS - 1]
    print(1e6 * (until_s - from_s) / (last - first), 1e6 * merging_s / requests, size / requests)


def driver():
    with lab_hosts((0, 100_000, 3_000_000)) as hosts, ray_cluster(hosts) as ray:
        head, url = hosts[0], f"http://{hosts[0].address}:8000"
        server = [sys.executable, SERVER, f"--host={head.address}", "--port=8000"]

        def measure(*arguments):
            command = head.command(sys.executable, __file__, "one_load", url, *arguments)
            return [float(word) for word in subprocess.check_output(command).split()]

        cases = {
            f"{counted(n, 'worker')}, {RATE_EACH * n} a second": (ray, n, RATE_EACH * n)
            for n in WORKERS
        }
        most = RATE_EACH * WORKERS[-1]
        cases |= {
            f"{counted(n, 'worker')}, {most} a second in all": (ray, n, most) for n in WORKERS
        }
        cases[f"no Ray, 8 processes, {most} a second"] = ("", 8, most)
        with serving(head, server, 8000):
            rounds = [{name: measure(*case) for name, case in cases.items()} for _ in range(ROUNDS)]
    medians = {
        n: list(map(statistics.median, zip(*(r[n] for r in rounds), strict=True))) for n in cases
    }
    peer_us = sum(list(medians.values())[-1][:2])
    for name, (during_us, merging_us, size) in medians.items():
        print(
            f"{name:36} {during_us:5.0f} + {merging_us:3.0f} us a request, {size:.0f} bytes, "
            f"{(during_us + merging_us) / peer_us:.2f}x the peer's"
        )


def enlarged(source, target, copies):
    """So many copies of the run's replicas and its worker, each on hosts of its own.

    Each copy is a little later than the last, so that no two requests have the same times.
    """
    run = read_run(source)
    manifest, count = run.manifest, len(run.manifest.hosts)
    hosts, parts, readings = [], [], []
    most_id = int(run.column(CLIENT_TABLES[0], "request").max()) + 1
    for copy in range(copies):
        hosts += [Host(f"{host.name}-{copy}", host.address) for host in manifest.hosts]
        readings += [
            replace(row, host=row.host + copy * count, shown_ns=row.shown_ns - copy * 37_000_000)
            for row in run.rows(ClockReading)
        ]
        for number, part in enumerate(manifest.parts):
            folder = target / part_folder(len(parts))
            shutil.copytree(source / part_folder(number), folder)
            parts.append(
                replace(
                    part,
                    host=part.host + copy * count,
                    replica=part.replica and f"{part.replica}-{copy}",
                )
            )
            if not part.replica:
                renumber(folder, copy * most_id)
    stages = tuple(
        replace(s, concurrency=s.concurrency and s.concurrency * copies)
        for s in manifest.workload.stages
    )
    whole = replace(
        manifest,
        hosts=tuple(hosts),
        parts=tuple(parts),
        workload=replace(manifest.workload, stages=stages),
    )
    with tempfile.TemporaryDirectory() as scratch:
        writer = RunWriter(Path(scratch), whole)
        for row in readings:
            writer.emit(row)
        writer.close(manifest.ending)
        shutil.copytree(scratch, target, dirs_exist_ok=True)


def renumber(folder, by):
    """Batch by batch, as it was written."""
    for kind in set(CLIENT_TABLES) - {ClientTime}:
        file = folder / file_name(kind)
        batches = list(pa.ipc.open_stream(file.read_bytes()))
        with pa.ipc.new_stream(file, batches[0].schema) as stream:
            for batch in batches:
                ids = pc.add(batch["request"], by).cast(batch["request"].type)
                stream.write_batch(batch.set_column(0, batch.field(0), ids))
    manifest = folder / "manifest.json"
    manifest.write_text(
        re.sub(r'"tables": \{.*', '"tables": {}}', manifest.read_text(), flags=re.S)
    )


def merging(source):
    replicas, first_s = len(read_run(Path(source)).engines), None
    for hosts in HOSTS:
        with tempfile.TemporaryDirectory() as scratch:
            enlarged(Path(source), target := Path(scratch), hosts // replicas)
            size = sum(file.stat().st_size for file in target.rglob("*.arrows"))
            times_s = []
            for _ in range(ROUNDS):
                began_s = time.process_time()
                run = read_run(target)
                merged_s = time.process_time()
                diagnosis = Analysis(run, "").diagnose()
                times_s.append((merged_s - began_s, time.process_time() - merged_s))
        each_s = [statistics.median(column) / hosts for column in zip(*times_s, strict=True)]
        first_s = first_s or each_s
        print(
            f"{hosts:2} hosts: merged in {1000 * each_s[0]:.1f} ms a host "
            f"({each_s[0] / first_s[0]:.2f}x), "
            f"diagnosed in {1000 * each_s[1]:.0f} ({each_s[1] / first_s[1]:.2f}x), "
            f"{size / hosts / 1000:.0f} kB a host; {len(diagnosis.replicas)} replicas, "
            f"{sum(replica.requests for replica in diagnosis.replicas)} of "
            f"{diagnosis.stages[0].requests.ok} requests placed, "
            f"{[finding.cause for finding in diagnosis.findings]}"
        )


if __name__ == "__main__":
    {"driver": driver, "merging": merging, "one_load": one_load}[sys.argv[1]](*sys.argv[2:])
