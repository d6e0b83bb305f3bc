"""Checks the gain that `stallscope storage` predicts against real gathers from a cold mapped file.

python benchmarks/storage.py DIRECTORY [--mib 2048] [--rows 2000] [--rounds 5]

It writes a file of its own there, and evicts only that file's pages.
"""

import argparse
import mmap
import os
import statistics
import tempfile
import time

import numpy as np

from stallscope.observe.residency import resident_pages
from stallscope.workflows.storage import storage

ROW_BYTES = 256
WAYS = ("serial", "serial, with read-around", "prefetched")


def gather_ms(file, way, rows):
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert not any(resident_pages(file.name)), "the file is not cold"
    with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        if "read-around" not in way:
            mapped.madvise(mmap.MADV_RANDOM)
        started = time.perf_counter()
        if way == "prefetched":
            for page in (rows * ROW_BYTES // mmap.PAGESIZE).tolist():
                mapped.madvise(mmap.MADV_WILLNEED, page * mmap.PAGESIZE, mmap.PAGESIZE)
        np.frombuffer(mapped, np.uint8).reshape(-1, ROW_BYTES).take(rows, axis=0)
        return (time.perf_counter() - started) * 1000


def summary(values):
    return f"{statistics.median(values):8.1f} ({min(values):.1f} to {max(values):.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--mib", type=int, default=2048)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    random = np.random.default_rng(0)
    predicted, measured = [], {way: [] for way in WAYS}
    with tempfile.NamedTemporaryFile(dir=options.directory) as file:
        for _ in range(options.mib):
            file.write(random.bytes(2**20))
        file.flush()
        os.fsync(file.fileno())
        for _ in range(options.rounds):
            predicted.append(storage(file.name, seconds=1).prefetch)
            for way in random.permutation(WAYS):
                rows = random.integers(options.mib * 2**20 // ROW_BYTES, size=options.rows)
                measured[way].append(gather_ms(file, way, rows) * 1000 / options.rows)
    print("ms for 1,000 rows: median (range)")
    print(f"predicted {'serial':25}", summary([p.serial_ms for p in predicted]))
    print(f"predicted {'prefetched':25}", summary([p.prefetched_ms for p in predicted]))
    for way in WAYS:
        print(f"measured  {way:25}", summary(measured[way]))
    print(f"predicted gain {'':30}", summary([p.predicted_speedup for p in predicted]))
    for way in WAYS[:2]:
        gains = np.divide(measured[way], measured["prefetched"])
        print(f"measured gain over {way:26}", summary(gains))


if __name__ == "__main__":
    main()
