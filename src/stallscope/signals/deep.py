"""What `--deep` saw the engine's threads do during the load."""

from collections import Counter

import msgspec
import numpy as np
from numpy.typing import NDArray

from stallscope.run.deep_tables import CallKind, CudaCall, OffCpu, Stack
from stallscope.run.reader import Run
from stallscope.signals.series import Flags, Floats, Level, groups, run_seconds

_LISTED = 5
_SLOW_CALL_S = 1e-3
# A copy that takes longer than this has waited for earlier work.
_WAITING_CALL_S = 200e-6
_FRAMES = 8


class CallTimes(msgspec.Struct, frozen=True):
    name: str
    count: int
    total_s: float
    p50_us: float
    p99_us: float
    max_us: float


class SlowLaunch(msgspec.Struct, frozen=True):
    """`taken_by` is the process that had the CPU for most of `off_cpu_ms`, or what blocked."""

    name: str
    start_s: float
    ms: float
    off_cpu_ms: float
    taken_by: str | None


class Absence(msgspec.Struct, frozen=True):
    name: str
    count: int
    seconds: float


class StackCount(msgspec.Struct, frozen=True):
    count: int
    on_cpu: bool
    library: str
    frames: tuple[str, ...]


class Deep(msgspec.Struct, frozen=True):
    """Of the threads' time on a CPU, `polling_s` went to spinning in a wait for the GPU."""

    cuda_calls: tuple[CallTimes, ...]
    slow_launches: tuple[SlowLaunch, ...]
    preempted_by: tuple[Absence, ...]
    blocked_in: tuple[Absence, ...]
    host_work_s: float | None
    polling_s: float | None
    stacks: tuple[StackCount, ...]


class _Spans:
    """The rows of a table that overlap the load, cut to it."""

    def __init__(self, run: Run, table: type[CudaCall | OffCpu], span_s: tuple[float, float]):
        starts_s, ends_s = (run_seconds(run, run.column(table, n)) for n in ("start_ns", "end_ns"))
        self.kept: Flags = (ends_s > span_s[0]) & (starts_s < span_s[1]) & (ends_s >= starts_s)
        self.start_s: Floats = starts_s[self.kept].clip(*span_s)
        self.end_s: Floats = ends_s[self.kept].clip(*span_s)
        self.length_s = self.end_s - self.start_s
        self.tid = run.column(table, "tid")[self.kept]

    def overlap_s(self, other: "_Spans", chosen: Flags | bool = True) -> Floats:
        """Of each span with the chosen spans of `other` in its own thread."""
        overlap_s = np.zeros(len(self.tid))
        for tid, rows in groups(self.tid).items():
            theirs = (other.tid == tid) & chosen
            total = Level.of_intervals(other.start_s[theirs], other.end_s[theirs]).integral()
            overlap_s[rows] = total.between(self.start_s[rows], self.end_s[rows])
        return overlap_s


def waiting_calls(run: Run) -> Flags:
    """The calls that waited for the device."""
    took_ns = run.column(CudaCall, "end_ns") - run.column(CudaCall, "start_ns")
    kinds = [CallKind.SYNCHRONISE.value, CallKind.COPY.value]
    return np.where(
        took_ns > _WAITING_CALL_S * 1e9, np.isin(run.column(CudaCall, "kind"), kinds), False
    )


def summarise_deep(run: Run, from_s: float, until_s: float) -> Deep:
    calls, away = (_Spans(run, table, (from_s, until_s)) for table in (CudaCall, OffCpu))
    names, waiting = run.column(CudaCall, "name")[calls.kept], waiting_calls(run)[calls.kept]
    preempted = run.column(OffCpu, "preempted")[away.kept]
    for_gpu = away.overlap_s(calls, waiting) > away.length_s / 2
    who = _who(run, away.kept, for_gpu)
    off_cpu_s = calls.overlap_s(away)
    polling_s = float((calls.length_s - off_cpu_s)[waiting].sum())
    on_cpu_s = len(np.unique(away.tid)) * (until_s - from_s) - float(away.length_s.sum())
    launches = np.isin(
        run.column(CudaCall, "kind")[calls.kept], [CallKind.LAUNCH, CallKind.GRAPH_LAUNCH]
    )
    slow = np.flatnonzero(launches & (calls.length_s >= _SLOW_CALL_S))

    def slow_launch(i: int) -> SlowLaunch:
        within = (
            (away.tid == calls.tid[i])
            & (away.start_s < calls.end_s[i])
            & (away.end_s > calls.start_s[i])
        )
        longest = _absences(who[within], away.length_s[within])
        times = calls.start_s[i] - from_s, calls.length_s[i] * 1e3, off_cpu_s[i] * 1e3
        start_s, ms, off_cpu_ms = (round(float(time), 4) for time in times)
        return SlowLaunch(names[i], start_s, ms, off_cpu_ms, longest[0].name if longest else None)

    both = bool(len(names) and len(away.tid))
    return Deep(
        cuda_calls=tuple(_call_times(n, calls.length_s[rows]) for n, rows in groups(names).items()),
        slow_launches=tuple(map(slow_launch, slow[np.argsort(-calls.length_s[slow])[:_LISTED]])),
        preempted_by=_absences(who[preempted], away.length_s[preempted]),
        blocked_in=_absences(who[~preempted], away.length_s[~preempted]),
        host_work_s=on_cpu_s - polling_s if both else None,
        polling_s=polling_s if both else None,
        stacks=_stacks(run, from_s, until_s),
    )


def _who(run: Run, kept: Flags, for_gpu: Flags) -> NDArray[np.object_]:
    columns = (
        run.column(OffCpu, n)[kept] for n in ("preempted", "next_pid", "next_name", "blocked_in")
    )

    def name(preempted: bool, pid: int, process: str, call: str, waits_for_gpu: bool) -> str:
        if preempted:
            return (
                f"{process or 'a process'} (pid {pid})" if pid else "a quota, or an unseen process"
            )
        return (call or "something else") + ", waiting for the GPU" * bool(waits_for_gpu)

    return np.array([name(*row) for row in zip(*columns, for_gpu, strict=True)], object)


def _absences(names: NDArray[np.object_], length_s: Floats) -> tuple[Absence, ...]:
    found = [
        Absence(n, len(rows), float(length_s[rows].sum())) for n, rows in groups(names).items()
    ]
    return tuple(sorted(found, key=lambda absence: -absence.seconds)[:_LISTED])


def _call_times(name: str, length_s: Floats) -> CallTimes:
    micros = (np.quantile(length_s, [0.5, 0.99, 1]) * 1e6).round(1).tolist()
    return CallTimes(name, len(length_s), float(length_s.sum()), *micros)


def _stacks(run: Run, from_s: float, until_s: float) -> tuple[StackCount, ...]:
    counts = Counter(
        (row.on_cpu, row.library if row.on_cpu else "", tuple(row.frames.splitlines()[:_FRAMES]))
        for row in run.rows(Stack)
        if row.frames and from_s <= run_seconds(run, row.start_ns) <= until_s
    )
    return tuple(StackCount(count, *stack) for stack, count in counts.most_common(_LISTED))
