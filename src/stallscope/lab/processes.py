"""Child processes whose whole trees end with their `with` block, or with this process."""

import ctypes
import os
import secrets
import signal
import subprocess
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import IO

import psutil

from stallscope.launch.cleanup import if_killed

_PR_SET_PDEATHSIG = 1
_EXIT_TIMEOUT_S = 10.0


def spare_cpu() -> int:
    """The CPU that an engine is pinned to. The recorder keeps to the others."""
    return max(_cpus())


def other_cpus() -> set[int]:
    """Empty on a machine of one CPU."""
    return _cpus() - {spare_cpu()}


@contextmanager
def keeping_off_spare_cpu() -> Iterator[None]:
    """For this thread, and those that it starts meanwhile."""
    os.sched_setaffinity(0, other_cpus() or _cpus())
    try:
        yield
    finally:
        os.sched_setaffinity(0, _cpus())


@cache
def _cpus() -> set[int]:
    return os.sched_getaffinity(0)


@contextmanager
def child(
    command: Sequence[str],
    *,
    cpus: Collection[int] = (),
    log: IO[bytes] | None = None,
    environment: Mapping[str, str] | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Starts `command` in a process group of its own. It also ends with the calling thread."""
    mark = f"STALLSCOPE_LAB_{secrets.token_hex(8)}"
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if cpus:
            os.sched_setaffinity(0, cpus)

    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=log or subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
        env={**os.environ, **(environment or {}), mark: "1"},
        process_group=0,
        preexec_fn=prepare,
    )
    tree = _Tree(process.pid, mark, psutil.Process(process.pid).create_time())
    with if_killed(tree.kill):
        try:
            yield process
        finally:
            tree.kill()
            process.wait()


@dataclass(frozen=True)
class _Tree:
    """A process may leave the group, overwrite its environment or lose its parent; seldom all."""

    group: int
    mark: str
    born_s: float

    def kill(self) -> None:
        deadline = time.monotonic() + _EXIT_TIMEOUT_S
        while (members := self._members()) and time.monotonic() < deadline:
            for member in members:
                with suppress(psutil.Error):
                    member.kill()
            time.sleep(0.01)

    def _members(self) -> set[psutil.Process]:
        found = set()
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if self._holds(process := psutil.Process(pid)):
                    found |= {process, *process.children(recursive=True)}
        return found

    def _holds(self, process: psutil.Process) -> bool:
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        if os.getpgid(process.pid) == self.group:
            return True
        # Start times rest on the boot time, which is known to a second.
        return process.create_time() > self.born_s - 2 and self.mark in process.environ()
