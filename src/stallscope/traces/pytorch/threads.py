"""Matches a thread of CUDA calls with the operators' thread that it is an alias of.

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
    """A thread with only calls matches one with only operators if most calls lie within those."""
    only_calls, only_operators = sorted(calling - operating), sorted(operating - calling)
    if not 0 < len(only_calls) * len(only_operators) <= _MAX_PAIRS:
        return {}
    calls = _sample_calls(only_calls, spans())
    inside = {
        (alias, host): np.zeros(len(calls[alias]), bool)
        for alias in only_calls
        for host in only_operators
        if alias[0] == host[0]
    }
    for host, operators in _by_thread(spans(), SpanKind.OPERATOR, only_operators):
        for alias in only_calls:
            if (alias, host) in inside:
                inside[alias, host] |= _within(calls[alias], operators)
    counts = Counter({pair: int(hits.sum()) for pair, hits in inside.items() if hits.mean() > 0.5})
    matched: dict[Thread, Thread] = {}
    for (alias, host), _ in counts.most_common():
        if alias not in matched and host not in matched.values():
            matched[alias] = host
    return {alias: thread for alias, (_, thread) in matched.items()}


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
