"""How long the GPU worked in each step.

Between two events the device worked throughout only if the host stayed ahead of it. Elsewhere its
work is estimated: from like spans in which the host was ahead, or from what NVML counted.
"""

from dataclasses import dataclass

import numpy as np

from stallscope.run.reader import Run
from stallscope.run.tables import Gpu
from stallscope.signals.series import Flags, Floats, Total, ratio
from stallscope.signals.slicer import gpu_busy_totals
from stallscope.timeline.stepcost import cheapest_step_tokens
from stallscope.timeline.steps.periods import Periods
from stallscope.timeline.steps.steps import Steps, previous

# An idle device gets to an event this long after the host.
_LATENCY_S = 50e-6
# With a backlog of this share of the launching time at its end, a forward pass was not starved.
_AHEAD_SHARE = 0.1
# A graph's launch takes well under this, unless it blocks or other code runs around it.
SLOW_LAUNCH_S = 300e-6
_QUICK = 0.1
_QUEUED_SHARE = 0.75
# The output layer and the sampler, against the rest of a decode step.
_SAMPLING_SHARE = 0.1
# The driver averages over up to this long.
_NVML_WINDOW_S = 0.2


@dataclass(frozen=True)
class DeviceWork:
    """Seconds in each step. `inputs_s` has the copies and small kernels before the model."""

    inputs_s: Floats
    forward_s: Floats
    sampling_s: Floats
    # The model's kernels ran as fast as the host launched them.
    starved: Flags
    sampling_measured: Flags

    @property
    def busy_s(self) -> Floats:
        return self.inputs_s + self.forward_s + self.sampling_s


def measure_device_work(
    run: Run, steps: Steps, periods: Periods, heavy: Flags, shared: Flags
) -> DeviceWork:
    """`heavy` steps sample more. In `shared` ones NVML also counts another process."""
    launches, device, tokens = steps.launches, steps.device, steps.tokens
    assert launches and device
    host, slack_s = launches.host, _LATENCY_S + launches.clock_error_s
    ready_s = np.maximum(previous(device.end_s), launches.start_s)
    gap_s = (device.forward_s - ready_s).clip(min=0)
    forward_s, sampling_s = device.launched_s - device.forward_s, device.end_s - device.launched_s
    backlog_s = device.launched_s - host.launched_s
    launching_s = host.launched_s - host.forward_s
    starved = ~launches.full_graph & (backlog_s < slack_s + _AHEAD_SHARE * launching_s)

    queued = launches.timed & (previous(device.end_s) > host.forward_s + slack_s)
    # On a shared GPU the first event also waits for the other process's time slice to end.
    least_s = np.maximum(_quickest(gap_s[queued]), (device.forward_s - host.forward_s) * shared)
    inputs_s = np.where(queued, gap_s, np.minimum(gap_s, least_s))
    sampler_s = host.end_s - host.launched_s
    host_ahead = launches.timed & (device.end_s - host.end_s > slack_s + _AHEAD_SHARE * sampler_s)
    # Most of the sampling was in the queue by the time that the device got to it.
    mostly_queued = backlog_s > _QUEUED_SHARE * sampler_s
    nearly_ahead = host_ahead | launches.timed & mostly_queued
    unknown = np.zeros(len(steps), bool)
    for kind in (heavy, ~heavy):
        unknown |= kind & ~(kind & nearly_ahead).any()
        usual_s = _quickest(sampling_s[kind & nearly_ahead], otherwise=np.inf)
        sampling_s = np.where(kind & ~host_ahead, np.minimum(sampling_s, usual_s), sampling_s)

    # The device may have idled for all of a slow launch, and worked for its backlog alone.
    held_up = launches.full_graph & (launching_s > SLOW_LAUNCH_S)
    held_up &= device.forward_s + slack_s < host.launched_s
    guessed = np.array([starved | held_up, unknown])
    step_tokens = cheapest_step_tokens(on_cpu=False).value
    weights = guessed * [step_tokens + tokens, np.full(len(steps), step_tokens * _SAMPLING_SHARE)]
    spans_s = np.array([forward_s, sampling_s])
    known_s = inputs_s + (spans_s * ~guessed).sum(axis=0)
    estimates_s = weights * _left_per_weight_s(run, periods, known_s, weights.sum(axis=0), shared)
    # No pass is quicker than one that only decodes.
    least_s = _quickest(forward_s[~guessed[0]]) * np.array([[1], [_SAMPLING_SHARE]])
    estimates_s[0] = np.maximum(estimates_s[0], backlog_s * held_up)
    forward_s, sampling_s = np.where(
        guessed, np.minimum(np.maximum(estimates_s, least_s), spans_s), spans_s
    )
    # NVML's count is coarse, and a plain sampler never outlasts the model.
    sampling_s = np.where(unknown & ~heavy, np.minimum(sampling_s, forward_s), sampling_s)
    fits = np.minimum(ratio(periods.length_s, inputs_s + forward_s + sampling_s), 1)
    return DeviceWork(inputs_s * fits, forward_s * fits, sampling_s * fits, starved, host_ahead)


def utilisation(run: Run) -> Total | None:
    """The seconds that `utilization.gpu` adds up to, for the mean of the server's GPUs."""
    with_gaps = set(run.column(Gpu, "gpu")[run.column(Gpu, "busy_percent") < 0].tolist())
    each = [total for gpu, total in gpu_busy_totals(run).items() if gpu not in with_gaps]
    if not each:
        return None
    return Total(each[0].times, np.mean([total.at(each[0].times) for total in each], axis=0))


def _quickest(spans_s: Floats, otherwise: float = 0.0) -> float:
    return float(np.quantile(spans_s, _QUICK)) if len(spans_s) else otherwise


def _left_per_weight_s(
    run: Run, periods: Periods, known_s: Floats, weights: Floats, shared: Flags
) -> float:
    """Of the time that NVML counted, what the known spans leave to the starved ones."""
    if shared.any() or (counted := utilisation(run)) is None:
        return 0.0
    span_s = counted.times[0], counted.times[-1] - _NVML_WINDOW_S
    left_s = counted.values[-1] - periods.total(known_s).between(*span_s)
    return float(ratio(left_s, periods.total(weights).between(*span_s)))
