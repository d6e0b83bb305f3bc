"""Keeps stallscope's own threads off the engine's CPUs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def away_from(cpus: frozenset[int]) -> Iterator[None]:
    """Keep this thread, and those it starts, off a pinned engine's CPUs if there are others."""
    allowed = os.sched_getaffinity(0) if cpus else set()
    if not allowed - cpus:
        yield
        return
    os.sched_setaffinity(0, allowed - cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
