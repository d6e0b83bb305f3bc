"""Measures the read bandwidth of host memory or GPU memory."""

import importlib
import importlib.util
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from stallscope.errors import InputError
from stallscope.units import counted

_MEASURE_S = 0.5
# Far more than the caches hold.
_BYTES_PER_THREAD = 2**25
_MIN_CPU_BYTES = 2**28
_GPU_BYTES = 2**30
_GPU_PASSES = 20


def cpu_block_bytes(threads: int) -> int:
    return max(threads * _BYTES_PER_THREAD, _MIN_CPU_BYTES)


def measure_cpu() -> tuple[str, float]:
    """A label, and bytes per second using every CPU that this process may use."""
    threads = len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1
    each_bytes = cpu_block_bytes(threads) // threads
    if threads * each_bytes > psutil.virtual_memory().available / 2:
        raise InputError("too little memory is free to measure it; give --bandwidth-gbs")
    with ThreadPoolExecutor(threads) as pool:
        # Filled, since untouched pages are all the same page of zeros.
        blocks = list(pool.map(lambda _: np.ones(each_bytes // 4, np.int32), range(threads)))
        best_s = _best_time_s(lambda: list(pool.map(np.max, blocks)))
    return f"this host's memory, {counted(threads, 'thread')}", threads * each_bytes / best_s


def measure_gpu() -> tuple[str, float]:
    """Of torch's current device."""
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    if not (torch and torch.cuda.is_available()):
        raise InputError("--device cuda needs PyTorch and a GPU that it can use")

    def read() -> None:
        for _ in range(_GPU_PASSES):
            block.sum()
        torch.cuda.synchronize()

    try:
        block = torch.ones(_GPU_BYTES // 4, dtype=torch.float32, device="cuda")
        return torch.cuda.get_device_name(), _GPU_PASSES * _GPU_BYTES / _best_time_s(read)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"cannot measure the GPU, which needs 1 GiB free: {reason}") from error


def repeated_times_s(
    work: Callable[[], object], clock: Callable[[], float], least_s: float
) -> list[float]:
    """Of three runs or more, which take `least_s` together."""
    took_s: list[float] = []
    while len(took_s) < 3 or sum(took_s) < least_s:
        start_s = clock()
        work()
        took_s.append(clock() - start_s)
    return took_s


def _best_time_s(read: Callable[[], object]) -> float:
    return min(repeated_times_s(read, time.perf_counter, _MEASURE_S))
