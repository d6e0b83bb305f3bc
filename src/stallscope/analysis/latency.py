"""What the client saw, stage by stage."""

from collections import Counter

import msgspec
import numpy as np

from stallscope.analysis.requests import UNFINISHED, Gaps, Requests, gaps_of
from stallscope.analysis.series import Floats
from stallscope.run.manifest import Stage, Workload
from stallscope.run.tables import Purpose


class Spread(msgspec.Struct, frozen=True):
    """Everything but `count` is None when there is no sample."""

    count: int
    mean: float | None = None
    p50: float | None = None
    p99: float | None = None
    max: float | None = None


class RequestCounts(msgspec.Struct, frozen=True):
    """`unfinished` requests were still open when the run was cut short."""

    ok: int
    failed: int
    unfinished: int
    failures: dict[str, int]


class StageResult(msgspec.Struct, frozen=True):
    """Figures are of the requests that succeeded."""

    concurrency: int | None
    rate_per_s: float | None
    duration_s: float
    requests: RequestCounts
    output_tokens: int
    output_tokens_per_s: float
    ttft_ms: Spread
    tpot_ms: Spread
    e2e_ms: Spread
    chunk_gap_ms: Spread
    client_wait_ms: Spread


def summarise_stages(workload: Workload, requests: Requests, gaps: Gaps) -> tuple[StageResult, ...]:
    load = requests.where(requests.sent_for(Purpose.LOAD))
    return tuple(
        _summarise(stage, load.where(load.stage == number), gaps)
        for number, stage in enumerate(workload.stages)
        if number == 0 or number in load.stage
    )


def _summarise(stage: Stage, sent: Requests, gaps: Gaps) -> StageResult:
    ok = sent.where(sent.ok)
    gaps = gaps_of(gaps, ok)
    failures = Counter(str(kind) for kind in sent.failure if kind)
    unfinished = failures.pop(UNFINISHED, 0)
    duration_s = float(ok.last_s.max() - sent.scheduled_s.min()) if len(ok) else 0.0
    later_tokens = ok.tokens - ok.first_chunk_tokens
    streamed = later_tokens > 0
    return StageResult(
        concurrency=stage.concurrency,
        rate_per_s=stage.rate_per_s,
        duration_s=duration_s,
        requests=RequestCounts(len(ok), failures.total(), unfinished, dict(failures)),
        output_tokens=round(ok.tokens.sum()),
        output_tokens_per_s=float(ok.tokens.sum() / duration_s) if duration_s > 0 else 0.0,
        ttft_ms=_spread_ms(ok.first_s - ok.scheduled_s),
        tpot_ms=_spread_ms((ok.last_s - ok.first_s)[streamed] / later_tokens[streamed]),
        e2e_ms=_spread_ms(ok.last_s - ok.scheduled_s),
        chunk_gap_ms=_spread_ms(gaps.end_s - gaps.start_s),
        client_wait_ms=_spread_ms(ok.sent_s - ok.scheduled_s),
    )


def _spread_ms(seconds: Floats) -> Spread:
    if not len(seconds):
        return Spread(0)
    millis = seconds * 1000
    p50, p99 = np.percentile(millis, [50, 99]).tolist()
    return Spread(len(millis), float(millis.mean()), p50, p99, float(millis.max()))
