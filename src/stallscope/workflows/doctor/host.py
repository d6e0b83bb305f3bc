"""The host and its GPUs. Without a server's process, this one stands in for it."""

import os
import sys
from collections.abc import Iterator

import psutil

from stallscope.observe import files
from stallscope.observe.gpm import COUNTERS_SIGNAL, open_counters
from stallscope.observe.gpus import GPU_SIGNAL, local_gpus
from stallscope.observe.host import HostSampler
from stallscope.observe.listener import HOST_SIGNALS
from stallscope.observe.tree import ProcessTree
from stallscope.run.checkup import Check, Level
from stallscope.run.manifest import MissingSignal
from stallscope.workflows.doctor.subject import Subject, judged, untried

_PROCESS = "server process"
_FILES = "mapped files and I/O"
# By the names under which the sampler misses them.
_SAMPLED = {
    "run-queue wait": "the scheduler's counters are readable",
    "CPU limits": "the cgroup is mounted here",
    "pressure": "the kernel keeps it",
}


def off_linux(level: Level, name: str) -> Check:
    return Check(level, name, False, f"this is {sys.platform}", "run on the server's Linux host")


def checks(subject: Subject, unseen: MissingSignal | None) -> Iterator[Check]:
    if not psutil.LINUX:
        yield from (off_linux(Level.HOST, HOST_SIGNALS), off_linux(Level.GPU, GPU_SIGNAL))
        return
    yield _process(subject, unseen)
    sampler = HostSampler(subject.tree or ProcessTree(os.getpid(), {}))
    missing = {spot.signal: spot for spot in sampler.missing}
    for name, detail in _SAMPLED.items():
        yield subject.qualified(judged(Level.HOST, name, missing.get(name), detail))
    yield _files(subject)
    gpus = sampler.gpus if subject.tree else local_gpus()
    if gpus is None:
        yield subject.qualified(judged(Level.GPU, GPU_SIGNAL, _no_gpu(missing.get(GPU_SIGNAL)), ""))
        yield untried(Level.GPU, COUNTERS_SIGNAL, "a GPU")
        return
    counters = open_counters(gpus.handles)
    spot = counters if isinstance(counters, MissingSignal) else None
    yield subject.qualified(Check(Level.GPU, GPU_SIGNAL, True, ", ".join(gpus.names)))
    yield subject.qualified(judged(Level.GPU, COUNTERS_SIGNAL, spot, "NVML has GPM"))


def _process(subject: Subject, unseen: MissingSignal | None) -> Check:
    if subject.root and subject.tree:
        name, count = files.process_name(subject.root), len(subject.tree.members)
        detail = f"pid {subject.root} ({name}), {count} process(es)"
        hint = "" if subject.given_pid else "; if that is a proxy, pass the engine's --pid"
        return Check(Level.HOST, _PROCESS, True, detail + hint)
    if unseen:
        hidden = "--pid" in unseen.unlock
        unlock = subject.with_sudo(f"{unseen.unlock}, or as root") if hidden else unseen.unlock
        return Check(Level.HOST, _PROCESS, False, unseen.reason, unlock)
    detail = "no URL or --pid was given, so the rest was tried on stallscope's own process"
    return Check(Level.HOST, _PROCESS, None, detail)


def _files(subject: Subject) -> Check:
    if not subject.tree:
        return untried(Level.HOST, _FILES)
    pids = subject.tree.engine_pids()
    if any(files.read(f"/proc/{pid}/maps") for pid in pids):
        return Check(Level.HOST, _FILES, True, "the server's memory map is readable")
    reason = "the server's memory map is closed to this user"
    return Check(Level.HOST, _FILES, False, reason, subject.as_owner())


def _no_gpu(spot: MissingSignal | None) -> MissingSignal:
    unlock = "only NVIDIA GPUs are read; `nvidia-smi` must list the server's from here"
    return MissingSignal(GPU_SIGNAL, spot.reason if spot else "none found", unlock)
