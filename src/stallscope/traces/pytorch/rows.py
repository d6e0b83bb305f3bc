"""Turns blocks of events into columns."""

import re
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal
from enum import IntEnum
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stallscope.run.probe_tables import Kernel
from stallscope.run.tables import UNKNOWN
from stallscope.run.trace_tables import HostSpan, Matmul, SpanKind
from stallscope.traces.limits import MAX_DURATION_NS, MAX_PROCESSES, MAX_THREADS, MAX_TIME_NS
from stallscope.traces.lookup import Lookup, Numbering
from stallscope.traces.naming import call_name
from stallscope.traces.pytorch import sizes
from stallscope.traces.pytorch.events import Event
from stallscope.traces.store import Store

MIN_PYTHON_US = 20

_KERNELS = ("kernel",)
_COPIES = ("gpu_memcpy", "memcpy")
_MEMSETS = ("gpu_memset", "memset")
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
_KNOWN = {*_KERNELS, *_COPIES, *_MEMSETS, *_SPANS, "trace"}
# Before 2022 these were written as operators.
_ANNOTATIONS = ("ProfilerStep#", "enumerate(DataLoader)", "Optimizer.", "nccl:")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
# SGLang's merged trace puts `[TP01-DP00]` before the `pid` of each rank's events.
_RANK_LABEL = re.compile(r"\[[^\]]*\]")
_LAST_NUMBER = re.compile(r"(\d{1,18})\D*$")


class _Role(IntEnum):
    PLAIN = 0
    MATMUL = 1
    ANNOTATION = 2
    GLOO = 3


@dataclass(frozen=True)
class _Timed:
    events: list[Event]
    pid: NDArray[np.int32]
    start_ns: NDArray[np.int64]
    end_ns: NDArray[np.int64]


class RowMaker:
    """`labels` numbers the file's processes. Only a merged trace has more than one."""

    def __init__(self, store: Store) -> None:
        self.labels = Numbering("processes", MAX_PROCESSES)
        self.devices: defaultdict[int, set[int]] = defaultdict(set)
        self.categories: set[str] = set()
        self.kept = self.skipped = 0
        self._store = store
        self._pids = Lookup[int | str](lambda pid: self.labels[_label(pid)])
        threads = Numbering("threads", MAX_THREADS)
        self._threads = Lookup[int | str](lambda tid: threads[str(tid)])
        self._roles = Lookup(_role)
        names = store.names(HostSpan)
        self._names: dict[SpanKind, Lookup[str] | Numbering] = dict.fromkeys(SpanKind, names)
        self._names[SpanKind.CALL] = Lookup[str](lambda name: names[call_name(name)])
        self._names[SpanKind.PYTHON] = Lookup[str](lambda name: names[_ADDRESS.sub("", name)])

    def add(self, events: list[Event]) -> None:
        groups = defaultdict(list)
        for event in events:
            if event.ph == "X":
                groups[event.cat].append(event)
        for spelling, group in groups.items():
            if (category := spelling.lower()) not in _KNOWN:
                continue
            self.categories.add(category)
            if category in _SPANS:
                self._add_spans(group, _SPANS[category])
            elif category != "trace":
                self._add_kernels(self._timed(group), category)

    def _timed(self, events: list[Event]) -> _Timed:
        starts_us = [event.ts for event in events]
        rough_us = _floats(starts_us)
        duration_us = _floats([event.dur for event in events])
        sound = (np.abs(rough_us) < MAX_TIME_NS / 1000) & (duration_us >= 0)
        sound &= duration_us < MAX_DURATION_NS / 1000
        if not (sound.all() and all(event.name for event in events)):
            kept = [event for event in compress(events, sound) if event.name]
            self.skipped += len(events) - len(kept)
            return self._timed(kept)
        self.kept += len(events)
        start_ns = _nanoseconds(starts_us, rough_us)
        end_ns = start_ns + np.rint(duration_us * 1000).astype(np.int64)
        return _Timed(events, self._pids.each([event.pid for event in events]), start_ns, end_ns)

    def _add_kernels(self, timed: _Timed, category: str) -> None:
        events = timed.events
        all_args = [event.args for event in events]
        devices = _numbers([args.device for args in all_args], events, "pid")
        for pid in set(timed.pid.tolist()):
            self.devices[pid].update(devices[timed.pid == pid].tolist())
        names = [event.name for event in events]
        copied_bytes: Any = UNKNOWN
        if category not in _KERNELS:
            names = [_copy_name(name, category) for name in names]
            copied_bytes = [max(args.size_bytes, 0) for args in all_args]
        self._store.add(
            Kernel,
            len(events),
            pid=timed.pid,
            name=self._store.names(Kernel).each(names),
            device=devices,
            stream=_numbers([args.stream for args in all_args], events, "tid"),
            correlation=_integers([args.correlation for args in all_args]),
            start_ns=timed.start_ns,
            end_ns=timed.end_ns,
            copied_bytes=copied_bytes,
        )
        self._store.add_rows(
            [
                sizes.kernel_message(args, int(timed.pid[row]), int(timed.start_ns[row]))
                for row, args in enumerate(all_args)
                if args.collective
            ]
        )

    def _add_spans(self, events: list[Event], kind: SpanKind) -> None:
        if kind is SpanKind.PYTHON:
            events = [event for event in events if not event.dur < MIN_PYTHON_US]
        timed = self._timed(events)
        events = timed.events
        names = [event.name for event in events]
        threads = self._threads.each([event.tid for event in events])
        kinds: Any = kind
        correlations: Any = UNKNOWN
        if kind is SpanKind.CALL:
            correlations = _integers([event.args.correlation for event in events])
        elif kind in (SpanKind.OPERATOR, SpanKind.ANNOTATION):
            roles = self._roles.each(names)
            kinds = np.where(roles >= _Role.ANNOTATION, SpanKind.ANNOTATION, kind)
            self._add_sizes(timed, threads, roles)
        self._store.add(
            HostSpan,
            len(events),
            pid=timed.pid,
            thread=threads,
            kind=kinds,
            name=self._names[kind].each(names),
            start_ns=timed.start_ns,
            end_ns=timed.end_ns,
            correlation=correlations,
        )

    def _add_sizes(self, timed: _Timed, threads: NDArray[np.int32], roles: NDArray[Any]) -> None:
        def having(role: _Role) -> Any:
            rows = np.flatnonzero(roles == role)
            columns = (
                rows,
                timed.pid[rows],
                threads[rows],
                timed.start_ns[rows],
                timed.end_ns[rows],
            )
            return zip(*(column.tolist() for column in columns), strict=True)

        self._store.add_rows(
            [
                Matmul(pid, thread, start_ns, end_ns, *size)
                for row, pid, thread, start_ns, end_ns in having(_Role.MATMUL)
                if (size := sizes.matmul_size(timed.events[row]))
            ]
        )
        self._store.add_rows(
            [
                sizes.gloo_message(timed.events[row], pid, start_ns)
                for row, pid, _, start_ns, _ in having(_Role.GLOO)
            ]
        )


def _label(pid: int | str) -> str:
    found = _RANK_LABEL.match(str(pid))
    return found[0] if found else ""


def _role(name: str) -> int:
    if name in sizes.MATMULS:
        return _Role.MATMUL
    if name.startswith(sizes.GLOO_PREFIX):
        return _Role.GLOO
    return _Role.ANNOTATION if name.startswith(_ANNOTATIONS) else _Role.PLAIN


def _copy_name(name: str, category: str) -> str:
    return name


def _floats(values: list[Any]) -> NDArray[np.float64]:
    return np.fromiter(values, np.float64, len(values))


def _integers(values: list[Any]) -> NDArray[np.int64]:
    return np.fromiter(values, np.int64, len(values))


def _numbers(values: list[Any], events: list[Event], track: str) -> NDArray[np.int64]:
    """Where the arguments lack a device or a stream, the event's track has it: `stream 7`."""
    try:
        return _integers(values)
    except (TypeError, ValueError, OverflowError):
        texts = (_LAST_NUMBER.search(str(getattr(event, track))) for event in events)
        return _integers([int(found[1]) if found else 0 for found in texts])


def _nanoseconds(times_us: list[Any], rough_us: NDArray[np.float64]) -> NDArray[np.int64]:
    if times_us and isinstance(times_us[-1], Decimal):
        return _integers([round(time_us * 1000) for time_us in times_us])
    # The product of the whole time would be rounded.
    whole_us = np.floor(rough_us)
    return whole_us.astype(np.int64) * 1000 + np.rint((rough_us - whole_us) * 1000).astype(np.int64)
