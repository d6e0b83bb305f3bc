"""The figures of one predicted stage, with their intervals."""

import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import structs

from stallscope.diagnosis.prediction.results import Bounds, MeasuredRange
from stallscope.diagnosis.prediction.simulation import Demand, Outcome, Server
from stallscope.run.manifest import Slo
from stallscope.signals.latency import StageResult, Summariser
from stallscope.signals.requests import Requests
from stallscope.signals.series import weighted_quantile
from stallscope.signals.spread import Spread, spread_of
from stallscope.whatif.fitted.windows import Windows

# Each with the error that no draw of the step costs has: of the scheduler's model itself.
FIGURES = {
    "requests_per_s": 0.02,
    "output_tokens_per_s": 0.02,
    "ttft_ms.mean": 0.1,
    "ttft_ms.p50": 0.12,
    "ttft_ms.p99": 0.18,
    "tpot_ms.mean": 0.03,
    "tpot_ms.p50": 0.03,
    "tpot_ms.p99": 0.08,
    "e2e_ms.mean": 0.03,
    "e2e_ms.p50": 0.04,
    "e2e_ms.p99": 0.06,
}

_JOBS_OF_A_DRAW = 2000
_GAP_SAMPLES = 2000
_BEYOND = 1.25
_MOST_TIME = 0.9
# Standard errors for each factor of e. A CPU's kernels differ more from one size to another.
_REACH_ON_GPU, _REACH_ON_CPU = 0.15, 0.3
_ERROR_OF_MIXING = 0.15


def summarise(outcome: Outcome, slo: Slo | None) -> StageResult:
    log = outcome.log
    order = np.argsort(log.step_s)
    reached = np.cumsum((log.steps * log.batch)[order])
    places = np.searchsorted(reached, np.linspace(0, 1, _GAP_SAMPLES)[1:] * reached[-1])

    def gaps_ms(requests: Requests) -> Spread:
        """A class has those of all."""
        count = round((requests.tokens - 1).sum())
        found = spread_of(1000 * log.step_s[order][places]) if count else Spread(0)
        longest_ms = 1000 * float(requests.longest_gap_s.max()) if count else None
        return structs.replace(found, count=count, max=longest_ms)

    names = [name for name in dict.fromkeys(outcome.demand.classes) if name]
    return Summariser(gaps_ms, slo).stage(outcome.demand.stage, outcome.requests, names, None)


def figures_of(stage: StageResult) -> dict[str, float]:
    found = {name: operator.attrgetter(name)(stage) for name in FIGURES}
    return {name: value for name, value in found.items() if value}


def intervals(
    likely: StageResult, demand: Demand, server: Server, draws: Sequence[Server], error: float
) -> dict[str, Bounds]:
    """Of a long stage, the draws play only the start, and move the whole by as much."""
    shortened = demand.first(max(_JOBS_OF_A_DRAW, 4 * (demand.stage.concurrency or 0)))
    middle, *each = (figures_of(summarise(s.serve(shortened), None)) for s in (server, *draws))
    return {
        name: bounds(
            value,
            [one[name] / middle[name] for one in each if name in one],
            math.hypot(FIGURES[name], error),
        )
        for name, value in figures_of(likely).items()
        if name in middle
    }


def bounds(value: float, ratios: Sequence[float], error: float) -> Bounds:
    """About 95%: the extremes of the draws, with two standard errors that they do not have."""
    down, up = (math.hypot(math.log(end), 2 * error) for end in (min(1, *ratios), max(1, *ratios)))
    return Bounds(value * math.exp(-down), value * math.exp(up))


def measured_range(windows: Windows) -> MeasuredRange:
    steps = windows.steps.where((windows.steps.count > 0) & (windows.steps.ahead == 0))
    decoding = steps.where(steps.batch > 0)
    return MeasuredRange(
        least_batch=max(float(decoding.batch.min()), 1.0),
        batch=float(decoding.batch.max()),
        least_step_tokens=float(steps.tokens[steps.prompts > 0].min(initial=steps.tokens.max())),
        step_tokens=float(steps.tokens.max()),
        context_tokens=float(decoding.context.max()),
    )


def error_beyond(outcome: Outcome, seen: MeasuredRange) -> float:
    """A standard error for steps of another size than any that was fitted, or of another kind."""
    larger = (usual / max(most, 1) for usual, most, _ in _sizes(outcome, seen))
    smaller = (least / usual for usual, least, _ in _small_sizes(outcome, seen))
    error = _REACH_ON_GPU if outcome.server.model.on_accelerator else _REACH_ON_CPU
    beyond = error * math.log(max(_BEYOND, *larger, *smaller) / _BEYOND)
    return math.hypot(beyond, _ERROR_OF_MIXING * _newly_mixed(outcome))


def _newly_mixed(outcome: Outcome) -> bool:
    log = outcome.log
    return not outcome.server.basis.recorded_limits.mixed_steps and bool(log.batch @ log.tokens)


def outside(outcome: Outcome, seen: MeasuredRange) -> tuple[str, ...]:
    return tuple(_outside(outcome, seen))


def _sizes(outcome: Outcome, seen: MeasuredRange) -> Iterator[tuple[float, float, str]]:
    """Of all but the largest steps, each with the most that was fitted."""
    log = outcome.log
    for values, most, what in (
        (log.batch, seen.batch, "Batches of {:,.0f} sequences"),
        (log.tokens, seen.step_tokens, "Steps of {:,.0f} prompt tokens"),
        (log.context, seen.context_tokens, "Batches with {:,.0f} tokens of context"),
    ):
        yield weighted_quantile(values, log.length_s, _MOST_TIME), most, what


def _small_sizes(outcome: Outcome, seen: MeasuredRange) -> Iterator[tuple[float, float, str]]:
    """Of the median step that has any, each with the least that was fitted."""
    log = outcome.log
    for values, least, what in (
        (log.batch, seen.least_batch, "Batches of {:,.0f}"),
        (log.tokens, seen.least_step_tokens, "Steps of {:,.0f} prompt tokens"),
    ):
        if (usual := weighted_quantile(values, log.length_s * (values > 0), 0.5)) > 0:
            yield usual, least, what


def _outside(outcome: Outcome, seen: MeasuredRange) -> Iterator[str]:
    log, server = outcome.log, outcome.server
    for usual, most, what in _sizes(outcome, seen):
        if usual > _BEYOND * most + 0.5:
            yield f"{what.format(usual)}; the run had up to {most:,.0f}."
    for usual, least, what in _small_sizes(outcome, seen):
        if usual < least / _BEYOND:
            yield f"{what.format(usual)}; the run had none under {least:,.0f}."
    if _newly_mixed(outcome):
        yield "Steps that both prefill and decode; the run had none."
    streaming = server.engines.times.streaming_s * log.batch > log.step_s
    if log.length_s[streaming].sum() > log.length_s.sum() / 2:
        yield "The API server would be saturated by streaming, so these times are less sure."
    if server.settings.device != server.basis.recorded.device:
        yield f"Steps on the {server.settings.device} are scaled from its published peaks."
