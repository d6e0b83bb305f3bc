"""Which requests, stages and rates meet a latency objective."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from stallscope.run.manifest import Slo, SloMetric
from stallscope.signals.requests import Requests
from stallscope.signals.series import Flags

_LEAST_REQUESTS, _MOST_REQUESTS = 30, 3000
# The chance that a rate which only just fails would do as well as an accepted one.
_BY_CHANCE = 0.2
_SURELY_MISSED = 0.01


class Goodput(msgspec.Struct, frozen=True):
    """`share` is of all requests sent, failed ones too. `missed` counts the rest by limit."""

    met: bool
    share: float
    requests_per_s: float
    output_tokens_per_s: float
    missed: dict[str, int]


class SloResult(msgspec.Struct, frozen=True):
    """`met` is the gate: every stage met the objective, or a search found a rate that does."""

    limits_ms: dict[SloMetric, float]
    share: float
    met: bool
    max_rate_per_s: float | None


def goodput(sent: Requests, slo: Slo, duration_s: float) -> Goodput:
    over = {str(name): sent.ok & _over(sent, name, ms / 1000) for name, ms in slo.limits_ms.items()}
    good = sent.ok & ~np.any(list(over.values()), axis=0)
    share = float(good.mean()) if len(sent) else 0.0
    return Goodput(
        met=share >= slo.share - 1e-12,
        share=share,
        requests_per_s=float(good.sum() / duration_s) if duration_s > 0 else 0.0,
        output_tokens_per_s=float(sent.tokens[good].sum() / duration_s) if duration_s > 0 else 0.0,
        missed={name: int(flags.sum()) for name, flags in over.items()},
    )


def enough_requests(slo: Slo) -> int:
    """With so many and no miss, the share is met with 95% confidence."""
    return min(max(math.ceil(3 / max(1 - slo.share, 1e-9) - 1e-6), _LEAST_REQUESTS), _MOST_REQUESTS)


def holds(slo: Slo, share: float, requests: int) -> bool | None:
    """Whether a search may accept a stage's rate. None if it had too few requests to tell."""
    from scipy.special import bdtr

    misses, allowed = round((1 - share) * requests), 1 - slo.share
    if requests < enough_requests(slo):
        return (
            False if misses and bdtr(misses - 1, requests, allowed) > 1 - _SURELY_MISSED else None
        )
    return not misses or bool(bdtr(misses, requests, allowed) <= _BY_CHANCE)


def judge(
    slo: Slo, stages: Sequence[tuple[float | None, bool]], *, searched: bool, whole: bool
) -> SloResult:
    """`stages` are each one's steady rate, if it has one, and whether it met the objective."""
    lowest_missed = min((rate for rate, met in stages if rate and not met), default=np.inf)
    best = max(
        (rate for rate, met in stages if rate and met and rate < lowest_missed), default=None
    )
    met = best is not None if searched else all(met for _, met in stages)
    return SloResult(slo.limits_ms, slo.share, met and whole, best)


def _over(sent: Requests, metric: SloMetric, limit_s: float) -> Flags:
    """An answer of one chunk has no TPOT to miss; one that was all reasoning never began.

    One that was not to be streamed has only its `e2e`.
    """
    seconds = {
        "ttft": np.fmin(sent.first_s, sent.last_s) - sent.scheduled_s,
        "first_answer": np.nan_to_num(sent.answer_s - sent.scheduled_s, nan=np.inf),
        "tpot": sent.tpot_s,
        "e2e": sent.last_s - sent.scheduled_s,
        "chunk_gap": sent.longest_gap_s,
    }
    return np.asarray((seconds[metric] > limit_s) & np.logical_or(sent.streamed, metric == "e2e"))
