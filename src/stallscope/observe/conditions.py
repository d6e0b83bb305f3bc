"""Describes the versions, the hardware and the state of the caches, for the run's manifest."""

import os
import platform
import re

import psutil

from stallscope.observe import files
from stallscope.observe.gpus import Gpus
from stallscope.run.manifest import Hardware
from stallscope.version import __version__

VERSIONS = {"stallscope": __version__, "python": platform.python_version()}


def describe_hardware(gpus: Gpus | None) -> Hardware:
    cpuinfo = files.read("/proc/cpuinfo") if psutil.LINUX else ""
    model = re.search(r"^model name\s*: (.*)$", cpuinfo, re.MULTILINE)
    return Hardware(
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu_model=model[1] if model else platform.machine(),
        cpus=os.cpu_count() or 1,
        memory_bytes=psutil.virtual_memory().total,
        gpus=gpus.names if gpus else (),
        gpu_bytes_per_s=gpus.bytes_per_s if gpus else None,
    )


def describe_page_cache(on_server_host: bool) -> str:
    if not on_server_host:
        return "unknown: the server's host was not seen"
    return f"left as found: the host had {psutil.virtual_memory().cached / 2**30:.1f} GiB cached"
