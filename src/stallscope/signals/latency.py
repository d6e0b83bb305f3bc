"""What the client saw, stage by stage and class by class."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from stallscope.run.manifest import Slo, Stage
from stallscope.run.reader import Run
from stallscope.run.tables import ClientTime
from stallscope.signals.chunks import Streams
from stallscope.signals.goodput import Goodput, goodput, holds
from stallscope.signals.requests import UNFINISHED, Requests
from stallscope.signals.series import Floats, ratio
from stallscope.signals.spread import Spread, spread_of

# A decode speed over less time than this is that of a buffer being emptied.
_SHORTEST_TPOT_S = 1e-6


class RequestCounts(msgspec.Struct, frozen=True):
    """`unfinished` requests were still open when the run was cut short."""

    ok: int
    failed: int
    unfinished: int
    failures: dict[str, int]


class Length(msgspec.Struct, frozen=True):
    """Tokens in one request."""

    asked: Spread
    real: Spread


class Figures(msgspec.Struct, frozen=True, kw_only=True):
    """Of the requests that succeeded. `token_sources` counts them by who counted their tokens.

    `inputs_per_s` are texts that were embedded or ranked. It is None without such requests, and
    `input_tokens_per_s` is if the server did not count.
    """

    requests: RequestCounts
    requests_per_s: float
    output_tokens: int
    output_tokens_per_s: float
    user_tokens_per_s: Spread
    token_sources: dict[str, int]
    ttft_ms: Spread
    first_answer_ms: Spread
    tpot_ms: Spread
    e2e_ms: Spread
    chunk_gap_ms: Spread
    client_wait_ms: Spread
    input_length: Length
    output_length: Length
    goodput: Goodput | None
    inputs_per_s: float | None = None
    input_tokens_per_s: float | None = None


class ClassResult(Figures, frozen=True, kw_only=True):
    name: str


class ClientLoad(msgspec.Struct, frozen=True):
    """Of the busiest load process: its share of a core, and how late its timers fired."""

    cpu_share: float
    late_mean_ms: float
    late_max_ms: float


class StageResult(Figures, frozen=True, kw_only=True):
    """An open loop has the rates at which its conversations were due and really began."""

    concurrency: int | None
    rate_per_s: float | None
    ramp_to_per_s: float | None
    offered_per_s: float | None
    sent_per_s: float | None
    duration_s: float
    client: ClientLoad | None
    classes: tuple[ClassResult, ...]


@dataclass(frozen=True)
class Summariser:
    gaps_ms: Callable[[Requests], Spread]
    slo: Slo | None

    def stage(
        self, stage: Stage, sent: Requests, names: list[str], client: ClientLoad | None
    ) -> StageResult:
        duration_s = (
            float(np.nanmax(sent.last_s) - sent.scheduled_s.min()) if sent.ok.any() else 0.0
        )
        opening = sent.where((sent.turn == 0) & (not stage.closed_loop))
        return StageResult(
            **self._figures(sent, duration_s),
            concurrency=stage.concurrency,
            rate_per_s=stage.rate_per_s,
            ramp_to_per_s=stage.ramp_to_per_s,
            offered_per_s=_rate_per_s(opening.scheduled_s),
            sent_per_s=_rate_per_s(opening.sent_s),
            duration_s=duration_s,
            client=client,
            classes=tuple(
                ClassResult(
                    **self._figures(sent.where(sent.class_name == name), duration_s), name=name
                )
                for name in names
            ),
        )

    def _figures(self, sent: Requests, duration_s: float) -> dict[str, Any]:
        ok = sent.where(sent.ok)
        failures = Counter(str(kind) for kind in sent.failure if kind)
        unfinished = failures.pop(UNFINISHED, 0)
        read, pooled = ok.prompt_tokens.sum(), (sent.inputs > 0).any()
        figures = Figures(
            requests=RequestCounts(len(ok), failures.total(), unfinished, dict(failures)),
            requests_per_s=float(ratio(len(ok), duration_s)),
            output_tokens=round(ok.tokens.sum()),
            output_tokens_per_s=float(ratio(ok.tokens.sum(), duration_s)),
            user_tokens_per_s=spread_of(1 / ok.tpot_s[ok.tpot_s >= _SHORTEST_TPOT_S]),
            token_sources=dict(Counter(map(str, filter(None, ok.counted_by)))),
            ttft_ms=spread_of(1000 * (ok.first_s - ok.scheduled_s)),
            first_answer_ms=spread_of(1000 * (ok.answer_s - ok.scheduled_s)),
            tpot_ms=spread_of(1000 * ok.tpot_s),
            e2e_ms=spread_of(1000 * (ok.last_s - ok.scheduled_s)),
            chunk_gap_ms=self.gaps_ms(ok),
            client_wait_ms=spread_of(1000 * (ok.sent_s - ok.scheduled_s)),
            input_length=Length(spread_of(ok.asked_prompt_tokens), spread_of(ok.prompt_tokens)),
            output_length=Length(spread_of(ok.asked_tokens), spread_of(ok.tokens[ok.tokens > 0])),
            goodput=goodput(sent, self.slo, duration_s) if self.slo else None,
            inputs_per_s=float(ratio(ok.inputs.sum(), duration_s)) if pooled else None,
            input_tokens_per_s=float(ratio(read, duration_s)) if read > 0 else None,
        )
        return msgspec.structs.asdict(figures)


def _gaps_ms(streams: Streams, ok: Requests) -> Spread:
    # Only the part that gets written takes memory.
    gaps_ms, count = np.empty(streams.chunk_count, np.float32), 0
    for gaps in streams.gaps(ok.id):
        gaps_ms[count : count + len(gaps)] = 1000 * gaps.length_s
        count += len(gaps)
    return spread_of(gaps_ms[:count])


def summarise_stages(run: Run, requests: Requests, streams: Streams) -> tuple[StageResult, ...]:
    workload = run.manifest.workload
    load = requests.load()
    names = [spec.name for spec in workload.classes if spec.name]
    summariser = Summariser(partial(_gaps_ms, streams), workload.slo)
    return tuple(
        summariser.stage(stage, load.where(load.stage == number), names, _client_load(run, number))
        for number, stage in enumerate(workload.stages)
        if number == 0 or number in load.stage
    )


def _rate_per_s(times_s: Floats) -> float | None:
    span_s = np.ptp(times_s) if len(times_s) else 0.0
    return float((len(times_s) - 1) / span_s) if span_s > 0 else None


def _client_load(run: Run, stage: int) -> ClientLoad | None:
    rows = run.column(ClientTime, "stage") == stage
    if not rows.any():
        return None
    _, worker = np.unique(run.column(ClientTime, "worker")[rows], return_inverse=True)
    elapsed, ran, late = (
        run.column(ClientTime, f"{name}_ns")[rows] for name in ("elapsed", "run", "late")
    )
    return ClientLoad(
        cpu_share=float(ratio(np.bincount(worker, ran), np.bincount(worker, elapsed)).max()),
        late_mean_ms=float((np.bincount(worker, late) / np.bincount(worker)).max() / 1e6),
        late_max_ms=float(late.max() / 1e6),
    )


def searched_rates(slo: Slo, stages: Sequence[StageResult]) -> dict[float, bool]:
    """Each rate of a search whose stage shows whether it holds."""
    verdicts = (
        (stage.rate_per_s, holds(slo, stage.goodput.share, sum(astuple(stage.requests)[:3])))
        for stage in stages
        if stage.goodput
    )
    return {rate: held for rate, held in verdicts if rate and held is not None}
