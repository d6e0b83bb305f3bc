"""Samples every source on the server's host from one thread."""

import itertools
import threading
import time
from collections.abc import Callable
from typing import Protocol

from stallscope.observe.cgroups import CpuLimits, MemoryLimits
from stallscope.observe.cpus import CpuTimes, Neighbours
from stallscope.observe.gpm import open_counters
from stallscope.observe.gpu_links import GpuLinks
from stallscope.observe.gpu_processes import GpuProcesses
from stallscope.observe.gpus import Gpus, open_gpus
from stallscope.observe.paging import Disks, FreeMemory, MappedFiles
from stallscope.observe.placement import MemoryBandwidth, sample_placement
from stallscope.observe.pressure import PressureStalls, has_psi
from stallscope.observe.threads import Threads, has_schedstat
from stallscope.observe.tree import ProcessTree
from stallscope.run.manifest import MissingSignal
from stallscope.run.tables import TICK_S, Emit


class Source(Protocol):
    every_ticks: int

    def sample(self, emit: Emit) -> None: ...


class HostSampler:
    def __init__(self, tree: ProcessTree, workers_ns: Callable[[], int] = lambda: 0) -> None:
        self.missing = _unreadable(tree)
        self.gpus: Gpus | None = None
        self._tree, self._threads = tree, Threads(tree)
        self._sources: list[Source] = [
            tree,
            self._threads,
            CpuLimits(tree),
            MemoryLimits(tree),
            PressureStalls(tree),
            CpuTimes(workers_ns),
            Neighbours(tree, self._threads),
            FreeMemory(),
            Disks(),
            MappedFiles(tree, self._threads),
            MemoryBandwidth(),
        ]
        gpus = open_gpus(tree)
        if isinstance(gpus, Gpus):
            self.gpus = gpus
            self._sources += [gpus, GpuLinks(gpus.handles), GpuProcesses(gpus.handles, tree)]
            counters = open_counters(gpus.handles)
            if isinstance(counters, MissingSignal):
                self.missing.append(counters)
            else:
                self._sources.append(counters)
        else:
            self.missing.append(gpus)
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, emit: Emit) -> None:
        """Returns once every counter has its first reading."""
        self._sample(0, emit)
        self._thread = threading.Thread(target=self._run, args=(emit,), name="host", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join(timeout=5)

    def _run(self, emit: Emit) -> None:
        due = time.monotonic()
        for tick in itertools.count(1):
            due = max(due + TICK_S, time.monotonic())
            if self._stopping.wait(due - time.monotonic()):
                break
            self._sample(tick, emit)
        self._threads.sweep(emit)
        self._sample(0, emit)
        sample_placement(self._tree, emit)

    def _sample(self, tick: int, emit: Emit) -> None:
        for source in self._sources:
            if tick % source.every_ticks == 0:
                source.sample(emit)


def _unreadable(tree: ProcessTree) -> list[MissingSignal]:
    missing = []
    if not any(map(has_schedstat, tree.members)):
        missing.append(
            MissingSignal(
                "run-queue wait",
                "the threads have no schedstat",
                "use a kernel with CONFIG_SCHED_INFO, outside a sandbox such as gVisor",
            )
        )
    if not any(member.cpu for member in tree.members.values()):
        missing.append(
            MissingSignal(
                "CPU limits",
                "the server's cgroup is not mounted here",
                "run stallscope on the host, as the server's user, or with CAP_SYS_PTRACE",
            )
        )
    if not has_psi():
        missing.append(MissingSignal("pressure", "the kernel keeps none", "boot it with psi=1"))
    return missing
