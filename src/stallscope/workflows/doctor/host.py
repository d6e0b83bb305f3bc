"""The host and its GPUs. Without a server's process, this one stands in for it."""

import os
import sys
from collections.abc import Iterator

import psutil

from stallscope.observe import files
from stallscope.observe.gpm import COUNTERS_SIGNAL, open_counters
from stallscope.observe.gpus import GPU_SIGNAL, local_gpus
from stallscope.observe.host import HostSampler
from stallscope.observe.host_speed import measure_host_work_us
from stallscope.observe.listener import HOST_SIGNALS
from stallscope.observe.tree import ProcessTree
from stallscope.run.checkup import Check, Level
from stallscope.run.manifest import MissingSignal
from stallscope.units import counted
from stallscope.workflows.doctor.target import Target, check_from, untried

_PROCESS = "server process"
_FILES = "mapped files and I/O"
# Keyed by the signal names in the sampler's `missing`.
_SAMPLED = {
    "run-queue wait": "the scheduler's counters are readable",
    "CPU limits": "the cgroup is mounted here",
    "pressure": "the kernel keeps it",
}


def off_linux(level: Level, name: str) -> Check:
    return Check(level, name, False, f"this is {sys.platform}", "run on the server's Linux host")


def checks(target: Target, unseen: MissingSignal | None) -> Iterator[Check]:
    if not psutil.LINUX:
        yield from (off_linux(Level.HOST, HOST_SIGNALS), off_linux(Level.GPU, GPU_SIGNAL))
        return
    yield _process(target, unseen)
    sampler = HostSampler(target.tree or ProcessTree(os.getpid(), {}))
    missing = {missing_signal.signal: missing_signal for missing_signal in sampler.missing}
    for name, detail in _SAMPLED.items():
        yield target.qualified(check_from(Level.HOST, name, missing.get(name), detail))
    yield _files(target)
    took = f"a fixed piece of work takes {measure_host_work_us(()):.0f} us"
    yield Check(Level.HOST, "host speed", True, took)
    gpus = sampler.gpus if target.tree else local_gpus()
    if gpus is None:
        reason = missing[GPU_SIGNAL].reason if GPU_SIGNAL in missing else "none found"
        unlock = "only NVIDIA GPUs are read; `nvidia-smi` must list the server's from here"
        yield target.qualified(Check(Level.GPU, GPU_SIGNAL, False, reason, unlock))
        yield untried(Level.GPU, COUNTERS_SIGNAL, "a GPU")
        return
    counters = open_counters(gpus.handles)
    missing_signal = counters if isinstance(counters, MissingSignal) else None
    yield target.qualified(Check(Level.GPU, GPU_SIGNAL, True, ", ".join(gpus.names)))
    yield target.qualified(check_from(Level.GPU, COUNTERS_SIGNAL, missing_signal, "NVML has GPM"))


def _process(target: Target, unseen: MissingSignal | None) -> Check:
    if target.root and target.tree:
        name, count = files.process_name(target.root), len(target.tree.members)
        detail = f"pid {target.root} ({name}), {counted(count, 'process')}"
        hint = "" if target.given_pid else "; if that is a proxy, pass the engine's --pid"
        return Check(Level.HOST, _PROCESS, True, detail + hint)
    if unseen:
        hidden = "--pid" in unseen.unlock
        unlock = target.with_sudo(f"{unseen.unlock}, or as root") if hidden else unseen.unlock
        return Check(Level.HOST, _PROCESS, False, unseen.reason, unlock)
    detail = "no URL or --pid was given, so the rest was tried on stallscope's own process"
    return Check(Level.HOST, _PROCESS, None, detail)


def _files(target: Target) -> Check:
    if not target.tree:
        return untried(Level.HOST, _FILES)
    pids = target.tree.engine_pids()
    if any(files.read(f"/proc/{pid}/maps") for pid in pids):
        return Check(Level.HOST, _FILES, True, "the server's memory map is readable")
    reason = "this user may not read the server's memory map"
    return Check(Level.HOST, _FILES, False, reason, target.as_owner())
