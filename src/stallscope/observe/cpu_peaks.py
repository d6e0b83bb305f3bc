"""Measures what an engine's CPUs can read and multiply.

It runs in a process of its own, since NumPy's BLAS takes its number of threads when it is loaded.
"""

import os
import subprocess
import sys
from collections.abc import Collection

import msgspec
import numpy as np

from stallscope.observe import bandwidth, capacity, files
from stallscope.observe.host_speed import cpu_time_s
from stallscope.run.manifest import CpuPeaks

_ONE_THREAD = ("OMP", "OPENBLAS", "MKL")
_TIMEOUT_S = 10.0
_MATRIX_WIDTH = 512


def measure_cpu_peaks(cpus: Collection[int]) -> CpuPeaks | None:
    """None if it fails, or if its memory might have to be taken from the server."""
    if capacity.free_bytes() < 4 * bandwidth.cpu_block_bytes(len(cpus)):
        return None
    command = [sys.executable, "-m", __name__, *map(str, sorted(cpus))]
    environment = os.environ | {f"{library}_NUM_THREADS": "1" for library in _ONE_THREAD}
    # The references were measured against AVX2, and few engines' builds gain from wider units.
    if " avx2 " in files.read("/proc/cpuinfo"):
        environment["OPENBLAS_CORETYPE"] = "Haswell"
    try:
        done = subprocess.run(
            command, capture_output=True, env=environment, timeout=_TIMEOUT_S, check=True
        )
        return msgspec.json.decode(done.stdout, type=CpuPeaks)
    except (OSError, subprocess.SubprocessError, msgspec.DecodeError):
        return None


def _measure(cpus: list[int]) -> CpuPeaks:
    os.sched_setaffinity(0, cpus)
    together = bandwidth.measure_cpu()[1] if len(cpus) > 1 else 0.0
    block = np.ones(bandwidth.cpu_block_bytes(1) // 4, np.int32)
    matrix, product = np.ones((2, _MATRIX_WIDTH, _MATRIX_WIDTH), np.float32)
    bytes_per_s = block.nbytes / cpu_time_s(block.max)
    flops_per_s = 2 * _MATRIX_WIDTH**3 / cpu_time_s(lambda: np.matmul(matrix, matrix, out=product))
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {files.read(siblings.format(cpu)) or cpu for cpu in cpus}
    return CpuPeaks(bytes_per_s, flops_per_s, max(together, bytes_per_s), len(cores))


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(_measure(list(map(int, sys.argv[1:])))))
