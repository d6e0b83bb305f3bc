"""What slowed the GPU itself: another process's time slices, a lowered clock, or a kernel."""

from dataclasses import dataclass

import numpy as np

from stallscope.run.reader import Run
from stallscope.run.tables import Gpu
from stallscope.signals.gpus import GpuNeighbours, mean_counter, throttled_share
from stallscope.signals.series import Flags, Floats, Level, groups, row_times_s
from stallscope.timeline.assumptions import BANDWIDTH_BOUND
from stallscope.timeline.steps.device import DeviceWork
from stallscope.timeline.steps.experts import ExpertKernels, time_experts
from stallscope.timeline.steps.kernels import DecodeKernels, find_decode_kernels
from stallscope.timeline.steps.periods import Periods
from stallscope.timeline.steps.steps import Steps

_ENOUGH_STEPS = 50
# A span is undisturbed most of the time if its median is this near its quickest.
_STEADY = 1.2


@dataclass(frozen=True)
class Slowdown:
    """The shares of each step's device time that it would not have needed otherwise."""

    by_neighbours: Floats
    by_clock: Floats
    kernels: DecodeKernels | None = None
    experts: ExpertKernels | None = None


def find_slowdown(
    run: Run,
    neighbours: GpuNeighbours,
    steps: Steps,
    periods: Periods,
    work: DeviceWork,
    shared: Flags,
    decoding: Flags,
) -> Slowdown:
    """`shared` marks the steps near a neighbour's kernels, `decoding` those without a prefill."""
    taken = _share_taken(neighbours, work.sampling_s[shared & decoding & work.sampling_measured])
    slower = 1 - _clock_share(run, periods)
    # A step that waits for memory gains from a faster clock only up to the bandwidth.
    dram = mean_counter(run, "dram_share", periods.start_s[0], periods.end_s[-1]) or 0.0
    busy = max(work.busy_s.sum() / max(periods.end_s[-1] - periods.start_s[0], 1e-9), 1e-9)
    headroom = max(1 - dram / busy / BANDWIDTH_BOUND.value, 0.0)
    kernels = find_decode_kernels(run, steps, periods, decoding, 1 - slower)
    return Slowdown(
        np.where(shared, taken, 0.0),
        np.where(decoding, np.minimum(slower, headroom), slower),
        kernels,
        time_experts(run, kernels) if kernels else None,
    )


def _share_taken(neighbours: GpuNeighbours, sampling_s: Floats) -> float:
    """A GPU time slice lasts milliseconds, so most of our short spans are undisturbed.

    Their mean over their median is then the stretch of all spans. NVML's own shares are coarser.
    """
    if len(sampling_s) >= _ENOUGH_STEPS:
        quick_s, usual_s = np.quantile(sampling_s, [0.1, 0.5])
        if 0 < usual_s < _STEADY * quick_s < sampling_s.mean():
            return float(1 - usual_s / sampling_s.mean())
    return neighbours.share_of_busy


def _clock_share(run: Run, periods: Periods) -> Floats:
    """Of the slowest GPU, where the reason is one that can be fixed."""
    times_s, share = row_times_s(run, Gpu), np.ones(len(periods.end_s))
    held = throttled_share(run)
    for rows in groups(run.column(Gpu, "gpu")).values():
        lost = Level(times_s[rows], held[rows])
        share = np.minimum(share, 1 - lost.at(periods.end_s))
    return share
