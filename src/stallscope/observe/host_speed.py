"""Times a fixed piece of work like that with which a host prepares a GPU's step.

Both take 1.7 times as long on a core whose other hardware thread is busy.
"""

import time
from collections.abc import Callable, Collection
from statistics import median

import numpy as np

from stallscope.observe.affinity import running_on
from stallscope.observe.bandwidth import repeated_times_s

_MEASURE_S = 0.1
_ROUNDS = 10


def measure_host_work_us(cpus: Collection[int]) -> float:
    row = np.arange(64)

    def prepare() -> None:
        for _ in range(_ROUNDS):
            offsets = np.cumsum(np.repeat(row, 2))
            np.concatenate([offsets, row]).astype(np.float32).clip(1, 9).mean()
            np.stack([row, row]).T.tolist()

    with running_on(cpus):
        return cpu_time_s(prepare) * 1e6


def cpu_time_s(work: Callable[[], object]) -> float:
    """On the thread's own clock, which stands still while another process has the CPU."""
    return median(repeated_times_s(work, time.thread_time, _MEASURE_S))
