"""The replicas' figures, side by side and added up."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stallscope.diagnosis.fleet.charges import Examined
from stallscope.diagnosis.fleet.results import RankResult, ReplicaResult
from stallscope.engines.engine import Signal
from stallscope.engines.labels import engine_title
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.signals.series import Floats, ratio
from stallscope.timeline.budget import BudgetLine, Phase, State
from stallscope.timeline.replicas.data_parallel import EngineTotals, add_up
from stallscope.timeline.replicas.replicas import Replica


def add_budgets(examined: Sequence[Examined], unplaced: Requests | None) -> tuple[BudgetLine, ...]:
    seconds: dict[tuple[Phase, State], float] = defaultdict(float)
    for line in (line for one in examined for line in one.diagnosis.budget):
        seconds[line.phase, line.state] += line.seconds
    if unplaced:
        seconds[Phase.CLIENT, State.UNSENT] += (unplaced.sent_s - unplaced.scheduled_s).sum()
        seconds[Phase.PREFILL, State.UNEXPLAINED] += (unplaced.first_s - unplaced.sent_s).sum()
        seconds[Phase.DECODE, State.UNEXPLAINED] += (unplaced.last_s - unplaced.first_s).sum()
    ordered = sorted(seconds, key=lambda line: list(Phase).index(line[0]))
    return tuple(BudgetLine(*line, float(seconds[line])) for line in ordered if seconds[line] > 0)


def list_replicas(
    replicas: Sequence[Replica],
    examined: Sequence[Examined],
    hosts: Sequence[str],
    causes_of: Callable[[int], tuple[str, ...]],
) -> Iterator[ReplicaResult]:
    by_place = {one.place: one for one in examined}
    requests, total_s = sum(o.requests for o in examined), sum(o.total_s for o in examined)
    for place, replica in enumerate(replicas):
        one = by_place.get(place)
        yield ReplicaResult(
            name=replica.name,
            host=hosts[replica.parts[0].part.host],
            requests=one.requests if one else 0,
            request_share=one.requests / requests if one else 0.0,
            time_share=one.total_s / total_s if one else 0.0,
            ttft_ms=_mean_ms(one.served.first_s - one.served.scheduled_s) if one else None,
            tpot_ms=_mean_ms(one.served.tpot_s) if one else None,
            e2e_ms=1000 * one.total_s / one.requests if one else None,
            step_slowness=one.step_slowness if one else None,
            causes=causes_of(place),
            ranks=tuple(
                RankResult(r.number, hosts[r.part.part.host], r.pid, r.lost_share, r.late_share)
                for r in replica.ranks
            ),
            **_crowding(add_up(Metrics(replica.run))),
        )


def list_engines(engines: Mapping[str, EngineTotals]) -> Iterator[ReplicaResult]:
    """From their own series alone, which have every client's requests."""
    served = {
        label: round(max(own.gains.get(f"{s}.count", 0) for s in (Signal.E2E_S, Signal.QUEUE_S)))
        for label, own in engines.items()
    }
    spent_s = {label: own.gains.get(f"{Signal.E2E_S}.sum", 0.0) for label, own in engines.items()}
    for label, own in engines.items():
        means_s = map(own.mean, (Signal.TTFT_S, Signal.TOKEN_GAP_S, Signal.E2E_S))
        ttft_ms, tpot_ms, e2e_ms = (mean_s and 1000 * mean_s for mean_s in means_s)
        yield ReplicaResult(
            name=engine_title(label),
            host="",
            requests=served[label],
            request_share=float(ratio(served[label], sum(served.values()))),
            time_share=float(ratio(spent_s[label], sum(spent_s.values()))),
            ttft_ms=ttft_ms,
            tpot_ms=tpot_ms,
            e2e_ms=e2e_ms,
            step_slowness=None,
            causes=(),
            ranks=(),
            **_crowding(own),
        )


def _crowding(own: EngineTotals) -> dict[str, Any]:
    waiting, preemptions = own.peaks.get(Signal.WAITING), own.gains.get(Signal.PREEMPTIONS)
    return {
        "kv_usage": own.peaks.get(Signal.KV_USAGE),
        "waiting": None if waiting is None else round(waiting),
        "preemptions": None if preemptions is None else round(preemptions),
    }


def _mean_ms(times_s: Floats) -> float | None:
    known_s = times_s[times_s >= 0]
    return float(1000 * known_s.mean()) if len(known_s) else None
