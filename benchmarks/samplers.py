"""What the samplers cost, as a share of one core, beside plain library calls at the same rates.

    python benchmarks/samplers.py [URL]

Without a URL it starts llama.cpp. The load comes from another process, so this one's CPU time is
the samplers' and the writer's alone.
"""

import itertools
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from stallscope import Load, bench
from stallscope.engines.address import parse_address
from stallscope.engines.discovery import discover
from stallscope.lab.cgroups import tree_of
from stallscope.lab.processes import child
from stallscope.lab.servers import llama_server
from stallscope.observe.host import TICK_S, HostSampler
from stallscope.observe.listener import find_server
from stallscope.observe.scraper import Scraper
from stallscope.observe.tree import ProcessTree
from stallscope.run.manifest import Ending
from stallscope.run.reader import read_run
from stallscope.run.writer import RunWriter

SECONDS = 10
ROUNDS = 3


def core_share(repeated):
    cpu_s, wall_s = time.process_time(), time.monotonic()
    while time.monotonic() - wall_s < SECONDS:
        repeated()
    return (time.process_time() - cpu_s) / (time.monotonic() - wall_s)


def ours(address, pid, manifest, directory):
    engine = discover(address, None, 20).engine
    writer = RunWriter(directory, manifest)
    host, scraper = HostSampler(ProcessTree(pid, engine.roles)), Scraper(address, engine)
    host.start(writer.emit)
    scraper.start(writer.emit)
    writer.flush()
    share = core_share(lambda: (time.sleep(1), writer.flush()))
    scraper.stop(patient=True, linger=False)
    host.stop()
    writer.close(Ending.COMPLETE)
    return share


def plain(address, pid):
    """Thread times from psutil and the whole metrics page parsed; no cgroups, GPU or writing."""
    tree = tree_of(pid)
    ticks = itertools.count()

    def tick():
        time.sleep(TICK_S)
        for process in tree:
            process.threads()
        if next(ticks) % 5 == 0:
            list(text_string_to_metric_families(address.get("/metrics", 30).body.decode()))

    return core_share(tick)


def measure(url):
    address = parse_address(url)
    pid = find_server(address, None)
    with tempfile.TemporaryDirectory() as scratch:
        first = bench(url, Load(requests=1), out=f"{scratch}/first", html=False)
        manifest = read_run(Path(first.run)).manifest
        load = f"-m stallscope bench {url} --concurrency 4 --duration 600 --out {scratch}/load"
        with child([sys.executable, *load.split()]):
            rounds = [
                (ours(address, pid, manifest, Path(scratch, str(number))), plain(address, pid))
                for number in range(ROUNDS)
            ]
    our_share, plain_share = map(statistics.median, zip(*rounds, strict=True))
    threads = sum(process.num_threads() for process in tree_of(pid))
    print(
        f"{first.engine}, {threads} threads: stallscope {our_share:.2%} of a core, "
        f"plain {plain_share:.2%}, ratio {our_share / plain_share:.2f}"
    )


if __name__ == "__main__":
    with ExitStack() as stack:
        measure(sys.argv[1] if len(sys.argv) > 1 else stack.enter_context(llama_server()).url)
