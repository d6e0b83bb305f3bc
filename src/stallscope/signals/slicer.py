"""Puts the host's sampled counters onto the slices of the timeline."""

import numpy as np

from stallscope.run.clock import NS_PER_S
from stallscope.run.reader import Run
from stallscope.run.tables import CpuTime, Gpu, RecorderTime
from stallscope.signals.series import Floats, Total, around, groups, ratio, row_times_s
from stallscope.signals.threads import parse_cpu_list

# Counters that are read once a second are compared over this much time each way.
_REACH_S = 0.75
_IDLE_WEIGHT = 0.02


class Slicer:
    """Spreads a counter's growth over the slices, mostly over those in which we had a request.

    Readings are 100 ms apart, and an even spread would lose part of a short request to idleness.
    """

    def __init__(self, edges: Floats, busy_s: Floats) -> None:
        self.edges, self.busy_s, self.length_s = edges, busy_s, np.diff(edges)
        self._weight = Total.of_slices(edges, busy_s + _IDLE_WEIGHT * (self.length_s - busy_s))

    def __call__(self, counter: Total) -> Floats:
        outside_s = counter.times - np.clip(counter.times, self.edges[0], self.edges[-1])
        axis = self._weight.at(counter.times) + outside_s
        amounts = Total(axis, counter.values).per_slice(self._weight.values)
        return np.where(self.busy_s > 0, amounts.clip(min=0), 0.0)

    def share(self, part: Floats, whole: Floats, tolerance: float = 1.0) -> Floats:
        """How much of `whole` the amount of `part` nearby can account for, at most all."""
        nearby = around(self.edges, part, _REACH_S), around(self.edges, whole, _REACH_S)
        return np.minimum(ratio(*nearby) * tolerance, 1.0)


def recorder_run_s(run: Run, slicer: Slicer, cpus: set[int]) -> Floats:
    allowed = parse_cpu_list(",".join(run.column(RecorderTime, "allowed_cpus")[:1]))
    times_s = row_times_s(run, RecorderTime)
    run_s = slicer(Total(times_s, run.column(RecorderTime, "run_ns") / NS_PER_S))
    return run_s * ratio(len(allowed & cpus), len(allowed))


def cpu_times_s(run: Run, slicer: Slicer, cpus: set[int]) -> tuple[Floats, Floats]:
    """Busy time summed over `cpus`, and the most that the hypervisor took from one of them."""
    times_s = row_times_s(run, CpuTime)
    busy, stolen = (run.column(CpuTime, name) / NS_PER_S for name in ("busy_ns", "stolen_ns"))
    busy_s, stolen_s = np.zeros_like(slicer.busy_s), np.zeros_like(slicer.busy_s)
    for cpu, rows in groups(run.column(CpuTime, "cpu")).items():
        if cpu in cpus:
            busy_s += slicer(Total(times_s[rows], busy[rows]))
            stolen_s = np.maximum(stolen_s, slicer(Total(times_s[rows], stolen[rows])))
    return busy_s, stolen_s


def gpu_busy_totals(run: Run) -> dict[int, Total]:
    """For each GPU, the seconds that its readings of `utilization.gpu` add up to."""
    times_s = row_times_s(run, Gpu)
    percent = run.column(Gpu, "busy_percent")
    totals = {}
    for gpu, rows in groups(run.column(Gpu, "gpu")).items():
        rows = rows[percent[rows] >= 0]
        if len(rows) >= 2:
            busy_s = np.diff(times_s[rows]) * percent[rows[1:]] / 100
            totals[gpu] = Total.of_slices(times_s[rows], busy_s)
    return totals


def least_gpu_busy_s(run: Run, slicer: Slicer) -> Floats | None:
    """Of the least busy GPU: the others spin in a collective while they wait for its rank."""
    each = [np.minimum(slicer(total), slicer.busy_s) for total in gpu_busy_totals(run).values()]
    return min(each, key=np.sum, default=None)
