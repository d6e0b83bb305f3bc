"""Latency objectives as users write them, and the search for the highest rate that meets one."""

import re
from collections.abc import Mapping
from typing import get_args

from stallscope.errors import InputError
from stallscope.run.manifest import Slo, SloMetric
from stallscope.run.quantities import NS_PER_UNIT

_METRICS: tuple[SloMetric, ...] = get_args(SloMetric)
_LIMIT = re.compile(r"([a-z0-9_]+)\s*(?:<=|[=:<])\s*(\d{0,9}\.?\d{1,9})\s*(ms|s)")

_CLOSE_ENOUGH = 1.1
_MAX_TRIES = 16
_MAX_INITIAL_FAILURES = 5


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


def next_rate(met_at: Mapping[float, bool], highest: float) -> float | None:
    """Doubles or halves until the limit is between two rates, then narrows them to 10%."""
    good = max((rate for rate, met in met_at.items() if met), default=None)
    bad = min((rate for rate, met in met_at.items() if not met), default=None)
    if good and bad:
        rate = (good * bad) ** 0.5 if bad / good > _CLOSE_ENOUGH else None
    elif good:
        rate = 2 * good if 2 * good <= highest else None
    else:
        rate = bad / 2 if bad and len(met_at) < _MAX_INITIAL_FAILURES else None
    return float(f"{rate:.3g}") if rate and len(met_at) < _MAX_TRIES else None
