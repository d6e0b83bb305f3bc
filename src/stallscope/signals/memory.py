"""The host's memory: the server's share by kind, which mapped files get evicted, and why."""

from dataclasses import dataclass

import msgspec
import numpy as np

from stallscope.run.clock import NS_PER_S
from stallscope.run.memory_tables import Disk, HostMemory, MappedFile, ProcessMemory
from stallscope.run.probe_tables import Memory
from stallscope.run.reader import Run
from stallscope.run.tables import CgroupMemory, Process
from stallscope.signals.series import Total, groups, known, row_times_s

_SLACK_S = 1.0


class ProcessFootprint(msgspec.Struct, frozen=True):
    """The first four sizes are PSS, and may be added up. Locked and pinned are among them."""

    pid: int
    name: str
    anonymous_bytes: int | None
    file_bytes: int | None
    shared_bytes: int | None
    swapped_bytes: int | None
    locked_bytes: int | None
    pinned_bytes: int | None


@dataclass(frozen=True)
class Churn:
    path: str
    size_bytes: int
    least_resident_bytes: int
    # Paged in or evicted between two samples.
    moved_bytes: int


@dataclass(frozen=True)
class MemoryPressure:
    """`limited` is a cgroup that hit its limit. What is available includes cached files."""

    limited: str | None
    limit_bytes: int
    total_bytes: int
    available_bytes: int | None
    pinned_bytes: int


@dataclass(frozen=True)
class DiskUse:
    name: str
    wait_s: float
    each_s: float


def host_footprints(run: Run) -> tuple[ProcessFootprint, ...]:
    names = {process.pid: process.name for process in run.rows(Process)}
    latest = {row.pid: msgspec.structs.astuple(row)[2:] for row in run.rows(ProcessMemory)}
    return tuple(
        ProcessFootprint(pid, names.get(pid, ""), *map(known, sizes))
        for pid, sizes in latest.items()
    )


def churned_files(run: Run, from_s: float, until_s: float) -> list[Churn]:
    """Those whose pages changed, the most changed first. Much of a library is never resident."""
    times_s = row_times_s(run, MappedFile)
    size, resident, loaded = (
        run.column(MappedFile, f"{name}_bytes") for name in ("size", "resident", "loaded")
    )
    files = []
    for path, rows in groups(run.column(MappedFile, "path")).items():
        rows = rows[(times_s[rows] > from_s - _SLACK_S) & (times_s[rows] < until_s + _SLACK_S)]
        if len(rows) and (moved := int(loaded[rows].sum() + np.ptp(resident[rows]))) > 0:
            files.append(Churn(path, max(int(size[rows[-1]]), 1), int(resident[rows].min()), moved))
    return sorted(files, key=lambda file: -file.moved_bytes)


def memory_pressure(run: Run, from_s: float, until_s: float) -> MemoryPressure:
    limited, limit_bytes = _limit_hit(run, from_s, until_s)
    total = run.manifest.hardware.memory_bytes
    if not (rows := run.rows(HostMemory)):
        return MemoryPressure(limited, limit_bytes, total, None, 0)
    tightest = min(rows, key=lambda row: row.available_bytes)
    by_ranks = {row.rank: row.pinned_taken_bytes for row in run.rows(Memory)}
    pinned = max(
        tightest.unevictable_bytes + tightest.shared_bytes,
        sum(max(size, 0) for size in by_ranks.values()),
        sum(max(process.pinned_bytes or 0, 0) for process in host_footprints(run)),
    )
    return MemoryPressure(limited, limit_bytes, total, max(tightest.available_bytes, 0), pinned)


def busiest_disk(run: Run, from_s: float, until_s: float) -> DiskUse | None:
    times_s, disks = row_times_s(run, Disk), []
    for name, rows in groups(run.column(Disk, "name")).items():
        operations, wait_ns = (
            float(Total(times_s[rows], run.column(Disk, column)[rows]).between(from_s, until_s))
            for column in ("operations", "wait_ns")
        )
        if operations >= 1:
            disks.append(DiskUse(name, wait_ns / NS_PER_S, wait_ns / NS_PER_S / operations))
    return max(disks, key=lambda disk: disk.wait_s, default=None)


def _limit_hit(run: Run, from_s: float, until_s: float) -> tuple[str | None, int]:
    times_s = row_times_s(run, CgroupMemory)
    limits, hits = run.column(CgroupMemory, "limit_bytes"), run.column(CgroupMemory, "limit_hits")
    # Version 2 counts a hit in every ancestor too.
    hit = [
        (path, int(limits[rows][limits[rows] > 0].min()))
        for path, rows in groups(run.column(CgroupMemory, "path")).items()
        if (limits[rows] > 0).any()
        and Total(times_s[rows], hits[rows]).between(from_s, until_s) > 0
    ]
    return min(hit, key=lambda pair: pair[1], default=(None, 0))
