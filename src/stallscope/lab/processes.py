"""Child processes that end with their `with` block, or with the thread that started them."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO

_PR_SET_PDEATHSIG = 1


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
    """Starts `command` in a process group of its own, and kills the group afterwards."""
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
        env={**os.environ, **(environment or {})},
        process_group=0,
        preexec_fn=prepare,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
