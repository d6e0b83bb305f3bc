"""Latency and throughput as the engine counted them, from what its series gained in all."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from stallscope.engines.engine import GAUGES, Signal
from stallscope.signals.latency import Length, RequestCounts, StageResult
from stallscope.signals.metrics import Histogram, Metrics, Scraped
from stallscope.signals.spread import Spread

Gains = Mapping[str, float]

_UNKNOWN = Spread(0)
_MOST = 2**62


def counters(metrics: Metrics) -> dict[str, Scraped]:
    return {name: series for name, series in metrics.series.items() if name not in GAUGES}


def phase_seconds(gains: Gains) -> tuple[float, float]:
    """What finished requests spent in prefill, and in decode."""
    return (
        gains.get(f"{Signal.PREFILL_S}.sum", gains.get(Signal.PREFILL_TOTAL_S, 0.0)),
        gains.get(f"{Signal.DECODE_S}.sum", gains.get(Signal.DECODE_TOTAL_S, 0.0)),
    )


def histograms(gains: Gains) -> dict[str, Histogram]:
    names = [name.removesuffix(".count") for name in gains if name.endswith(".count")]
    return {name: _histogram(gains, name) for name in names}


def watched_stage(gains: Gains, finished: float, duration_s: float) -> StageResult:
    tokens, decode_s = gains.get(Signal.OUTPUT_TOKENS, 0.0), phase_seconds(gains)[1]
    gaps_ms = _spread_ms(gains, Signal.TOKEN_GAP_S)
    tpot_ms = Spread(gaps_ms.count, gaps_ms.mean)
    if not gaps_ms.count and tokens and decode_s:
        tpot_ms = Spread(_whole(tokens), 1000 * decode_s / tokens)
    return StageResult(
        requests=RequestCounts(_whole(finished), 0, 0, {}),
        requests_per_s=finished / max(duration_s, 1e-3),
        output_tokens=_whole(tokens),
        output_tokens_per_s=tokens / max(duration_s, 1e-3),
        user_tokens_per_s=_UNKNOWN,
        token_sources={},
        ttft_ms=_spread_ms(gains, Signal.TTFT_S),
        first_answer_ms=_UNKNOWN,
        tpot_ms=tpot_ms,
        e2e_ms=_spread_ms(gains, Signal.E2E_S),
        chunk_gap_ms=gaps_ms,
        client_wait_ms=_UNKNOWN,
        input_length=Length(_UNKNOWN, _UNKNOWN),
        output_length=Length(_UNKNOWN, _UNKNOWN),
        goodput=None,
        concurrency=None,
        rate_per_s=None,
        ramp_to_per_s=None,
        offered_per_s=None,
        sent_per_s=None,
        duration_s=duration_s,
        client=None,
        classes=(),
    )


def _histogram(gains: Gains, name: str) -> Histogram:
    count, prefix, found = gains.get(f"{name}.count", 0.0), f"{name}.le.", []
    for series, gained in gains.items():
        if series.startswith(prefix):
            with suppress(ValueError):
                text = series.removeprefix(prefix)
                found.append((float(text), text, _whole(gained)))
    mean = gains.get(f"{name}.sum", 0.0) / count if count else None
    return Histogram(_whole(count), mean, {text: below for _, text, below in sorted(found)})


def _spread_ms(gains: Gains, name: str) -> Spread:
    """A percentile is the upper bound of its bucket, and None if that has none."""
    histogram = _histogram(gains, name)
    if histogram.mean is None:
        return _UNKNOWN
    counted = max(histogram.buckets.values(), default=0)

    def bound_ms(share: float) -> float | None:
        bounds = [
            float(b) for b, below in histogram.buckets.items() if below >= share * counted > 0
        ]
        return 1000 * bounds[0] if bounds and np.isfinite(bounds[0]) else None

    p50, p90, p95, p99, most = map(bound_ms, (0.5, 0.9, 0.95, 0.99, 1))
    return Spread(histogram.count, 1000 * histogram.mean, None, p50, p90, p95, p99, most, ())


def _whole(count: float) -> int:
    return round(min(count, _MOST))
