"""The lanes of the server's threads, memory and I/O."""

from collections.abc import Iterator

import numpy as np

from stallscope.diagnosis.overview.lanes import Axis, Curve, Lane
from stallscope.run.memory_tables import HostMemory, MappedFile
from stallscope.run.reader import Run
from stallscope.run.tables import CgroupMemory, Gpu, Row, ThreadState
from stallscope.signals.series import Floats, groups, row_times_s
from stallscope.signals.threads import Thread, read_threads
from stallscope.timeline.thread_states import thread_total

_MOST_THREADS = 8
_LEAST_SHARE = 0.01
_GIB = 2.0**-30


def host_lanes(axis: Axis, run: Run) -> list[Lane]:
    return [*_threads(axis, run), *_memory(axis, run), *_io(axis, run)]


def _threads(axis: Axis, run: Run) -> Iterator[Lane]:
    def demand_s(thread: Thread) -> float:
        return float(thread.demand_s.between(axis.from_s, axis.until_s))

    busy = [t for t in read_threads(run) if demand_s(t) >= _LEAST_SHARE * axis.length_s]
    note = f"the {_MOST_THREADS} busiest of {len(busy)}" * (len(busy) > _MOST_THREADS)
    for thread in sorted(busy, key=demand_s, reverse=True)[:_MOST_THREADS]:
        edges = axis.edges(thread.wait_s.times, np.diff(thread.wait_s.values))
        totals = {"on a CPU": thread.run_s, "in the run queue": thread.wait_s}
        stack = axis.percentages(edges, {name: t.per_slice(edges) for name, t in totals.items()})
        yield Lane("Host threads", "%", f"{thread.name} {thread.tid}", 100, stack, note=note)


def _memory(axis: Axis, run: Run) -> list[Lane]:
    def curve(name: str, table: type[Row], column: str, key: str | None = None) -> list[Curve]:
        """Summed over the values of `key`."""
        times_s, sizes = row_times_s(run, table), run.column(table, column)
        each = groups(run.column(table, key)) if key else {"": np.arange(len(sizes))}
        known = [rows[sizes[rows] >= 0] for rows in each.values() if (sizes[rows] >= 0).any()]
        if table is CgroupMemory and known:
            # An ancestor's use includes its children's.
            known = [min(known, key=lambda rows: sizes[rows].max())]
        moments_s: Floats = max((times_s[rows] for rows in known), key=len, default=np.zeros(0))
        total = sum((np.interp(moments_s, times_s[r], sizes[r]) for r in known), 0 * moments_s)
        return axis.gauge(name, moments_s, total * _GIB)

    used = [
        *curve("used on the GPU", Gpu, "memory_used_bytes", "gpu"),
        *curve("used by the server's cgroup", CgroupMemory, "used_bytes", "path"),
        *curve("mapped files, resident", MappedFile, "resident_bytes", "path"),
    ]
    free = curve("available", HostMemory, "available_bytes")
    return [Lane("Memory", "GiB", curves=used), Lane("Host memory", "GiB", curves=free)]


def _io(axis: Axis, run: Run) -> list[Lane]:
    tids = set(run.column(ThreadState, "tid").tolist())

    def rate(name: str, column: str, factor: float) -> list[Curve]:
        known = (run.column(ThreadState, column) >= 0).any()
        return axis.rate(name, thread_total(run, tids, column), factor) if known else []

    moved = [*rate("read", "read_bytes", 1e-6), *rate("written", "written_bytes", 1e-6)]
    faults = [curve for curve in rate("major faults", "major_faults", 1) if any(curve.values)]
    return [Lane("Disk I/O", "MB/s", curves=moved), Lane("Page faults", "/s", curves=faults)]
