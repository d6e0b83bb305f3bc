"""The replicas' figures, side by side and added up."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from stallscope.diagnosis.engine.analysis import EngineAnalysis
from stallscope.diagnosis.replicas import RankResult, ReplicaResult
from stallscope.engines.engine import Signal
from stallscope.engines.labels import engine_title
from stallscope.run.manifest import Manifest
from stallscope.signals.counters import as_count
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.signals.series import Floats, ratio
from stallscope.timeline.budget import BudgetLine, Phase, add_budgets, add_lines
from stallscope.timeline.replicas.data_parallel import EngineTotals, add_up
from stallscope.timeline.replicas.replicas import Replica
from stallscope.timeline.state import State


def fleet_budget(engines: Iterable[EngineAnalysis], unplaced: Requests) -> tuple[BudgetLine, ...]:
    unseen = add_lines(
        [
            (Phase.CLIENT, State.UNSENT, (unplaced.sent_s - unplaced.scheduled_s).sum()),
            (Phase.PREFILL, State.UNEXPLAINED, (unplaced.first_s - unplaced.sent_s).sum()),
            (Phase.DECODE, State.UNEXPLAINED, (unplaced.last_s - unplaced.first_s).sum()),
        ]
    )
    lines = add_budgets(*(one.budget for one in engines), unseen)
    return tuple(sorted(lines, key=lambda line: list(Phase).index(line.phase)))


def list_replicas(
    replicas: Sequence[Replica],
    engines: Mapping[int, EngineAnalysis],
    hosts: Sequence[str],
    causes: Mapping[int, tuple[str, ...]],
    step_slowness: Mapping[int, float | None],
) -> Iterator[ReplicaResult]:
    requests = sum(len(one.served) for one in engines.values())
    total_s = sum(one.total_s for one in engines.values())
    for place, replica in enumerate(replicas):
        one = engines.get(place)
        yield ReplicaResult(
            name=replica.name,
            host=hosts[replica.parts[0].part.host],
            requests=len(one.served) if one else 0,
            request_share=len(one.served) / requests if one else 0.0,
            time_share=one.total_s / total_s if one else 0.0,
            ttft_ms=_mean_ms(one.served.first_s - one.served.scheduled_s) if one else None,
            tpot_ms=_mean_ms(one.served.tpot_s) if one else None,
            e2e_ms=1000 * one.total_s / len(one.served) if one else None,
            step_slowness=step_slowness.get(place),
            causes=causes.get(place, ()),
            ranks=tuple(
                RankResult(r.number, hosts[r.part.part.host], r.pid, r.lost_share, r.late_share)
                for r in replica.ranks
            ),
            **_queue_figures(add_up(Metrics(replica.run))),
        )


def list_unread(manifest: Manifest) -> Iterator[ReplicaResult]:
    """Those that were named, and did not answer at the start."""
    for part in () if manifest.hosts else manifest.parts:
        if part.lost:
            unknown = None, None, None, None
            yield ReplicaResult(part.replica, "", 0, 0.0, 0.0, *unknown, (), (), lost=part.lost)


def list_engines(
    engines: Mapping[str, EngineTotals], causes: Mapping[str, tuple[str, ...]] | None = None
) -> Iterator[ReplicaResult]:
    """From their own series alone, which have every client's requests."""
    served = {
        label: round(max(own.gained(f"{s}.count") for s in (Signal.E2E_S, Signal.QUEUE_S)))
        for label, own in engines.items()
    }
    spent_s = {label: own.gained(f"{Signal.E2E_S}.sum") for label, own in engines.items()}
    for label, own in engines.items():
        means_s = map(own.mean, (Signal.TTFT_S, Signal.TOKEN_GAP_S, Signal.E2E_S))
        ttft_ms, tpot_ms, e2e_ms = (mean_s and 1000 * mean_s for mean_s in means_s)
        yield ReplicaResult(
            name=engine_title(label),
            host="",
            requests=as_count(served[label]),
            request_share=float(ratio(served[label], sum(served.values()))),
            time_share=float(ratio(spent_s[label], sum(spent_s.values()))),
            ttft_ms=ttft_ms,
            tpot_ms=tpot_ms,
            e2e_ms=e2e_ms,
            step_slowness=None,
            causes=(causes or {}).get(engine_title(label), ()),
            ranks=(),
            **_queue_figures(own),
        )


def _queue_figures(own: EngineTotals) -> dict[str, Any]:
    waiting, preemptions = own.peaks.get(Signal.WAITING), own.gains.get(Signal.PREEMPTIONS)
    return {
        "kv_usage": own.peaks.get(Signal.KV_USAGE),
        "waiting": None if waiting is None else as_count(waiting),
        "preemptions": None if preemptions is None else as_count(preemptions),
    }


def _mean_ms(times_s: Floats) -> float | None:
    known_s = times_s[times_s >= 0]
    return float(1000 * known_s.mean()) if len(known_s) else None
