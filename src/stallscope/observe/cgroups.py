"""CPU and memory limits of the server's cgroups and of all their ancestors."""

from stallscope.observe import files
from stallscope.observe.cgroup_mounts import Cgroup
from stallscope.observe.tree import ProcessTree
from stallscope.run.clock import now_ns
from stallscope.run.tables import UNKNOWN, CgroupCpu, CgroupMemory, Emit

# Version 1 spells "no limit" as the largest multiple of the page size.
_NO_MEMORY_LIMIT = 2**62
_UNLIMITED_EVERY = 5


class CpuLimits:
    """A cgroup without a quota cannot throttle, so it is read less often."""

    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self._limited: set[Cgroup] = set()
        self._samples = 0

    def sample(self, emit: Emit) -> None:
        cgroups = self._limited
        if self._samples % _UNLIMITED_EVERY == 0:
            cgroups = {cgroup for member in self._tree.members.values() for cgroup in member.cpu}
        self._samples += 1
        rows = {cgroup: read_cpu(cgroup) for cgroup in cgroups}
        self._limited = {cgroup for cgroup, row in rows.items() if row and row.quota_us > 0}
        for row in filter(None, rows.values()):
            emit(row)


def sample_memory_limits(tree: ProcessTree, emit: Emit) -> None:
    cgroups = {cgroup for member in tree.members.values() for cgroup in member.memory}
    for row in filter(None, map(read_memory, cgroups)):
        emit(row)


def read_cpu(cgroup: Cgroup) -> CgroupCpu | None:
    stat = files.counters(files.read(f"{cgroup.directory}/cpu.stat"))
    if not stat:
        return None
    if cgroup.version == 1:
        quota = files.read(f"{cgroup.directory}/cpu.cfs_quota_us")
        period = files.read(f"{cgroup.directory}/cpu.cfs_period_us")
        throttled_ns = stat.get("throttled_time", 0)
    else:
        quota, _, period = files.read(f"{cgroup.directory}/cpu.max").partition(" ")
        throttled_ns = stat.get("throttled_usec", 0) * 1000
    return CgroupCpu(
        now_ns(),
        cgroup.path,
        cgroup.version,
        quota_us=_number(quota),
        period_us=_number(period),
        periods=stat.get("nr_periods", 0),
        throttled_periods=stat.get("nr_throttled", 0),
        throttled_ns=throttled_ns,
    )


def read_memory(cgroup: Cgroup) -> CgroupMemory | None:
    def text(name: str) -> str:
        return files.read(f"{cgroup.directory}/memory.{name}")

    if cgroup.version == 1:
        limit, used = _number(text("limit_in_bytes")), _number(text("usage_in_bytes"))
        hits = _number(text("failcnt"))
    else:
        limits = [_number(text(name)) for name in ("max", "high")]
        limit = min((size for size in limits if size != UNKNOWN), default=UNKNOWN)
        used = _number(text("current"))
        events = files.counters(text("events"))
        hits = events.get("max", 0) + events.get("high", 0)
    if used == UNKNOWN:
        return None
    return CgroupMemory(
        now_ns(), cgroup.path, limit if limit < _NO_MEMORY_LIMIT else UNKNOWN, used, hits
    )


def _number(text: str) -> int:
    return int(text) if text.strip().isdecimal() else UNKNOWN
