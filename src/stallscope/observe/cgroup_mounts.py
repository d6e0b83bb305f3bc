"""Where the cgroups of a process are mounted, under cgroup v1, v2 or a mix of both."""

import re
from pathlib import PurePosixPath

import msgspec

from stallscope.observe import files

_UNIFIED = ""


class Cgroup(msgspec.Struct, frozen=True):
    path: str
    directory: str
    version: int


class ProcessCgroups(msgspec.Struct, frozen=True):
    """Each tuple runs from the process's own cgroup up to the last ancestor that is visible."""

    cpu: tuple[Cgroup, ...] = ()
    memory: tuple[Cgroup, ...] = ()
    unified: tuple[Cgroup, ...] = ()


class CgroupMounts:
    """`within` leads to the root of the file system that `mountinfo` describes."""

    def __init__(self, mountinfo: str, within: str = "") -> None:
        self._within = within
        self._mounts: list[tuple[set[str], PurePosixPath, PurePosixPath]] = []
        self._known: dict[str, ProcessCgroups] = {}
        for line in mountinfo.splitlines():
            mount, _, filesystem = line.partition(" - ")
            if filesystem.startswith(("cgroup ", "cgroup2 ")):
                root, point = (PurePosixPath(_unescape(part)) for part in mount.split()[3:5])
                v2 = filesystem.startswith("cgroup2")
                controllers = {_UNIFIED} if v2 else set(filesystem.split()[-1].split(","))
                self._mounts.append((controllers, root, point))

    def cgroups_of(self, proc_cgroup: str) -> ProcessCgroups:
        """`proc_cgroup` is the text of `/proc/PID/cgroup`."""
        if proc_cgroup not in self._known:
            entries = (line.split(":", 2) for line in proc_cgroup.splitlines())
            paths = {
                controller: entry[2]
                for entry in entries
                if len(entry) == 3
                for controller in entry[1].split(",")
            }
            self._known[proc_cgroup] = ProcessCgroups(
                *(self._lineage(paths, controller) for controller in ("cpu", "memory", _UNIFIED))
            )
        return self._known[proc_cgroup]

    def _lineage(self, paths: dict[str, str], controller: str) -> tuple[Cgroup, ...]:
        controller = controller if controller in paths else _UNIFIED
        own = PurePosixPath(paths.get(controller, ".."))
        version = 2 if controller == _UNIFIED else 1
        for controllers, root, point in self._mounts:
            if controller in controllers and _is_below(own, root):
                return tuple(
                    Cgroup(str(path), f"{self._within}{point / path.relative_to(root)}", version)
                    for path in (own, *own.parents)
                    if path.is_relative_to(root)
                )
        return ()


def cgroups_of(pid: int) -> ProcessCgroups:
    """Through this process's own mounts."""
    mounts = CgroupMounts(files.read_all("/proc/self/mountinfo"))
    return mounts.cgroups_of(files.read(f"/proc/{pid}/cgroup"))


def _is_below(path: PurePosixPath, root: PurePosixPath) -> bool:
    """Both may begin with `..`, which leads out of our cgroup namespace."""
    return path.is_relative_to(root) and ".." not in path.relative_to(root).parts


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
