"""Finds the operators' thread that a thread of CUDA calls is another name for.

Some versions of Kineto give operators the system's thread id, and calls that of pthreads.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from stallscope.run.trace_tables import SpanKind
from stallscope.run.trace_writer import Columns

# A `pid` and a `thread`.
Thread = tuple[int, int]
_SAMPLED_CALLS = 1000
_MAX_PAIRS = 1024


def same_threads(
    calling: set[Thread], operating: set[Thread], spans: Callable[[], Iterable[Columns]]
) -> dict[Thread, int]:
    """A thread with calls alone is one with operators alone, if most of its calls lie in them."""
    strays, silent = sorted(calling - operating), sorted(operating - calling)
    if not 0 < len(strays) * len(silent) <= _MAX_PAIRS:
        return {}
    calls = _sample_calls(strays, spans())
    inside = {
        (stray, host): np.zeros(len(calls[stray]), bool)
        for stray in strays
        for host in silent
        if stray[0] == host[0]
    }
    for host, operators in _by_thread(spans(), SpanKind.OPERATOR, silent):
        for stray in strays:
            if (stray, host) in inside:
                inside[stray, host] |= _within(calls[stray], operators)
    counts = Counter({pair: int(hits.sum()) for pair, hits in inside.items() if hits.mean() > 0.5})
    matched: dict[Thread, Thread] = {}
    for (stray, host), _ in counts.most_common():
        if stray not in matched and host not in matched.values():
            matched[stray] = host
    return {stray: thread for stray, (_, thread) in matched.items()}


def _by_thread(
    batches: Iterable[Columns], kind: SpanKind, threads: list[Thread]
) -> Iterator[tuple[Thread, NDArray[np.int64]]]:
    """Rows of a start and an end."""
    for spans in batches:
        times_ns = np.column_stack([spans["start_ns"], spans["end_ns"]])
        for pid, thread in threads:
            chosen = (spans["kind"] == kind) & (spans["pid"] == pid) & (spans["thread"] == thread)
            if chosen.any():
                yield (pid, thread), times_ns[chosen]


def _sample_calls(
    threads: list[Thread], batches: Iterable[Columns]
) -> dict[Thread, NDArray[np.int64]]:
    calls = dict.fromkeys(threads, np.empty((0, 2), np.int64))
    for thread, times_ns in _by_thread(batches, SpanKind.CALL, threads):
        calls[thread] = np.concatenate([calls[thread], times_ns])[:_SAMPLED_CALLS]
    return calls


def _within(calls: NDArray[np.int64], operators: NDArray[np.int64]) -> NDArray[np.bool_]:
    starts_ns, ends_ns = operators[operators[:, 0].argsort()].T
    last = np.searchsorted(starts_ns, calls[:, 0], side="right") - 1
    covered: NDArray[np.bool_] = np.maximum.accumulate(ends_ns)[last] >= calls[:, 1]
    return covered & (last >= 0)
