"""Reads a week of 50 replicas from a real Prometheus, beside curl fetching the same series.

    python benchmarks/history.py DATA_DIR

The series are constructed, at one scrape in 15 s, and are written once into DATA_DIR. The peer
only downloads what `history` asks for, one query after another, and parses nothing.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np
from constructed_series import HOUR, SCRAPE_S, START_S, Replica
from monitoring import prometheus, write

REPLICAS, SCRAPES, FAULTS = 50, 8 * 24 * HOUR, 20
SPAN = {"start": START_S + 86400, "end": START_S + SCRAPES * SCRAPE_S}
READER = """
import json, sys, stallscope
from stallscope.engines.address import Address
get = Address.get
Address.get = lambda self, path, timeout_s: print(path, file=log) or get(self, path, timeout_s)
with open(sys.argv[2] + "/queries", "w") as log:
    result = stallscope.history(sys.argv[1], out=sys.argv[2] + "/run", **json.loads(sys.argv[3]))
found = [(i.replica, i.time, i.cause) for i in result.incidents]
print(json.dumps([result.step_s, result.coverage.incidents, found]))
"""


def faults():
    """The replica, the first scrape and the length of each slowdown, of 5 to 60 minutes."""
    rng = np.random.default_rng(1)
    firsts = rng.integers(25 * HOUR, SCRAPES - HOUR, FAULTS)
    return list(zip(range(FAULTS), firsts, rng.integers(20, HOUR, FAULTS), strict=True))


def fill(url):
    replicas = [Replica(f"qwen-{n}", SCRAPES, n) for n in range(REPLICAS)]
    for number, first, length in faults():
        replicas[number].slowness[first : first + length] = 2
    write(url, [one for replica in replicas for one in replica.series()])


def measure(url, scratch):
    began = time.monotonic()
    command = [sys.executable, "-c", READER, url, scratch, json.dumps(SPAN)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as reader:
        step_s, count, found = json.load(reader.stdout)
        _, _, usage = os.wait4(reader.pid, 0)
    ours_s, queries = time.monotonic() - began, Path(scratch, "queries").read_text().split()
    began = time.monotonic()
    subprocess.run(["curl", "-s", *(url + path for path in queries)], stdout=subprocess.DEVNULL)
    peer_s = time.monotonic() - began
    size = sum(file.stat().st_size for file in Path(scratch, "run").iterdir())
    starts_s = {name: datetime.fromisoformat(at).timestamp() for name, at, _ in found}
    dated = sum(
        abs(starts_s.get(f"qwen-{number}", 0) - START_S - first * SCRAPE_S) <= step_s + SCRAPE_S
        for number, first, _ in faults()
    )
    print(
        f"{ours_s:.1f} s, {ours_s / peer_s:.1f}x curl's {peer_s:.1f} s; "
        f"{usage.ru_maxrss / 1e3:.0f} MB; {len(queries)} queries at a step of {step_s:g} s; "
        f"a run of {size / 1e6:.0f} MB\n"
        f"{count} incidents, {dated} of {FAULTS} dated to a step: {sorted({c for *_, c in found})}"
    )


if __name__ == "__main__":
    data = Path(sys.argv[1])
    is_new = not data.exists()
    with prometheus(data) as url, tempfile.TemporaryDirectory() as scratch:
        if is_new:
            fill(url)
        measure(url, scratch)
