"""Samples every source on the server's host from one thread."""

import threading
import time
from collections.abc import Callable
from functools import partial

from stallscope.observe.cgroups import CpuLimits, sample_memory_limits
from stallscope.observe.cpus import Neighbours, sample_cpu_times
from stallscope.observe.gpm import open_counters
from stallscope.observe.gpu_links import GpuLinks
from stallscope.observe.gpu_processes import GpuProcesses
from stallscope.observe.gpus import Gpus, open_gpus
from stallscope.observe.paging import Disks, MappedFiles, sample_free_memory
from stallscope.observe.placement import MemoryBandwidth, sample_placement
from stallscope.observe.poller import Poller
from stallscope.observe.pressure import has_psi, sample_pressure
from stallscope.observe.threads import Threads, has_schedstat
from stallscope.observe.tree import ProcessTree
from stallscope.run.manifest import MissingSignal
from stallscope.run.tables import TICK_S, Emit


class HostSampler(Poller):
    join_s = 5.0

    def __init__(self, tree: ProcessTree, workers_ns: Callable[[], int] = lambda: 0) -> None:
        super().__init__()
        self._tree, self._threads = tree, Threads(tree)
        self._tick, self._due_s = 0, 0.0
        self._caught_up = threading.Event()
        self._caught_up.set()
        self.gpus: Gpus | None = None
        # Each with the ticks between two of its samples.
        self._sources: list[tuple[int, Callable[[Emit], None]]] = [
            (10, tree.sample),
            (1, self._threads.sample),
            (1, CpuLimits(tree).sample),
            (10, partial(sample_memory_limits, tree)),
            (10, partial(sample_pressure, tree)),
            (10, partial(sample_cpu_times, workers_ns)),
            (10, Neighbours(tree, self._threads).sample),
            (10, sample_free_memory),
            (10, Disks().sample),
            (3, MappedFiles(tree, self._threads).sample),
            (3, MemoryBandwidth().sample),
        ]
        self._note_unreadable()
        self._add_gpus(open_gpus(tree))

    def start(self, emit: Emit) -> None:
        """Returns once every counter has its first reading."""
        self._sample(0, emit)
        self._due_s = time.monotonic()
        super().start(emit)

    def poll(self, emit: Emit) -> None:
        is_awaited = not self._caught_up.is_set()
        self._tick = 0 if is_awaited else self._tick + 1
        self._sample(self._tick, emit)
        if is_awaited:
            self._caught_up.set()

    def catch_up(self) -> None:
        """Reads every counter, so that what runs next is in no interval that began before."""
        if self._thread:
            self._caught_up.clear()
            self._caught_up.wait(self.join_s)

    def close(self, emit: Emit) -> None:
        self._threads.sweep(emit)
        self._sample(0, emit)
        sample_placement(self._tree, emit)

    def _pause_s(self) -> float:
        self._due_s = max(self._due_s + TICK_S, time.monotonic())
        return self._due_s - time.monotonic()

    def _sample(self, tick: int, emit: Emit) -> None:
        for every_ticks, sample in self._sources:
            if tick % every_ticks == 0:
                sample(emit)

    def _add_gpus(self, gpus: Gpus | MissingSignal) -> None:
        if isinstance(gpus, MissingSignal):
            self.missing.append(gpus)
            return
        self.gpus = gpus
        self._sources += [
            # The driver itself refreshes utilisation only a few times a second.
            (2, gpus.sample),
            (10, GpuLinks(gpus.handles).sample),
            (5, GpuProcesses(gpus.handles, self._tree).sample),
        ]
        if isinstance(counters := open_counters(gpus.handles), MissingSignal):
            self.missing.append(counters)
        else:
            self._sources.append((5, counters.sample))

    def _note_unreadable(self) -> None:
        if not any(map(has_schedstat, self._tree.members)):
            unlock = "use a kernel with CONFIG_SCHED_INFO, outside a sandbox such as gVisor"
            self.note_missing("run-queue wait", "the threads have no schedstat", unlock)
        if not any(member.cpu for member in self._tree.members.values()):
            unlock = "run stallscope on the host, as the server's user, or with CAP_SYS_PTRACE"
            self.note_missing("CPU limits", "the server's cgroup is not mounted here", unlock)
        if not has_psi():
            self.note_missing("pressure", "the kernel keeps none", "boot it with psi=1")
