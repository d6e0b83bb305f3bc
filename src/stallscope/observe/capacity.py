"""How much memory this host, or its GPU, has for a model."""

import os
from contextlib import suppress

import psutil
import pynvml

from stallscope.observe.cgroup_mounts import cgroups_of
from stallscope.observe.cgroups import read_memory
from stallscope.observe.gpus import nvml_handles


def host_bytes() -> int:
    """Within the limits of this process's cgroups."""
    rows = map(read_memory, cgroups_of(os.getpid()).memory)
    limits = [row.limit_bytes for row in rows if row and row.limit_bytes > 0]
    return min([int(psutil.virtual_memory().total), *limits])


def free_bytes() -> int:
    """What this process can take without pushing a cgroup of its own to the limit."""
    rows = map(read_memory, cgroups_of(os.getpid()).memory)
    left = [row.limit_bytes - row.used_bytes for row in rows if row and row.limit_bytes > 0]
    return min([int(psutil.virtual_memory().available), *left])


def gpu_bytes(name: str) -> int | None:
    """Of the first GPU of that name. One that shares the host's memory reports none."""
    with suppress(pynvml.NVMLError):
        for handle in nvml_handles().values():
            if pynvml.nvmlDeviceGetName(handle) == name:
                return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    return None
