"""Each traced process's events as columns. Times are seconds since the trace began."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stallscope.run.clock import NS_PER_S
from stallscope.run.probe_tables import Kernel
from stallscope.run.trace_reader import TraceRun
from stallscope.run.trace_tables import HostSpan, SpanKind, TracedDevice, TraceFile
from stallscope.signals.series import Flags, Floats, Intervals, Ints
from stallscope.timeline.trace.names import Call, Family, call_of, family_of

Codes = NDArray[np.integer[Any]]

# Profilers are known to give a few events the time zero.
_MAX_OFFSET_NS = 7 * 86_400 * NS_PER_S
_LATENCY_S = 10e-6
_MIN_IMMEDIATE = 5


@dataclass(frozen=True)
class Spans(Intervals):
    """In the order of their starts. `name` points into `names`."""

    names: list[str]
    name: Codes
    thread: Codes

    def named(self, pattern: re.Pattern[str]) -> "Spans":
        codes = [code for code in np.unique(self.name) if pattern.search(self.names[code])]
        return self.where(np.isin(self.name, codes))


@dataclass(frozen=True)
class Operations(Intervals):
    """Kernels and copies, stream by stream in the order of their starts.

    `stream` numbers the streams, `row` is the index in the run's table, and `call` that of the
    launch among the process's calls, or -1.
    """

    names: list[str]
    name: Codes
    family: Codes
    stream: Codes
    device: Codes
    row: Codes
    call: Codes

    @property
    def opens_stream(self) -> Flags:
        return np.asarray(np.diff(self.stream, prepend=-1) != 0)

    @property
    def is_kernel(self) -> Flags:
        return np.asarray(self.family < Family.HOST_COPY)

    def are(self, *families: Family) -> Flags:
        return np.isin(self.family, families)


@dataclass(frozen=True)
class Process:
    """`skew_s` was added to the device's times, to bring them onto the host's clock."""

    pid: int
    rank: int
    file: TraceFile
    device: TracedDevice | None
    origin_ns: int
    skew_s: float
    operations: Operations
    calls: Spans
    call_kind: Codes
    operators: Spans
    annotations: Spans
    python: Spans
    overhead: Spans

    def seconds(self, times_ns: Ints) -> Floats:
        return (times_ns - self.origin_ns) / NS_PER_S

    def launched_by(self, kind: Call) -> Flags:
        return np.asarray(np.append(self.call_kind, Call.OTHER)[self.operations.call] == kind)


def read_processes(run: TraceRun) -> list[Process]:
    kernel_rows, span_rows = (list(_rows_by_process(run, table)) for table in (Kernel, HostSpan))
    firsts_ns = [
        int(run.column(table, "start_ns")[rows].min())
        for table, every in ((Kernel, kernel_rows), (HostSpan, span_rows))
        for rows in every
        if len(rows)
    ]
    reader = _Reader(run, min(firsts_ns, default=0))
    every = enumerate(zip(kernel_rows, span_rows, strict=True))
    return [reader.process(pid, *rows) for pid, rows in every if any(map(len, rows))]


def _rows_by_process(run: TraceRun, table: type[Kernel | HostSpan]) -> Iterator[Codes]:
    pids, starts_ns = run.column(table, "pid"), run.column(table, "start_ns")
    order = np.lexsort((starts_ns, pids)).astype(np.int32)
    edges = np.cumsum(np.bincount(pids, minlength=len(run.manifest.processes)))
    for rows in np.split(order, edges[:-1]):
        middle_ns = starts_ns[rows[len(rows) // 2]] if len(rows) else 0
        yield rows[np.abs(starts_ns[rows] - middle_ns) < _MAX_OFFSET_NS]


class _Reader:
    def __init__(self, run: TraceRun, origin_ns: int) -> None:
        self._run, self._origin_ns = run, origin_ns
        self._span_name, self._span_names = run.names(HostSpan, "name")
        self._kernel_name, self._kernel_names = run.names(Kernel, "name")
        is_copy = np.zeros(len(self._kernel_names), bool)
        is_copy[self._kernel_name[run.column(Kernel, "copied_bytes") >= 0]] = True
        self._families = np.array(list(map(family_of, self._kernel_names, is_copy)), np.int8)

    def process(self, pid: int, kernel_rows: Codes, span_rows: Codes) -> Process:
        manifest, kind = self._run.manifest, self._run.column(HostSpan, "kind")[span_rows]
        calls, *others = (self._spans(span_rows[kind == each]) for each in SpanKind)
        kinds = np.zeros(len(calls.names), np.int8)
        for code in np.unique(calls.name):
            kinds[code] = call_of(calls.names[code])
        operations = self._operations(kernel_rows, span_rows[kind == SpanKind.CALL])
        skew_s = _skew_s(operations, calls, kinds[calls.name])
        for times_s in (operations.start_s, operations.end_s):
            times_s += skew_s
        traced = manifest.processes[pid]
        return Process(
            pid,
            pid if traced.rank is None else traced.rank,
            manifest.files[traced.file],
            next(iter(traced.devices), None),
            self._origin_ns,
            skew_s,
            operations,
            calls,
            kinds[calls.name],
            *others,
        )

    def _times_s(self, table: type[Kernel | HostSpan], rows: Codes) -> tuple[Floats, Floats]:
        start_s, end_s = (
            (self._run.column(table, name)[rows] - self._origin_ns) / NS_PER_S
            for name in ("start_ns", "end_ns")
        )
        return start_s, np.maximum(end_s, start_s)

    def _spans(self, rows: Codes) -> Spans:
        thread, times_s = self._run.column(HostSpan, "thread")[rows], self._times_s(HostSpan, rows)
        return Spans(*times_s, self._span_names, self._span_name[rows], thread)

    def _operations(self, rows: Codes, call_rows: Codes) -> Operations:
        device, stream = (self._run.column(Kernel, name) for name in ("device", "stream"))
        rows = rows[np.lexsort((stream[rows], device[rows]))]
        changes = [np.diff(column[rows], prepend=column[rows[:1]]) for column in (device, stream)]
        name = self._kernel_name[rows]
        return Operations(
            *self._times_s(Kernel, rows),
            self._kernel_names,
            name,
            self._families[name],
            np.cumsum(np.logical_or(*changes), dtype=np.int32),
            device[rows].astype(np.int16),
            rows,
            look_up(
                self._run.column(Kernel, "correlation")[rows],
                self._run.column(HostSpan, "correlation")[call_rows],
            ),
        )


def _skew_s(operations: Operations, calls: Spans, call_kind: Codes) -> float:
    """On one clock no kernel precedes its launch, and an idle device starts one at once."""
    first = np.flatnonzero((operations.call >= 0) & (np.diff(operations.call, prepend=-1) != 0))
    if not len(first):
        return 0.0
    latency_s = operations.start_s[first] - calls.start_s[operations.call[first]]
    least_s = float(np.quantile(latency_s, 0.01))
    idle = operations.start_s[first] - operations.end_s[first - 1] > _LATENCY_S
    idle &= call_kind[operations.call[first]] == Call.OTHER
    immediate = latency_s[idle] < least_s + 4 * _LATENCY_S
    lagging = least_s > 4 * _LATENCY_S and immediate.sum() >= max(idle.sum() / 3, _MIN_IMMEDIATE)
    return _LATENCY_S * lagging - least_s if least_s < 0 or lagging else 0.0


def look_up(values: Codes, keys: Codes) -> Codes:
    """The first place of each in `keys`, or -1. A negative key is an unknown one."""
    if not len(keys):
        return np.full(len(values), -1, np.int32)
    order = np.argsort(keys, kind="stable").astype(np.int32)
    found = order[np.searchsorted(keys[order], values).clip(max=len(keys) - 1)]
    return np.where((keys[found] == values) & (values >= 0), found, -1)
