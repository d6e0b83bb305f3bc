"""Load generators side by side, each on one CPU, against a paced server on another.

    python benchmarks/clients/compare.py [--peers DIR] [--rounds N] [--only NAME] [--long]

CPU per chunk is marginal: the difference between a run of 640 requests and one of 64, over their
difference in chunks. It counts every process, from start to exit. Cells are medians of the rounds.
"""

import argparse
import json
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from string import Template

import psutil
from contenders import OWN, PEERS, QUIET

from stallscope.engines.address import parse_address
from stallscope.lab.downloads import fetch_model_files
from stallscope.lab.processes import spare_cpu
from stallscope.lab.servers import serve

TOKENS = 200
COLUMNS = {
    "CPU µs per chunk": "{:.0f}",
    "Ratio to aiohttp": "{:.2f}",
    "First request, s": "{:.1f}",
    "Peak MB": "{:.0f}",
    "TTFT error, ms": "{:+.1f}",
    "TPOT error": "{:+.2%}",
    "Streams held of 256": "{:.0f}",
}


@dataclass(frozen=True)
class Trial:
    cpu_s: float
    chunks: int
    first_request_s: float
    peak_mb: float
    recording_mb: float
    ttft_error_ms: float
    tpot_error: float
    streams_held: float


def watch(process):
    """Samples the tree until its root exits. Returns its CPU time, and its memory over time."""
    root, memory = psutil.Process(process.pid), []
    cpu_s = {}
    while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        with suppress(psutil.Error):
            tree = [root, *root.children(recursive=True)]
            cpu_s |= {member.pid: sum(member.cpu_times()[:2]) for member in tree}
            # Forked workers share pages, which their resident sizes would count again.
            sizes = [m.memory_full_info().pss if tree[1:] else m.memory_info().rss for m in tree]
            memory.append((time.monotonic(), sum(sizes) / 1e6))
        time.sleep(0.5)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    # A child starts with its parent's peak.
    if len(cpu_s) == 1 and usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
        memory.append((time.monotonic(), usage.ru_maxrss * 1024 / 1e6))
    return max(usage.ru_utime + usage.ru_stime, sum(cpu_s.values())), memory


def trial(contender, values, streams, requests):
    values = values | {"streams": streams, "requests": requests, "tokens": TOKENS}
    command = [Template(word).substitute(values) for word in shlex.split(contender.command)]
    environment = os.environ | QUIET | ({"HF_HUB_OFFLINE": "1"} if contender.offline else {})
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "c.yml").write_text(Template(contender.config).substitute(values))
        with (folder / "stdout").open("w") as out, (folder / "stderr").open("w") as errors:
            started_s = time.monotonic()
            process = subprocess.Popen(
                command, cwd=folder, env=environment, stdout=out, stderr=errors
            )
            cpu_s, memory = watch(process)
        if process.returncode:
            sys.exit(f"{command[0]} failed:\n{(folder / 'stderr').read_text()[-2000:]}")
        ttft_ms, tpot_ms = contender.figures(folder)
    record = json.loads(parse_address(values["url"]).get("/record", 10).body)
    arrived_s, first_s, last_s, tokens = zip(*record, strict=True)
    true_tpot_s = fmean((last - first) / (count - 1) for _, first, last, count in record)
    return Trial(
        cpu_s=cpu_s,
        chunks=sum(tokens),
        first_request_s=min(arrived_s) - started_s,
        peak_mb=max(size for _, size in memory),
        recording_mb=max(size for time_s, size in memory if time_s < max(last_s)),
        ttft_error_ms=ttft_ms - 1000 * (fmean(first_s) - fmean(arrived_s)),
        tpot_error=tpot_ms / 1000 / true_tpot_s - 1,
        streams_held=(sum(last_s) - sum(arrived_s)) / (max(last_s) - min(arrived_s)),
    )


def one_round(contenders, values):
    rows, aiohttp_us = {}, None
    for name, (contender, own) in contenders.items():
        short, long, wide = (
            trial(contender, values | own, *size) for size in ((64, 64), (64, 640), (256, 768))
        )
        chunk_us = 1e6 * (long.cpu_s - short.cpu_s) / (long.chunks - short.chunks)
        aiohttp_us = aiohttp_us or chunk_us
        print(name, short, long, wide, sep="\n  ", file=sys.stderr)
        rows[name] = [
            *(chunk_us, chunk_us / aiohttp_us, long.first_request_s, long.peak_mb),
            *(long.ttft_error_ms, long.tpot_error, wide.streams_held),
        ]
    return rows


def compare(options, values):
    contenders = {name: (contender, {}) for name, contender in OWN.items()}
    for name, contender in PEERS.items() if options.peers else ():
        program = options.peers.resolve() / name / "bin" / name
        contenders[name] = contender, {"bin": program, "tokenizer": fetch_model_files()}
    chosen = {n: c for n, c in contenders.items() if options.only in n or n == "bare aiohttp"}
    for contender, own in chosen.values():  # Compiles its bytecode and fills the page cache.
        trial(contender, values | own, 2, 2)
    rounds = [one_round(chosen, values) for _ in range(options.rounds)]
    print(f"| Client | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 1)}|")
    for name in chosen:
        medians = map(median, zip(*(rows[name] for rows in rounds), strict=True))
        print(f"| {name} | {' | '.join(map(str.format, COLUMNS.values(), medians))} |")


def longer(values):
    for requests in (640, 6400):
        run = trial(OWN["stallscope"], values, 64, requests)
        print(
            f"{run.chunks} chunks: {run.recording_mb:.0f} MB recording, {run.peak_mb:.0f} at peak"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", type=Path, help="a folder of environments, one for each peer")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", default="", help="run the clients with this in their name")
    parser.add_argument("--long", action="store_true", help="our memory over ten times as long")
    options = parser.parse_args()
    server_command = [sys.executable, str(Path(__file__).parent / "paced_server.py")]
    with serve(server_command, cpus={spare_cpu()}) as server:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        values = {"url": server.url}
        longer(values) if options.long else compare(options, values)


if __name__ == "__main__":
    main()
