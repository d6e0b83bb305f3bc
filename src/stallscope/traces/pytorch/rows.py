"""Turns blocks of events into the rows of the tables."""

import re
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stallscope.run.probe_tables import Kernel
from stallscope.run.tables import UNKNOWN
from stallscope.run.trace_tables import HostSpan, Matmul, SpanKind
from stallscope.traces.limits import MAX_PROCESSES, MAX_THREADS
from stallscope.traces.lookup import Lookup, Numbering
from stallscope.traces.naming import call_name, copy_name, memset_name
from stallscope.traces.pytorch import sizes
from stallscope.traces.pytorch.columns import Timed, integers, numbers_or_tracks
from stallscope.traces.pytorch.events import Args, Event
from stallscope.traces.pytorch.threads import Thread
from stallscope.traces.store import Store

MIN_PYTHON_US = 20
# The grid of a shorter kernel tells nothing of its speed, and most kernels are shorter.
_MIN_SIZED_NS = 20_000

_COPIES = {
    "gpu_memcpy": copy_name,
    "memcpy": copy_name,
    "gpu_memset": memset_name,
    "memset": memset_name,
}
_SPANS = {
    "cuda_runtime": SpanKind.CALL,
    "cuda_driver": SpanKind.CALL,
    "runtime": SpanKind.CALL,
    "cpu_op": SpanKind.OPERATOR,
    "operator": SpanKind.OPERATOR,
    "user_annotation": SpanKind.ANNOTATION,
    "python_function": SpanKind.PYTHON,
    "overhead": SpanKind.OVERHEAD,
}
# A trace in which nothing ran still has the profiler's own span, of category `Trace`.
_KNOWN = {"kernel", *_COPIES, *_SPANS, "trace"}
# Older versions wrote these as operators.
_ANNOTATIONS = ("ProfilerStep#", "enumerate(DataLoader)", "Optimizer.", "nccl:")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
# SGLang's merged trace puts `[TP01-DP00]` before the `pid` of each rank's events.
_RANK_LABEL = re.compile(r"\[[^\]]*\]")


class _Role(IntEnum):
    PLAIN = 0
    MATMUL = 1
    ANNOTATION = 2
    GLOO = 3


class RowMaker:
    """`labels` numbers the file's processes. Only a merged trace has more than one."""

    def __init__(self, store: Store) -> None:
        self.labels = Numbering("processes", MAX_PROCESSES)
        self.devices: set[tuple[int, int]] = set()
        self.threads: defaultdict[SpanKind, set[Thread]] = defaultdict(set)
        self.categories: set[str] = set()
        self.kept = self.skipped = 0
        self._store = store
        self._pids = Lookup[int | str](lambda pid: self.labels[_label(pid)])
        threads = Numbering("threads", MAX_THREADS)
        self._tids = Lookup[int | str](lambda tid: threads[str(tid)])
        self._roles = Lookup(_role)
        names = store.names(HostSpan)
        self._names: dict[SpanKind, Lookup[str] | Numbering] = dict.fromkeys(SpanKind, names)
        self._names[SpanKind.CALL] = Lookup[str](lambda name: names[call_name(name)])
        self._names[SpanKind.PYTHON] = Lookup[str](lambda name: names[_ADDRESS.sub("", name)])

    def add(self, events: list[Event]) -> None:
        groups = defaultdict(list)
        for event in events:
            groups[event.cat].append(event)
        for spelling, group in groups.items():
            if (category := spelling.lower()) in _KNOWN:
                self.categories.add(category)
                self._add_group(group, category)

    def _add_group(self, events: list[Event], category: str) -> None:
        if category == "trace":
            return
        if category == "python_function":
            # Not `>=`, so that a call without a duration is counted as skipped.
            events = [event for event in events if not event.dur < MIN_PYTHON_US]
        timed = Timed(events)
        self.kept += len(timed.events)
        self.skipped += len(events) - len(timed.events)
        if not timed.events:
            return
        pids = self._pids.each([event.pid for event in timed.events])
        if category in _SPANS:
            self._add_spans(timed, pids, _SPANS[category])
        else:
            self._add_kernels(timed, pids, category)

    def _add_kernels(self, timed: Timed, pids: NDArray[np.int32], category: str) -> None:
        events, names = timed.events, timed.names
        all_args = [event.args for event in events]
        devices = numbers_or_tracks([args.device for args in all_args], events, "pid")
        self.devices |= _pairs(pids, devices)
        copied_bytes: Any = UNKNOWN
        if category in _COPIES:
            names = list(map(_COPIES[category], names))
            copied_bytes = [max(args.size_bytes or 0, 0) for args in all_args]
        self._store.add(
            Kernel,
            len(events),
            pid=pids,
            name=self._store.names(Kernel).each(names),
            device=devices,
            stream=numbers_or_tracks([args.stream for args in all_args], events, "tid"),
            correlation=integers([args.correlation for args in all_args]),
            start_ns=timed.start_ns,
            end_ns=timed.end_ns,
            copied_bytes=copied_bytes,
            threads=_threads(timed, all_args),
        )
        rows = [row for row, args in enumerate(all_args) if args.collective]
        collectives = _chosen(timed, rows, pids, timed.start_ns)
        self._store.add_rows([sizes.kernel_message(*each) for each in collectives])

    def _add_spans(self, timed: Timed, pids: NDArray[np.int32], kind: SpanKind) -> None:
        threads = self._tids.each([event.tid for event in timed.events])
        self.threads[kind] |= _pairs(pids, threads)
        kinds: Any = kind
        correlations: Any = UNKNOWN
        if kind is SpanKind.CALL:
            correlations = integers([event.args.correlation for event in timed.events])
        elif kind in (SpanKind.OPERATOR, SpanKind.ANNOTATION):
            roles = self._roles.each(timed.names)
            kinds = np.where(roles >= _Role.ANNOTATION.value, SpanKind.ANNOTATION.value, kind.value)
            self._add_sizes(timed, pids, threads, roles)
        self._store.add(
            HostSpan,
            len(threads),
            pid=pids,
            thread=threads,
            kind=kinds,
            name=self._names[kind].each(timed.names),
            start_ns=timed.start_ns,
            end_ns=timed.end_ns,
            correlation=correlations,
        )

    def _add_sizes(
        self, timed: Timed, pids: NDArray[Any], threads: NDArray[Any], roles: NDArray[Any]
    ) -> None:
        rows = np.flatnonzero(roles == _Role.MATMUL.value).tolist()
        products = _chosen(timed, rows, pids, threads, timed.start_ns, timed.end_ns)
        self._store.add_rows(
            [
                Matmul(pid, thread, start_ns, end_ns, *size)
                for event, pid, thread, start_ns, end_ns in products
                if (size := sizes.matmul_size(event))
            ]
        )
        rows = np.flatnonzero(roles == _Role.GLOO.value).tolist()
        collectives = _chosen(timed, rows, pids, timed.start_ns)
        self._store.add_rows([sizes.gloo_message(*each) for each in collectives])


def _threads(timed: Timed, all_args: list[Args]) -> NDArray[np.int64]:
    threads = np.full(len(all_args), UNKNOWN)
    rows = np.flatnonzero(timed.end_ns - timed.start_ns >= _MIN_SIZED_NS)
    threads[rows] = [sizes.threads_of(all_args[row]) for row in rows.tolist()]
    return threads


def _chosen(timed: Timed, rows: list[int], *columns: NDArray[Any]) -> Iterator[Any]:
    """Each of these rows' event, with its value in each column."""
    events = [timed.events[row] for row in rows]
    return zip(events, *(column[rows].tolist() for column in columns), strict=True)


def _pairs(pids: NDArray[Any], values: NDArray[Any]) -> set[tuple[int, int]]:
    changes = np.flatnonzero((pids[1:] != pids[:-1]) | (values[1:] != values[:-1]))
    rows = np.append(changes, len(pids) - 1)
    return set(zip(pids[rows].tolist(), values[rows].tolist(), strict=True))


def _label(pid: int | str) -> str:
    found = _RANK_LABEL.match(str(pid))
    return found[0] if found else ""


def _role(name: str) -> int:
    if name in sizes.MATMULS:
        return _Role.MATMUL
    if name.startswith(sizes.GLOO_PREFIX):
        return _Role.GLOO
    return _Role.ANNOTATION if name.startswith(_ANNOTATIONS) else _Role.PLAIN
