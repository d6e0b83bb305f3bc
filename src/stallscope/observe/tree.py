"""The server's process tree, with each process's role and cgroups."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from stallscope.observe import files
from stallscope.observe.cgroup_mounts import CgroupMounts, ProcessCgroups, cgroups_of
from stallscope.observe.procstat import TaskStat, parse_stat
from stallscope.run.clock import now_ns
from stallscope.run.tables import Emit, Process, Role

_ACCELERATOR_DEVICE = re.compile(r"/dev/(nvidia\d+|kfd|dxg|dri/renderD\d+|accel.*)")
# In a title such as `Worker_DP1_TP0`.
_ENGINE_RANK = re.compile(r"(?<!_MOE)_DP(\d{1,4})")

# A process that is started for a request opens the device some time after it is first seen.
_NEW_PROCESS_SCANS = 30


class ProcessTree:
    """Other sources read `members` to learn what to sample."""

    def __init__(self, root: int, roles: Mapping[str, Role], others: Collection[int] = ()) -> None:
        """`others` are the server's too, though the root did not start them."""
        self.members: dict[int, ProcessCgroups] = {}
        self.devices: set[str] = set()
        self._root, self._others = root, others
        self._roles = roles
        self._mounts = _mounts_for(root)
        self._outsiders: set[int] = set()
        self._accelerated: dict[int, bool] = {}
        self._recorded: dict[int, tuple[object, ...]] = {}
        self._scans: dict[int, int] = {}
        self._stats: dict[int, TaskStat] = {}
        self._first = frozenset(self._find_tree())
        self.refresh()

    def refresh(self) -> None:
        self._stats = self._find_tree()
        self.members = {
            pid: self._mounts.cgroups_of(files.read(f"/proc/{pid}/cgroup")) for pid in self._stats
        }
        self._scans = {pid: self._scans.get(pid, 0) + 1 for pid in self._stats}
        for pid, scans in self._scans.items():
            if self._accelerated.get(pid) or scans > (
                1 if pid in self._first else _NEW_PROCESS_SCANS
            ):
                continue
            devices = _accelerator_devices(pid)
            self._accelerated[pid] = bool(devices)
            self.devices |= devices

    def sample(self, emit: Emit) -> None:
        self.refresh()
        for pid, role in self.roles().items():
            stat, cgroups = self._stats[pid], self.members[pid].cpu
            cgroup = cgroups[0].path if cgroups else ""
            facts = (stat.parent, stat.name, role, cgroup, self._accelerated[pid])
            if self._recorded.get(pid) != facts:
                self._recorded[pid] = facts
                working = role in (Role.ENGINE, Role.WORKER)
                emit(Process(now_ns(), pid, *facts, _engine_rank(pid) if working else ""))

    def roles(self) -> dict[int, Role]:
        named = {
            pid: role
            for pid, stat in self._stats.items()
            for start, role in self._roles.items()
            if stat.name.startswith(start)
        }
        root_role = Role.FRONTEND if named else Role.SERVER
        return {
            pid: named.get(pid, root_role if pid == self._root else Role.HELPER)
            for pid in self._stats
        }

    def is_frozen(self, pid: int) -> bool:
        """By the freezer of cgroup v2, also through an ancestor."""
        own = self.members.get(pid, ProcessCgroups()).unified[:1]
        return any("frozen 1" in files.read(f"{cgroup.directory}/cgroup.events") for cgroup in own)

    def engine_cpus(self) -> set[int]:
        cpus: set[int] = set()
        for pid in self.engine_pids():
            with suppress(psutil.Error):
                cpus.update(psutil.Process(pid).cpu_affinity())
        return cpus

    def engine_pids(self) -> list[int]:
        """Where no process is known by its name, any of them may be the one that runs the model."""
        roles = self.roles()
        return [pid for pid in roles if roles[pid] in (Role.ENGINE, Role.WORKER)] or list(roles)

    def _find_tree(self) -> dict[int, TaskStat]:
        # A process never gains an ancestor, so each outsider is read only once.
        alive = set(files.numbered_entries("/proc")) - ({os.getpid()} - {self._root})
        self._outsiders &= alive
        stats = {
            pid: stat
            for pid in alive - self._outsiders
            if (stat := parse_stat(files.read(f"/proc/{pid}/stat")))
        }
        tree: dict[int, TaskStat] = {}
        found = {self._root, *self._others, *self._stats} & stats.keys()
        while found:
            tree |= {pid: stats.pop(pid) for pid in found}
            found = {pid for pid, stat in stats.items() if stat.parent in tree}
        self._outsiders |= stats.keys()
        return tree


def _engine_rank(pid: int) -> str:
    found = _ENGINE_RANK.search(files.read(f"/proc/{pid}/cmdline").partition("\0")[0])
    return found[1] if found else ""


def _mounts_for(pid: int) -> CgroupMounts:
    """Our own mounts show the ancestors too. A sidecar has only its own cgroup mounted, and reaches
    the server's through the server's root."""
    if not cgroups_of(pid).cpu:
        with suppress(OSError):
            (root := Path(f"/proc/{pid}/root")).stat()
            mountinfo = Path(f"/proc/{pid}/mountinfo").read_text(errors="replace")
            return CgroupMounts(mountinfo, within=str(root))
    return CgroupMounts(files.read_all("/proc/self/mountinfo"))


def _accelerator_devices(pid: int) -> set[str]:
    opened = files.opened_by(pid)
    # Another user's descriptors cannot be listed, but a CUDA context names a thread of its own.
    names = (
        files.read(f"/proc/{pid}/task/{tid}/comm")
        for tid in files.numbered_entries(f"/proc/{pid}/task")
    )
    if not opened and any(name.startswith("cuda") for name in names):
        return {"cuda"}
    return set(filter(_ACCELERATOR_DEVICE.fullmatch, opened))
