"""What NVML and DCGM say of the server's GPUs: counters, clocks, and other processes."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from stallscope.run.reader import Run
from stallscope.run.tables import Gpu, GpuCounters, GpuProcess
from stallscope.signals.series import Flags, Floats, Ints, groups, ratio, row_times_s, run_seconds

_POWER_CAP = 0x4
THROTTLE_REASONS = {
    0x2: "a clock that was set lower",
    _POWER_CAP: "its power limit",
    0x8: "a hardware slowdown",
    0x20: "its temperature",
    0x40: "its temperature",
    0x80: "the power brake",
}

_BUSY_PERCENT = 10
_NEAR_S = 0.75


@dataclass(frozen=True)
class GpuNeighbours:
    """Other processes with kernels on the server's GPUs. `busiest` has mean percentages."""

    seen: bool
    busy_at_s: Floats
    # Their part of the kernel time, in the readings in which they had any.
    share_of_busy: float
    busiest: list[tuple[str, float]]

    def busy_near(self, times_s: Floats) -> Flags:
        before, after = np.searchsorted(self.busy_at_s, [times_s - _NEAR_S, times_s + _NEAR_S])
        return np.asarray(after > before)


def find_gpu_neighbours(run: Run, from_s: float, until_s: float) -> GpuNeighbours:
    rows = run.rows(GpuProcess)
    times_s = run_seconds(run, [row.time_ns for row in rows])
    read = [
        (time_s, row)
        for time_s, row in zip(times_s.tolist(), rows, strict=True)
        if from_s < time_s < until_s + _NEAR_S and row.busy_percent >= 0
    ]
    ours = {row.pid for row in rows if row.in_server} or _guess_server([row for _, row in read])
    theirs = [(t, r) for t, r in read if r.pid not in ours and r.busy_percent >= _BUSY_PERCENT]
    neighbours = GpuNeighbours(bool(read), np.unique([t for t, _ in theirs]), 0.0, [])
    near = neighbours.busy_near(np.array([time_s for time_s, _ in read]))
    total = sum(row.busy_percent for (_, row), close in zip(read, near, strict=True) if close)
    percents: Counter[str] = Counter()
    for _, row in theirs:
        percents[f"{row.name or 'a process'} (pid {row.pid})"] += row.busy_percent
    readings = len({time_s for time_s, _ in read})
    return GpuNeighbours(
        neighbours.seen,
        neighbours.busy_at_s,
        min(float(ratio(percents.total(), total)), 0.95),
        [(name, percent / readings) for name, percent in percents.most_common(3)],
    )


def _guess_server(rows: list[GpuProcess]) -> set[int]:
    """Inside a container no id is ours. Of the busy processes, the server has the most memory."""
    busy = [row for row in rows if row.busy_percent > 0]
    return {
        max((row for row in busy if row.gpu == gpu), key=lambda row: row.memory_bytes).pid
        for gpu in {row.gpu for row in busy}
    }


def fixable_reasons(run: Run) -> Ints:
    """For each reading. A GPU at its default power limit is doing all that it can."""
    lowered = run.column(Gpu, "power_limit_mw") < run.column(Gpu, "default_power_limit_mw")
    known = sum(THROTTLE_REASONS)
    reasons = run.column(Gpu, "throttle_reasons").clip(min=0)
    return np.asarray(reasons & np.where(lowered, known, known & ~_POWER_CAP))


def throttled_share(run: Run) -> Floats:
    """For each reading, the share of the SM clock lost to a throttle reason that can be fixed."""
    clock, most = run.column(Gpu, "sm_clock_mhz"), run.column(Gpu, "max_sm_clock_mhz")
    throttled = (fixable_reasons(run) > 0) & (clock > 0)
    return np.where(throttled, ratio(most - clock, most).clip(0, 0.95), 0.0)


def mean_counter(run: Run, column: str, from_s: float, until_s: float) -> float | None:
    """Over the readings that lie wholly in the span, and of the busiest GPU."""
    times_s = row_times_s(run, GpuCounters)
    values, means = run.column(GpuCounters, column), []
    for source in ("gpm", "dcgm"):
        of_source = run.column(GpuCounters, "source") == source
        for rows in groups(run.column(GpuCounters, "gpu")).values():
            rows = rows[of_source[rows]]
            inside = (times_s[rows[:-1]] >= from_s) & (times_s[rows[1:]] <= until_s)
            if len(read := values[rows[1:]][inside & (values[rows[1:]] >= 0)]):
                means.append(float(read.mean()))
        if means:
            return max(means)
    return None
