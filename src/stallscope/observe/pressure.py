"""Pressure stall information, of the host and of the server's own v2 cgroups."""

import re

from stallscope.observe import files
from stallscope.observe.tree import ProcessTree
from stallscope.run.clock import now_ns
from stallscope.run.tables import UNKNOWN, Emit, Pressure

_TOTAL_US = re.compile(r"^(some|full) .* total=(\d+)$", re.MULTILINE)


def has_psi() -> bool:
    return bool(files.read("/proc/pressure/cpu"))


def sample_pressure(tree: ProcessTree, emit: Emit) -> None:
    cgroups = {cgroup for member in tree.members.values() for cgroup in member.unified[:1]}
    for resource in ("cpu", "memory", "io"):
        sources = {cgroup.path: f"{cgroup.directory}/{resource}.pressure" for cgroup in cgroups}
        for path, file in (sources | {"": f"/proc/pressure/{resource}"}).items():
            totals = {kind: int(us) * 1000 for kind, us in _TOTAL_US.findall(files.read(file))}
            if "some" in totals:
                emit(
                    Pressure(now_ns(), path, resource, totals["some"], totals.get("full", UNKNOWN))
                )
