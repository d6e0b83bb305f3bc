"""What `--deep` saw the engine's threads do during the load."""

from collections import Counter
from dataclasses import dataclass
from itertools import starmap
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from stallscope.run.deep_tables import CallKind, CudaCall, OffCpu, Stack
from stallscope.run.reader import Run
from stallscope.run.tables import Row
from stallscope.signals.series import Flags, Floats, Intervals, Ints, groups, run_seconds, totals_by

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


class OffCpuTime(msgspec.Struct, frozen=True):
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
    preempted_by: tuple[OffCpuTime, ...]
    blocked_in: tuple[OffCpuTime, ...]
    host_work_s: float | None
    polling_s: float | None
    stacks: tuple[StackCount, ...]


@dataclass(frozen=True)
class _ThreadIntervals(Intervals):
    """`row` is each one's place in its table."""

    row: Ints
    tid: Ints

    def overlap_s(self, other: Self) -> Floats:
        """Of each with those of `other` in its own thread."""
        overlap_s = np.zeros(len(self))
        for tid, rows in groups(self.tid).items():
            overlap_s[rows] = self.where(rows).of(other.where(other.tid == tid).level().integral())
        return overlap_s


def _during(run: Run, table: type[Row], from_s: float, until_s: float) -> _ThreadIntervals:
    every, tid = Intervals.of_rows(run, table), run.column(table, "tid")
    kept = (every.end_s > from_s) & (every.start_s < until_s) & (every.length_s >= 0)
    spans = _ThreadIntervals(every.start_s, every.end_s, np.arange(len(every)), tid)
    return spans.where(kept).clipped(from_s, until_s)


def waiting_calls(run: Run) -> Flags:
    """The calls that waited for the device."""
    slow = Intervals.of_rows(run, CudaCall).length_s > _WAITING_CALL_S
    kinds = [CallKind.SYNCHRONISE.value, CallKind.COPY.value]
    return np.isin(run.column(CudaCall, "kind"), kinds) & slow


def summarise_deep(run: Run, from_s: float, until_s: float) -> Deep:
    calls, off_cpu = (_during(run, table, from_s, until_s) for table in (CudaCall, OffCpu))
    names, waiting = run.column(CudaCall, "name")[calls.row], waiting_calls(run)[calls.row]
    preempted = run.column(OffCpu, "preempted")[off_cpu.row]
    for_gpu = off_cpu.overlap_s(calls.where(waiting)) > off_cpu.length_s / 2
    reasons = _off_cpu_reasons(run, off_cpu.row, for_gpu)
    off_cpu_s = calls.overlap_s(off_cpu)
    polling_s = float((calls.length_s - off_cpu_s)[waiting].sum())
    on_cpu_s = len(np.unique(off_cpu.tid)) * (until_s - from_s) - float(off_cpu.length_s.sum())
    launches = np.isin(
        run.column(CudaCall, "kind")[calls.row], [CallKind.LAUNCH, CallKind.GRAPH_LAUNCH]
    )
    slow = np.flatnonzero(launches & (calls.length_s >= _SLOW_CALL_S))

    def by_reason(chosen: Flags) -> tuple[OffCpuTime, ...]:
        return tuple(
            starmap(OffCpuTime, totals_by(reasons[chosen], off_cpu.length_s[chosen])[:_LISTED])
        )

    def slow_launch(i: int) -> SlowLaunch:
        overlaps = off_cpu.clipped(calls.start_s[i], calls.end_s[i]).length_s > 0
        longest = by_reason(overlaps & (off_cpu.tid == calls.tid[i]))
        times = calls.start_s[i] - from_s, calls.length_s[i] * 1e3, off_cpu_s[i] * 1e3
        start_s, ms, off_cpu_ms = (round(float(time), 4) for time in times)
        return SlowLaunch(names[i], start_s, ms, off_cpu_ms, longest[0].name if longest else None)

    both = bool(len(calls) and len(off_cpu))
    return Deep(
        cuda_calls=tuple(_call_times(n, calls.length_s[rows]) for n, rows in groups(names).items()),
        slow_launches=tuple(map(slow_launch, slow[np.argsort(-calls.length_s[slow])[:_LISTED]])),
        preempted_by=by_reason(preempted),
        blocked_in=by_reason(~preempted),
        host_work_s=on_cpu_s - polling_s if both else None,
        polling_s=polling_s if both else None,
        stacks=_stacks(run, from_s, until_s),
    )


def _off_cpu_reasons(run: Run, rows: Ints, for_gpu: Flags) -> NDArray[np.object_]:
    columns = (
        run.column(OffCpu, n)[rows] for n in ("preempted", "next_pid", "next_name", "blocked_in")
    )

    def name(preempted: bool, pid: int, process: str, call: str, waits_for_gpu: bool) -> str:
        if preempted:
            return (
                f"{process or 'a process'} (pid {pid})" if pid else "a quota, or an unseen process"
            )
        return (call or "something else") + ", waiting for the GPU" * bool(waits_for_gpu)

    return np.array([name(*row) for row in zip(*columns, for_gpu, strict=True)], object)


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
