"""What an undisturbed decode step costs, and how that grows with the batch."""

from dataclasses import dataclass, replace

import numpy as np

from stallscope.run.tables import Purpose
from stallscope.signals.requests import Requests
from stallscope.signals.series import Flags, Floats, ratio, weighted_quantile
from stallscope.timeline.assumptions import (
    BATCH_PRIOR,
    BATCH_PRIOR_ON_GPU,
    FREE_TOKENS_ON_CPU,
    FREE_TOKENS_ON_GPU,
    Assumption,
)

# A slice is stalled when it takes this many times what its steps should, plus some slack.
_STALL_FACTOR = 2.0
_STALL_SLACK_S = 0.01
_HOST_SAMPLE_S = 0.1
# How far a machine's speed drifts between two parts of a run, whatever the batch size.
_DRIFT = 0.1
# How far tiny prompts are from decode steps of as many sequences.
_PROBE_MISMATCH = 0.2
_ACCELERATOR_SLOPE_ERROR = 0.03
_GRAPH_STEP_S, _GRAPH_FACTOR = 0.01, 3.0


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float


@dataclass(frozen=True)
class StepCost:
    """A step of `batch` sequences takes `step_s`, and each further one adds `slope_s`."""

    step_s: float
    batch: float
    slope_s: float
    slope_error_s: float
    # No step without other clients' prompts was seen, so `step_s` is a ceiling.
    is_ceiling: bool = False
    # What sets the slope, if no other batch size was timed.
    prior: Assumption | None = None

    @property
    def base_s(self) -> float:
        return self.step_s - self.slope_s * self.batch

    @property
    def share(self) -> float:
        """What each further sequence adds to a step of one."""
        return float(ratio(self.slope_s, self.base_s + self.slope_s))

    def work_s(self, steps: Floats, batch: Floats | float) -> Floats:
        return steps * (self.base_s + self.slope_s * batch)

    def with_slope(self, slope_s: float) -> "StepCost":
        """A larger batch is never faster, and never slower than its sequences one by one."""
        return replace(self, slope_s=float(np.clip(slope_s, 0, self.step_s / self.batch)))


@dataclass(frozen=True)
class Decoding:
    """For each slice: steps taken, sequences in them, seconds the engine had, and had lost."""

    steps: Floats
    batch: Floats
    net_s: Floats
    lost_s: Floats

    def stalled(self, cost: StepCost) -> Flags:
        # Host readings are coarser than steps, so a loss may be booked a slice too early or late.
        slack_s = (
            _STALL_SLACK_S * np.minimum(self.steps, 1) + np.minimum(self.lost_s, _HOST_SAMPLE_S) / 2
        )
        return np.asarray(
            self.net_s > _STALL_FACTOR * cost.work_s(self.steps, self.batch) + slack_s
        )


@dataclass(frozen=True)
class ShortPrompts:
    """From prompts of two tiny sizes: a step of one token, and each further one with its error."""

    single_s: float
    per_token_s: float
    noise_s: float
    timed_by_server: bool


@dataclass(frozen=True)
class BatchHints:
    """What is known of the cost of a larger batch apart from the run's own steps."""

    short_prompts: ShortPrompts | None
    output_layer_share: float | None
    on_accelerator: bool
    # No other client used the engine.
    alone: bool


def cheapest_step_tokens(*, on_cpu: bool) -> Assumption:
    """About the most prompt tokens that cost as much as a decode step."""
    return FREE_TOKENS_ON_CPU if on_cpu else FREE_TOKENS_ON_GPU


def fit_step_cost(decoding: Decoding, prefilling: Flags, hints: BatchHints) -> StepCost:
    """Fitted on the slices without a prefill of ours and without a stall."""
    stepping = decoding.steps > 0
    candidates = stepping & ~prefilling
    if decoding.steps[candidates].sum() < 1:
        candidates = stepping
    if not candidates.any():
        return StepCost(0.0, 1.0, 0.0, 0.0)
    cost = _fit(decoding, candidates, hints)
    # Most steps may be stalled if others send prompts, so start from the quicker ones.
    pace = ratio(decoding.net_s, cost.work_s(decoding.steps, decoding.batch))[candidates]
    quick = weighted_quantile(pace, decoding.steps[candidates], 0.5 if hints.alone else 0.15)
    cost = replace(cost, step_s=cost.step_s * quick, slope_s=cost.slope_s * quick)
    for _ in range(3):
        clean = candidates & ~decoding.stalled(cost)
        if clean.any():
            cost = _fit(decoding, clean, hints)
    return cost


def _fit(decoding: Decoding, chosen: Flags, hints: BatchHints) -> StepCost:
    steps, batch, net_s = decoding.steps[chosen], decoding.batch[chosen], decoding.net_s[chosen]
    step_s = float(net_s.sum() / steps.sum())
    mean_batch = max(float(np.average(batch, weights=steps)), 1.0)
    steepest_s = step_s / mean_batch
    prior, estimates = BATCH_PRIOR, [Estimate(BATCH_PRIOR.value * steepest_s, steepest_s / 2)]
    if hints.on_accelerator or _replays_graphs(hints.short_prompts, step_s):
        # An accelerator's decode step mostly reads the weights, once for the whole batch.
        prior, likely = BATCH_PRIOR_ON_GPU, (BATCH_PRIOR_ON_GPU.value, _ACCELERATOR_SLOPE_ERROR)
        estimates = [Estimate(*(min(share * step_s, steepest_s / 2) for share in likely))]
    if (spread := float((steps * (batch - mean_batch) ** 2).sum())) > 1:
        slope_s = float((net_s * (batch - mean_batch)).sum() / spread)
        reach = float(np.ptp(batch))
        estimates.append(
            Estimate(slope_s, step_s * float(np.hypot(_DRIFT / reach, 0.3 / spread**0.5)))
        )
    if timed := _slope_of_short_prompts(hints, step_s, mean_batch):
        estimates.append(timed)
    weights = [1 / max(estimate.error, 1e-9) ** 2 for estimate in estimates]
    slope_s = float(np.average([estimate.value for estimate in estimates], weights=weights))
    cost = StepCost(step_s, mean_batch, 0.0, sum(weights) ** -0.5).with_slope(slope_s)
    return replace(cost, prior=prior) if 2 * weights[0] > sum(weights) else cost


def _replays_graphs(timed: ShortPrompts | None, step_s: float) -> bool:
    """How a GPU shows from afar: a decode step is far quicker than even the shortest prompt."""
    return bool(timed and step_s < min(_GRAPH_STEP_S, timed.single_s / _GRAPH_FACTOR))


def time_short_prompts(sent: Requests) -> ShortPrompts | None:
    probes = sent.where(
        sent.sent_for(Purpose.BATCH_PROBE) & sent.answered & (sent.prompt_tokens > 0)
    )
    timed_by_server = not np.isnan(probes.server_prefill_s).any()
    took_s = probes.server_prefill_s if timed_by_server else probes.first_s - probes.sent_s
    large = probes.prompt_tokens > probes.prompt_tokens.mean() if len(probes) else np.zeros(0, bool)
    if min(large.sum(), (~large).sum()) < 2:
        return None
    few, many = probes.prompt_tokens[~large].mean(), probes.prompt_tokens[large].mean()
    few_s, many_s = np.median(took_s[~large]), np.median(took_s[large])
    per_token_s = max((many_s - few_s) / (many - few), 0.0)
    noise_s = np.hypot(*(np.std(took_s[side]) / side.sum() ** 0.5 for side in (large, ~large))) / (
        many - few
    )
    single_s = max(few_s - per_token_s * (few - 1), per_token_s, 1e-9)
    return ShortPrompts(float(single_s), float(per_token_s), float(noise_s), timed_by_server)


def _slope_of_short_prompts(hints: BatchHints, step_s: float, batch: float) -> Estimate | None:
    """One more token in a step costs about one more sequence."""
    if not (timed := hints.short_prompts):
        return None
    # As a share of a one-sequence step, which cancels a host that slowed the probes too. If a
    # probe's time also holds transit or others' tokens, the run's own step is the closer measure.
    single_s, per_token_s = timed.single_s, timed.per_token_s
    if not (timed.timed_by_server and hints.alone):
        single_s = max(min(single_s, step_s - per_token_s * (batch - 1)), per_token_s, 1e-9)
    # A prompt's tokens skip the output layer, which every decoding sequence goes through.
    share = min(per_token_s / single_s / (1 - (hints.output_layer_share or 0.0)), 1.0)
    single_step_s = step_s / (1 + share * (batch - 1))
    error = np.hypot(_PROBE_MISMATCH * share, timed.noise_s / single_s)
    return Estimate(float(share * single_step_s), float(error * single_step_s))
