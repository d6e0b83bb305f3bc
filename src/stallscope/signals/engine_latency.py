"""Latency and throughput as the engine counted them, from what its series gained in all."""

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.signals.counters import Counters, as_count
from stallscope.signals.latency import Length, RequestCounts, StageResult
from stallscope.signals.spread import Spread

_UNKNOWN = Spread(0)


def phase_seconds(counters: Counters) -> tuple[float, float]:
    """What finished requests spent in prefill, and in decode."""
    return (
        counters.gains.get(f"{Signal.PREFILL_S}.sum", counters.gained(Signal.PREFILL_TOTAL_S)),
        counters.gains.get(f"{Signal.DECODE_S}.sum", counters.gained(Signal.DECODE_TOTAL_S)),
    )


def watched_stage(counters: Counters, finished: float, duration_s: float) -> StageResult:
    tokens, decode_s = counters.gained(Signal.OUTPUT_TOKENS), phase_seconds(counters)[1]
    gaps_ms = _spread_ms(counters, Signal.TOKEN_GAP_S)
    tpot_ms = Spread(gaps_ms.count, gaps_ms.mean)
    if not gaps_ms.count and tokens and decode_s:
        tpot_ms = Spread(as_count(tokens), 1000 * decode_s / tokens)
    return StageResult(
        requests=RequestCounts(as_count(finished), 0, 0, {}),
        requests_per_s=finished / max(duration_s, 1e-3),
        output_tokens=as_count(tokens),
        output_tokens_per_s=tokens / max(duration_s, 1e-3),
        user_tokens_per_s=_UNKNOWN,
        token_sources={},
        ttft_ms=_spread_ms(counters, Signal.TTFT_S),
        first_answer_ms=_UNKNOWN,
        tpot_ms=tpot_ms,
        e2e_ms=_spread_ms(counters, Signal.E2E_S),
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


def _spread_ms(counters: Counters, name: str) -> Spread:
    """A percentile is the upper bound of its bucket, and None if that has none."""
    histogram = counters.histogram(name)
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
