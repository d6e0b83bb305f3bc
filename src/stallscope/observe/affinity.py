"""Keeps stallscope's own threads off the engine's CPUs, or puts one there."""

import os
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress


def away_from(cpus: frozenset[int]) -> AbstractContextManager[None]:
    """Keep this thread, and those it starts, off a pinned engine's CPUs if there are others."""
    return running_on(os.sched_getaffinity(0) - cpus if cpus else ())


@contextmanager
def running_on(cpus: Collection[int]) -> Iterator[None]:
    """If there are none, or its cgroup has none of them, the thread stays where it may run."""
    allowed = os.sched_getaffinity(0) if cpus else None
    if allowed:
        with suppress(OSError):
            os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        if allowed:
            os.sched_setaffinity(0, allowed)
