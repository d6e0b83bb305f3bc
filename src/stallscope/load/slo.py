"""Latency objectives as users write them, and the search for the highest rate that meets one."""

import re
from collections.abc import Mapping
from typing import get_args

from msgspec.structs import replace

from stallscope.errors import InputError
from stallscope.load.checks import MAX_REQUESTS
from stallscope.run.manifest import Slo, SloMetric, Stage
from stallscope.run.quantities import NS_PER_UNIT

_METRICS: tuple[SloMetric, ...] = get_args(SloMetric)
_LIMIT = re.compile(r"([a-z0-9_]+)\s*(?:<=|[=:<])\s*(\d{0,9}\.?\d{1,9})\s*(ms|s)")

DEFAULT_DURATION_S = 10.0
LEAST_STRIDE = 1.09

_CLOSE_ENOUGH, _MOST_STRIDE = 1.1, 16
_OF_WAITS = ("ttft", "first_answer", "e2e")
_LIMITS_IN_A_STAGE, _LONGEST_S = 30, 120
_MAX_INITIAL_FAILURES = 6


def parse_slo(text: str, share: float) -> Slo:
    limits_ms: dict[SloMetric, float] = {}
    for part in str(text).lower().replace("-", "_").split(","):
        match = _LIMIT.fullmatch(part.strip())
        metric = next((name for name in _METRICS if match and name == match[1]), None)
        if not (match and metric and float(match[2]) > 0) or metric in limits_ms:
            raise InputError(
                f"--slo takes limits with units, such as ttft=500ms,e2e=5s, each of "
                f"{', '.join(_METRICS)} at most once; not {part.strip()!r}"
            )
        limits_ms[metric] = float(match[2]) * (NS_PER_UNIT[match[3]] / 1e6)
    return Slo(limits_ms, share)


def next_rate(met_at: Mapping[float, bool], highest: float, guess: float | None) -> float | None:
    """Goes to the predicted rate, until the limit is between two rates that are 10% apart.

    Each prediction that fails to bracket the limit doubles the least stride. Without a prediction
    the rate doubles or halves.
    """
    good = max((rate for rate, met in met_at.items() if met), default=None)
    bad = min((rate for rate, met in met_at.items() if not met), default=None)
    stride = min(LEAST_STRIDE ** (2 ** min(len(met_at) - 1, 8)), 2) if guess else 2
    rate = guess
    if good and bad:
        inside = guess and good * stride < guess < bad / stride
        rate = (guess if inside else (good * bad) ** 0.5) if bad / good > _CLOSE_ENOUGH else None
    elif good:
        rate = min(max(good * stride, min(guess or 0, _MOST_STRIDE * good)), highest)
        rate = rate if rate >= good * LEAST_STRIDE * 0.99 else None
    elif bad:
        rate = max(min(bad / stride, guess or bad), bad / _MOST_STRIDE)
        rate = rate if len(met_at) < _MAX_INITIAL_FAILURES else None
    return float(f"{min(rate, highest):.3g}") if rate else None


def search_stage(first: Stage, slo: Slo, rate_per_s: float, enough: int) -> Stage:
    """Unless its length was given, it lasts until a slight overload would break a limit."""
    duration_s = first.duration_s or 0.0
    if duration_s == DEFAULT_DURATION_S:
        waits_s = [ms / 1000 for name, ms in slo.limits_ms.items() if name in _OF_WAITS]
        duration_s = min(max(_LIMITS_IN_A_STAGE * min(waits_s, default=0), duration_s), _LONGEST_S)
    requests = max(first.requests or 0, min(round(rate_per_s * duration_s), MAX_REQUESTS), enough)
    return replace(first, rate_per_s=rate_per_s, requests=requests, duration_s=None)
