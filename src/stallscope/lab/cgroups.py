"""New cgroups for the lab's own servers, below the ones that they are in."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

import psutil

from stallscope.errors import InputError
from stallscope.launch.cleanup import if_killed
from stallscope.observe import files
from stallscope.observe.cgroup_mounts import Cgroup, cgroups_of

Controller = Literal["cpu", "memory", "unified"]
Switch = Callable[[bool], object]

_EXIT_TIMEOUT_S = 10.0


def can_make(controller: Controller) -> bool:
    own = _cgroup_of(os.getpid(), controller)
    if own is None or not os.access(own.directory, os.W_OK):
        return False
    if own.version == 1 or controller == "unified":
        return True
    # In version 2, a cgroup with processes can delegate only the threaded controllers.
    return (
        controller == "cpu" and "cpu" in files.read(f"{own.directory}/cgroup.controllers").split()
    )


@contextmanager
def quota(
    pid: int, cpus: float, *, on_parent: bool = False, period_us: int = 100_000
) -> Iterator[Switch]:
    """The quota is on the tree's own cgroup or on one above it, and starts switched off."""
    with _moved(pid, "cpu", levels=1 + on_parent) as (top, version):

        def switch(on: bool) -> None:
            quota_us = round(cpus * period_us)
            if version == 1:
                (top / "cpu.cfs_period_us").write_text(str(period_us))
                (top / "cpu.cfs_quota_us").write_text(str(quota_us if on else -1))
            else:
                (top / "cpu.max").write_text(f"{quota_us if on else 'max'} {period_us}")

        yield switch


@contextmanager
def freezer(pid: int) -> Iterator[Switch]:
    with _moved(pid, "unified") as (cgroup, _):
        try:
            yield lambda on: (cgroup / "cgroup.freeze").write_text(str(int(on)))
        finally:
            (cgroup / "cgroup.freeze").write_text("0")


@contextmanager
def memory_limit(pid: int, limit_bytes: int) -> Iterator[None]:
    """It counts only the pages that the tree touches anew from now on."""
    with _moved(pid, "memory") as (cgroup, _):
        (cgroup / "memory.limit_in_bytes").write_text(str(limit_bytes))
        try:
            yield
        finally:
            (cgroup / "memory.limit_in_bytes").write_text("-1")


def tree_of(pid: int) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


@contextmanager
def _moved(pid: int, controller: Controller, levels: int = 1) -> Iterator[tuple[Path, int]]:
    """Yields the uppermost new cgroup and its version. The tree is in the lowest."""
    home = _cgroup_of(pid, controller)
    if home is None or not can_make(controller):
        raise InputError(f"this fault needs root, and a {controller} cgroup that may have children")
    top = Path(home.directory, f"stallscope-lab-{secrets.token_hex(3)}")
    threaded = home.version == 2 and controller == "cpu"
    delegation = Path(home.directory, "cgroup.subtree_control")
    delegating = threaded and "cpu" not in delegation.read_text().split()
    with ExitStack() as stack:
        if delegating:
            stack.enter_context(if_killed(Path.write_text, delegation, "-cpu"))
        stack.enter_context(if_killed(_remove_cgroup, top))
        for directory in (top, top / "engine")[:levels]:
            directory.mkdir()
            stack.callback(directory.rmdir)
            if threaded:
                # Only a threaded cgroup may take processes below one that has some itself.
                (directory / "cgroup.type").write_text("threaded")
        if delegating:
            delegation.write_text("+cpu")
            stack.callback(delegation.write_text, "-cpu")
        stack.callback(_move_tree, pid, Path(home.directory))
        _move_tree(pid, directory)
        yield top, home.version


def _remove_cgroup(top: Path) -> None:
    """A task that leaves a cgroup is thawed and unlimited. One that is dying holds it a moment."""
    deadline = time.monotonic() + _EXIT_TIMEOUT_S
    while top.exists() and time.monotonic() < deadline:
        for directory in (top / "engine", top):
            for listing in ("cgroup.threads", "tasks"):
                for task in files.read(f"{directory}/{listing}").split():
                    with suppress(OSError):
                        (top.parent / "cgroup.procs").write_text(task)
            with suppress(OSError):
                directory.rmdir()
        time.sleep(0.01)


def _cgroup_of(pid: int, controller: Controller) -> Cgroup | None:
    lineage: tuple[Cgroup, ...] = getattr(cgroups_of(pid), controller)
    return next(iter(lineage), None)


def _move_tree(pid: int, cgroup: Path) -> None:
    for process in tree_of(pid):
        with suppress(ProcessLookupError):
            (cgroup / "cgroup.procs").write_text(str(process.pid))
