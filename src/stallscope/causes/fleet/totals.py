"""The replicas' figures, side by side and added up."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from stallscope.analysis.budget import BudgetLine, Phase, State
from stallscope.analysis.fleet.replicas import Replica
from stallscope.analysis.requests import Requests
from stallscope.analysis.series import Floats
from stallscope.causes.fleet.charges import Examined
from stallscope.causes.fleet.results import RankResult, ReplicaResult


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
        )


def _mean_ms(times_s: Floats) -> float | None:
    known_s = times_s[times_s >= 0]
    return float(1000 * known_s.mean()) if len(known_s) else None
