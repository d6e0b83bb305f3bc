"""One load level of A against the same of B."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, geometric_mean

import numpy as np

from stallscope.comparison.failures import SideFailures, fails_more, failures_at, waiting_factor
from stallscope.comparison.intervals import Estimate, are_paired, between_runs, contrast, runs_for
from stallscope.comparison.metrics import METRICS, Criterion
from stallscope.comparison.results import Ratio, StageComparison, Verdict
from stallscope.comparison.samples import MEMORY, RunSample, StageSample
from stallscope.comparison.summary import Summary, contrast_means
from stallscope.errors import InputError
from stallscope.run.manifest import Stage

CONFIDENCE = 0.95
# An interval this much narrower than an effect shows it four times in five.
_POWER = 1.4

Side = Sequence[StageSample]


def matching_stages(sides: Sequence[Sequence[RunSample]]) -> list[list[list[StageSample]]]:
    """For each load that every run has, each side's samples. Failing that, they go by position."""
    runs = [run for side in sides for run in side]
    if runs[0].stages[0].summary:
        return _matching_summaries(sides)
    by_level = [{s.level: s for s in run.stages} for run in runs]
    shared = [level for level in by_level[0] if all(level in other for other in by_level)]
    if shared:
        columns = [[levels[level] for levels in by_level] for level in shared]
    elif len({len(run.stages) for run in runs}) == 1:
        columns = [list(column) for column in zip(*(run.stages for run in runs), strict=True)]
    else:
        raise InputError("the runs have no load level in common")
    matched = []
    for column in columns:
        samples = iter(_with_the_same_requests(column))
        matched.append([[next(samples) for _ in side] for side in sides])
    return matched


def _matching_summaries(sides: Sequence[Sequence[RunSample]]) -> list[list[list[StageSample]]]:
    """Each run has one stage. A side's runs at one load are repeats."""
    by_load: list[dict[object, list[StageSample]]] = [{} for _ in sides]
    for loads, side in zip(by_load, sides, strict=True):
        for stage in (run.stages[0] for run in side):
            loads.setdefault((stage.level, summaries([stage])[0].label), []).append(stage)
    if shared := [load for load in by_load[0] if all(load in other for other in by_load)]:
        return [[loads[load] for loads in by_load] for load in shared]
    if any(len(loads) > 1 for loads in by_load):
        a, b = (", ".join(stage_label(own[0]) for own in loads.values()) for loads in by_load)
        raise InputError(f"the sides have no load in common: A has {a:.200}, and B has {b:.200}")
    return [[own for loads in by_load for own in loads.values()]]


def summaries(side: Side) -> list[Summary]:
    return [sample.summary for sample in side if sample.summary]


def has_requests(a: Side, b: Side) -> bool:
    """Whether each request's own times are known, and were taken in the same way.

    Another tool's repeats have no clock to fit a trend to, so their means are used.
    """
    sources = {one.source for one in summaries([*a, *b])}
    single = len(sources) == len(a) == len(b) == 1
    return not sources or (single and all(len(sample.served) for sample in (*a, *b)))


def _estimates(a: Side, b: Side, confidence: float) -> dict[str, tuple[Estimate, float]]:
    """Each with A's value."""
    one, other = summaries(a), summaries(b)
    if has_requests(a, b):
        return {
            name: (estimate, geometric_mean(metric.value(s.served) for s in a))
            for name, metric in METRICS.items()
            if (estimate := contrast([a, b], (-1, 1), metric, confidence))
        }
    return {
        name: (
            contrast_means(one, other, name, confidence),
            geometric_mean(s.figures[name] for s in one),
        )
        for name in one[0].figures
        if all(name in summary.figures for summary in (*one, *other))
    }


def compare_stage(a: Side, b: Side, criterion: Criterion, confidence: float) -> StageComparison:
    estimates = _estimates(a, b, confidence)
    metrics = {name: ratio_of(*own) for name, own in estimates.items()}
    for name in MEMORY:
        if all(name in sample.memory for sample in (*a, *b)):
            sizes = [[sample.memory[name] for sample in side] for side in (a, b)]
            estimate = between_runs(sizes[0], sizes[1], confidence)
            metrics[name] = ratio_of(estimate, geometric_mean(sizes[0]))
    timed, one, other = metrics.get(criterion.metric), failures_at(a), failures_at(b)
    verdict, needed = judge(criterion.metric, timed, criterion.margin), None
    if withheld := _is_survivor_biased(a, b, (one, other), timed, criterion):
        verdict = Verdict.INCONCLUSIVE
    elif (
        verdict is Verdict.INCONCLUSIVE
        and timed
        and estimates[criterion.metric][0].run_sd is not None
    ):
        unclear = estimates[criterion.metric][0]
        needed = _runs_needed(unclear, criterion.margin, confidence, min(len(a), len(b)))
    shares = [[s.within_slo for s in side if s.within_slo is not None] for side in (a, b)]
    return StageComparison(
        load=" against ".join(dict.fromkeys(stage_label(side[0]) for side in (a, b))),
        concurrency=a[0].stage.concurrency,
        rate_per_s=a[0].stage.rate_per_s,
        verdict=verdict,
        runs_needed=needed,
        metrics=metrics,
        requests=(_served(a), _served(b)),
        failed=(one.share, other.share),
        fails_more=fails_more(other, than=one),
        fails_less=fails_more(one, than=other),
        withheld=withheld,
        within_slo=(fmean(shares[0]), fmean(shares[1])) if all(shares) else None,
    )


def judge(metric: str, ratio: Ratio | None, margin: float) -> Verdict:
    if ratio is None or ratio.low is None or ratio.high is None:
        return Verdict.INCONCLUSIVE
    if 1 / (1 + margin) <= ratio.low and ratio.high <= 1 + margin:
        return Verdict.SAME
    more = ratio.low > 1 and ratio.ratio > 1 + margin
    less = ratio.high < 1 and ratio.ratio < 1 / (1 + margin)
    if not (more or less):
        return Verdict.INCONCLUSIVE
    return (
        Verdict.FASTER
        if more == (metric in METRICS and METRICS[metric].more_is_better)
        else Verdict.SLOWER
    )


def ratio_of(estimate: Estimate, a: float) -> Ratio:
    low, high = (None if log is None else math.exp(log) for log in (estimate.low, estimate.high))
    return Ratio(math.exp(estimate.value), low, high, a, a * math.exp(estimate.value))


def _is_survivor_biased(
    a: Side,
    b: Side,
    failures: tuple[SideFailures, SideFailures],
    timed: Ratio | None,
    criterion: Criterion,
) -> bool:
    """On the requests that succeeded, a failing side may be judged slower, but nothing better."""
    (one, other), verdict = failures, judge(criterion.metric, timed, criterion.margin)
    if one.only_survivors and verdict is not Verdict.FASTER:
        return True
    if (other.only_survivors or fails_more(other, than=one)) and verdict is not Verdict.SLOWER:
        return True
    if one.only_survivors or other.only_survivors or verdict is Verdict.INCONCLUSIVE:
        return False
    # A few that hang can take longer than all the others.
    if criterion.metric != "e2e_ms" or not (timed and timed.low and timed.high):
        return False
    factor = waiting_factor(b) / waiting_factor(a)
    whole = Ratio(factor * timed.ratio, factor * timed.low, factor * timed.high, timed.a, timed.b)
    return judge(criterion.metric, whole, criterion.margin) is not verdict


def _with_the_same_requests(samples: list[StageSample]) -> list[StageSample]:
    """In a fixed time the faster side gets further, and with mixed lengths that would skew it."""
    shared = min(len(sample.served) for sample in samples)
    if not (shared and are_paired(samples) and np.ptp(samples[0].served.tokens)):
        return samples
    return [replace(sample, served=sample.served.part(0, shared)) for sample in samples]


def _runs_needed(estimate: Estimate, margin: float, confidence: float, have: int) -> int:
    """If the ratio stays about where it is."""
    size, edge = abs(estimate.value), math.log1p(margin)
    half_width = size / _POWER if size > edge else max(edge - size, edge / 2)
    return max(runs_for(half_width, estimate.run_sd or 0.0, confidence), have + 1)


def load_label(stage: Stage) -> str:
    if stage.closed_loop:
        return f"{stage.concurrency} at once"
    return f"{stage.rate_per_s:g}/s" if stage.rate_per_s else "the trace's pace"


def stage_label(sample: StageSample) -> str:
    if not sample.summary:
        return load_label(sample.stage)
    told = load_label(sample.stage) if any(sample.level) else ""
    return ", ".join(filter(None, (told, sample.summary.label))) or "their own traffic"


def _served(side: Side) -> int:
    return sum(s.summary.requests if s.summary else len(s.served) for s in side)
