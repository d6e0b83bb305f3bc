"""Confidence intervals that allow for correlation within a run and for drift between runs.

All figures are logarithms, so that a difference is a ratio.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import stdtrit

from stallscope.comparison.metrics import METRICS, Metric, Served
from stallscope.signals.series import Floats, Ints

MIN_BLOCKS, _MAX_BLOCKS = 3, 8
# What a run too short for blocks is taken to vary by: as much as on a shared machine.
ASSUMED_SD = 0.1
# Runs with about as many requests are cut at the same ones, so that their lengths cancel.
_MIN_PAIRED_SHARE = 0.8
# A machine's speed differs between runs by this many times what it does between blocks of one.
_BETWEEN_RUN_FACTOR = 1.75
_MIN_ERROR = 0.001
# A trend is followed across this many times the length of a run, or the usual pause between two.
_TREND_REACH, _LONGEST_PAUSE = 10.0, 3.0
_TREND_CONFIDENCE = 0.95
# A trend need not stay linear.
_TREND_SAFETY_FACTOR = 1.5
# The correlation of side and time from which the runs were not interleaved.
_CONFOUNDED = 0.5
# A trend is fitted to the runs if there are this many beyond one for each group.
_SPARE_FOR_TREND = 4
# The bounds for any look are tightest after about eight times so many values.
_PRIOR_VALUES = 3


@dataclass(frozen=True)
class Observation:
    """One run's stage. `at_s` is its middle by the wall clock; `width` requests ran at once."""

    served: Served
    at_s: float
    width: int


@dataclass(frozen=True)
class Estimate:
    """The bounds are None if nothing shows the noise. `run_sd` is that of one run's figure."""

    value: float
    low: float | None = None
    high: float | None = None
    run_sd: float | None = None


Groups = Sequence[Sequence[Observation]]


def contrast(
    groups: Groups, weights: Sequence[float], metric: Metric, confidence: float
) -> Estimate | None:
    """The weighted sum of the groups' means, such as B less A. None if a run lacks the figure."""
    runs = [run for group in groups for run in group]
    values = np.log([metric.value(run.served) for run in runs])
    if not np.isfinite(values).all():
        return None
    member = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    run_weights = (np.array(weights) / np.bincount(member))[member]
    raw, blocks = float(run_weights @ values), _in_blocks(runs, metric)
    within_sd = _within_sd(runs, metric, blocks)
    covariate, spare = _time_covariate(runs), len(runs) - len(groups)
    confounded = abs(run_weights @ covariate) > _CONFOUNDED * np.linalg.norm(run_weights)
    if spare >= (_SPARE_FOR_TREND if confounded else 2):
        # Where the order balances a trend, fitting one only takes it out of the noise.
        trends = (
            [None, covariate] if confounded else [covariate if spare >= _SPARE_FOR_TREND else None]
        )
        fits = [
            _over_runs(values, member, run_weights, t, within_sd or 0.0, confidence) for t in trends
        ]
        low, high = min(raw, *(fit[0] for fit in fits)), max(raw, *(fit[1] for fit in fits))
        return Estimate(raw, low, high, fits[-1][2])
    apart = values - (np.bincount(member, values) / np.bincount(member))[member]
    # A deviation that so few runs show counts double.
    seen_sd = 2 * math.sqrt(apart @ apart / max(spare, 1))
    if blocks is None or within_sd is None:
        run_sd = math.hypot(ASSUMED_SD, seen_sd)
        half = t_quantile(_MAX_BLOCKS - 1, confidence) * run_sd * float(np.linalg.norm(run_weights))
        return Estimate(raw, raw - half, raw + half, run_sd)
    tpot_blocks = _in_blocks(runs, METRICS["tpot_ms"])
    tpot_blocks = blocks if tpot_blocks is None else tpot_blocks
    run_sd = math.hypot(within_sd, _BETWEEN_RUN_FACTOR * _residual_sd(tpot_blocks), seen_sd)
    drift = _TREND_SAFETY_FACTOR * _drift(runs, tpot_blocks, run_weights)
    centres = [raw, raw + (drift if metric.more_is_better else -drift)]
    error = max(run_sd * float(np.linalg.norm(run_weights)), _MIN_ERROR)
    half = t_quantile(blocks.shape[1] - 1, confidence) * error
    return Estimate(raw, float(min(centres) - half), float(max(centres) + half), run_sd)


def between_runs(a: Sequence[float], b: Sequence[float], confidence: float) -> Estimate:
    """For a figure that a run has once, such as its memory."""
    logs = np.log(a), np.log(b)
    value, freedom = float(logs[1].mean() - logs[0].mean()), len(a) + len(b) - 2
    if freedom < 2:
        return Estimate(value)
    run_sd = math.sqrt(sum(side.var() * len(side) for side in logs) / freedom)
    half = t_quantile(freedom, confidence) * run_sd * math.sqrt(1 / len(a) + 1 / len(b))
    return Estimate(value, value - half, value + half, run_sd)


def noise_of_blocks(blocks: Floats, tpot_blocks: Floats) -> float:
    """What the figure of one stretch of real traffic varies by.

    Its blocks differ in their load too, so no more than the usual drift is put down to the machine.
    """
    drift_sd = min(_BETWEEN_RUN_FACTOR * float(tpot_blocks.std(ddof=1)), ASSUMED_SD)
    return math.hypot(float(blocks.std(ddof=1)) / math.sqrt(len(blocks)), drift_sd)


def runs_for(half_width: float, run_sd: float, confidence: float) -> int:
    """On each side, for an interval that narrow."""
    runs = max(math.floor(2 * (t_quantile(10**6, confidence) * run_sd / half_width) ** 2), 2)
    while t_quantile(2 * runs - 2, confidence) * run_sd * math.sqrt(2 / runs) > half_width:
        runs += 1
    return runs


def t_quantile(freedom: int, confidence: float) -> float:
    return float(stdtrit(freedom, (1 + confidence) / 2))


def are_paired(runs: Sequence[Observation]) -> bool:
    counts = [len(run.served) for run in runs]
    return min(counts) >= _MIN_PAIRED_SHARE * max(counts)


def _in_blocks(runs: Sequence[Observation], metric: Metric) -> Floats | None:
    """A row for each run. Requests that ran together stay in one block."""
    rounds = min(len(run.served) // run.width for run in runs)
    if (count := min(rounds, _MAX_BLOCKS)) < MIN_BLOCKS:
        return None
    rows, paired = [], are_paired(runs)
    for run in runs:
        taken = rounds if paired else len(run.served) // run.width
        edges = np.linspace(0, taken, count + 1).round().astype(int) * run.width
        rows.append([metric.value(run.served.part(*block)) for block in pairwise(edges)])
    blocks: Floats = np.log(rows)
    return blocks if np.isfinite(blocks).all() else None


def _residual_sd(blocks: Floats) -> float:
    """Of blocks, beyond their run's level and the pattern that the load gives every run."""
    residuals = blocks - blocks.mean(axis=1, keepdims=True)
    residuals -= residuals.mean(axis=0)
    return math.sqrt((residuals**2).sum() / ((blocks.shape[0] - 1) * (blocks.shape[1] - 1)))


def _within_sd(runs: Sequence[Observation], metric: Metric, blocks: Floats | None) -> float | None:
    """What one run's figure would vary by if its blocks were independent."""
    if blocks is None:
        return None
    deciding = metric.deciding_share * min(len(run.served) for run in runs)
    return _residual_sd(blocks) / math.sqrt(np.clip(deciding, 1, blocks.shape[1]))


def _drift(runs: Sequence[Observation], tpot_blocks: Floats, run_weights: Floats) -> float:
    """What a trend that shows within the runs adds between them."""
    spans_s = np.array([run.served.lasted_s.sum() for run in runs])
    places = np.arange(tpot_blocks.shape[1]) - (tpot_blocks.shape[1] - 1) / 2
    times_s = np.outer(spans_s / tpot_blocks.shape[1], places).ravel()
    residuals = (tpot_blocks - tpot_blocks.mean(axis=1, keepdims=True)).ravel()
    slope, freedom = times_s @ residuals / (times_s @ times_s), len(residuals) - len(runs) - 1
    error = np.linalg.norm(residuals - slope * times_s) / math.sqrt(freedom * (times_s @ times_s))
    if abs(slope) <= t_quantile(freedom, _TREND_CONFIDENCE) * error:
        return 0.0
    reach_s = _TREND_REACH * spans_s.mean()
    return float(
        slope * np.clip(run_weights @ [run.at_s - runs[0].at_s for run in runs], -reach_s, reach_s)
    )


def _time_covariate(runs: Sequence[Observation]) -> Floats:
    """The runs' times, as a vector of length one."""
    times_s = np.array([run.at_s for run in runs])
    order = np.argsort(times_s)
    pauses_s = np.diff(times_s[order]) + 1e-3
    covariate = np.zeros(len(runs))
    covariate[order[1:]] = np.cumsum(pauses_s.clip(max=_LONGEST_PAUSE * np.median(pauses_s)))
    covariate -= covariate.mean()
    return covariate / float(np.linalg.norm(covariate))


def _over_runs(
    values: Floats,
    member: Ints,
    run_weights: Floats,
    trend: Floats | None,
    min_sd: float,
    confidence: float,
) -> tuple[float, float, float]:
    """The bounds of the contrast, and one run's deviation."""
    design = np.eye(member.max() + 1)[member]
    weights = run_weights @ design
    if trend is not None:
        design, weights = np.column_stack([design, trend]), np.append(weights, 0)
    inverse, freedom = np.linalg.pinv(design), len(values) - design.shape[1]
    residuals = values - design @ inverse @ values
    run_sd = max(math.sqrt(residuals @ residuals / freedom), min_sd)
    error = max(run_sd * float(np.linalg.norm(weights @ inverse)), _MIN_ERROR)
    centre, half = float(weights @ inverse @ values), t_quantile(freedom, confidence) * error
    return centre - half, centre + half, run_sd


def at_any_look(values: Sequence[float], confidence: float) -> Estimate:
    """The mean, with bounds that hold after every further value at once.

    It is the confidence sequence of the t-test with a normal prior on the effect's size, which
    needs no known variance (Lai, 1976).
    """
    count, mean = len(values), float(np.mean(values))
    spread = count + _PRIOR_VALUES
    limit = spread * (1 - ((1 - confidence) ** 2 * _PRIOR_VALUES / spread) ** (1 / count))
    if limit >= count:
        return Estimate(mean)
    half = max(float(np.std(values)) * math.sqrt(limit / (count - limit)), _MIN_ERROR)
    return Estimate(mean, mean - half, mean + half)
