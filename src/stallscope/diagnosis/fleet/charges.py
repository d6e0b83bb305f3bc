"""What each replica is charged with: its own findings, and what only a comparison shows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from stallscope.diagnosis.findings import duration
from stallscope.diagnosis.load.analysis import Examination
from stallscope.diagnosis.rank import NOTICEABLE_SHARE
from stallscope.diagnosis.results import Diagnosis
from stallscope.signals.requests import Requests, prompt_sizes
from stallscope.timeline.budget import Phase, State, request_budgets, request_time_s
from stallscope.timeline.replicas.replicas import Replica
from stallscope.timeline.replicas.speeds import step_slowness
from stallscope.timeline.timeline import Timeline
from stallscope.whatif.fleet import Mend
from stallscope.whatif.replay import Fix

# Those that are about one process or device, and not about the engine's requests or settings.
OF_A_RANK = frozenset(
    {
        *("cpu-quota", "cpu-contention", "thread-oversubscription", "process-paused"),
        *("page-faults", "storage-latency", "numa-remote", "host-memory-bandwidth"),
        *("gc-pause", "jit-compile", "gpu-throttled", "gpu-contention"),
    }
)
# Two like replicas differ by this much on a host that is shared.
_SLOWER = 1.3
# A thread that is often stopped needs more CPU time for a step too.
_MOST_SIDE_EFFECT = 2.5
_LIKE_PROMPTS = 1.5
_LEAST_ROUND_TRIP_S = 0.002


@dataclass(frozen=True)
class Charge:
    """`low` and `high` multiply the replica's request time after the `mend`, for an interval."""

    cause: str
    mend: Mend
    lost_s: float
    evidence: str
    advice: str
    culprit: str | None
    of_odd_rank: bool = False
    low: float = 1.1
    high: float = 1 / 1.1


@dataclass
class Examined:
    """A replica on which some request of the load succeeded."""

    place: int
    replica: Replica
    examination: Examination
    diagnosis: Diagnosis
    timeline: Timeline
    step_slowness: float | None = None
    charges: list[Charge] = field(default_factory=list)

    @cached_property
    def served(self) -> Requests:
        return self.timeline.requests.where(self.timeline.requests.ok)

    @property
    def requests(self) -> int:
        return len(self.served)

    @cached_property
    def total_s(self) -> float:
        return float(request_time_s(self.timeline).sum())


def charge_all(examined: list[Examined]) -> None:
    slowness = step_slowness([one.timeline for one in examined])
    prompt = _usual([_mean_prompt(one) for one in examined])
    trips_s = [one.replica.round_trip_s for one in examined]
    round_trip_s = _usual([trip_s for trip_s in trips_s if trip_s is not None])
    for one, own in zip(examined, slowness.tolist(), strict=True):
        one.step_slowness = None if np.isnan(own) else own
        one.charges += _own_charges(one)
        one.charges += filter(None, [_rank_straggler(one), _slow_link(one, round_trip_s)])
        one.charges += filter(None, [_slow_replica(one, prompt)])


def _own_charges(one: Examined) -> Iterator[Charge]:
    assert one.examination.ranking
    fixes = {suspect.cause: suspect.fix for suspect in one.examination.ranking.guilty}
    for finding in one.diagnosis.findings:
        speedup = finding.predicted_speedup
        yield Charge(
            finding.cause,
            Mend(fixes.get(finding.cause, Fix.NOTHING)),
            finding.lost_seconds,
            finding.evidence,
            finding.advice,
            finding.culprit,
            of_odd_rank=finding.cause in OF_A_RANK and _beyond_other_ranks(one, finding.lost_share),
            low=speedup / finding.predicted_speedup_low,
            high=speedup / finding.predicted_speedup_high,
        )


def _beyond_other_ranks(one: Examined, lost_share: float) -> bool:
    """What every rank loses is not the odd one's."""
    others = [rank.lost_share for rank in one.replica.ranks if rank is not one.replica.odd]
    return one.replica.odd is not None and lost_share >= 2 * float(np.median(others))


def _rank_straggler(one: Examined) -> Charge | None:
    """Only for what no cause on that rank accounts for."""
    rank, timeline = one.replica.odd, one.timeline
    if not (rank and rank.late_share):
        return None
    ok = timeline.requests.ok
    lost_s = float(
        rank.late_s.between(timeline.admission.arrived_s[ok], timeline.stay.left_s[ok]).sum()
    )
    explained_s = sum(charge.lost_s for charge in one.charges if charge.of_odd_rank)
    next_share = max(other.late_share or 0 for other in one.replica.ranks if other is not rank)
    if (
        lost_s < max(NOTICEABLE_SHARE * one.total_s, 2 * explained_s)
        or rank.late_share < 2 * next_share
    ):
        return None
    return Charge(
        "rank-straggler",
        Mend(slowdown=max(1 - rank.late_share, 0.05)),
        lost_s,
        evidence=f"For {rank.late_share:.0%} of the engine's busy time, every other rank had begun "
        f"a step and rank {rank.number} (pid {rank.pid}) had not. Its host's counters show no "
        "cause for most of that.",
        advice="Look at what that process does between two steps: run again with --deep, which "
        "takes its stacks.",
        culprit=f"rank {rank.number}",
        of_odd_rank=True,
        low=1.25,
        high=1 / 1.25,
    )


def _slow_replica(one: Examined, usual_prompt: float) -> Charge | None:
    if (slowness := one.step_slowness) is None or not _has_like_prompts(one, usual_prompt):
        return None
    on_host = sum(c.lost_s for c in one.charges if c.cause in OF_A_RANK | {"rank-straggler"})
    if slowness < _SLOWER / max(1 - on_host / one.total_s, 1 / _MOST_SIDE_EFFECT):
        return None
    left_s = max(
        one.total_s - sum(charge.lost_s for charge in one.charges if charge.cause != "queueing"), 0
    )
    unseen = (
        "" if one.timeline.traffic.seen else " Without its metrics, other clients are not seen."
    )
    return Charge(
        "slow-replica",
        Mend(slowdown=1 / slowness),
        left_s * (1 - 1 / slowness),
        evidence=f"Its steps take {slowness:.1f} times as long as the usual replica's for a batch "
        f"of the same size, and nothing that was seen on its host says why.{unseen}",
        advice="Compare its command, model file and hardware with the others', and diagnose it at "
        "its own address. Meanwhile, route by requests in flight (least_conn in nginx).",
        culprit=None,
        low=1.25,
        high=1 / 1.25,
    )


def _slow_link(one: Examined, usual_s: float) -> Charge | None:
    """`usual_s` is the usual round trip. Each end times that on its own clock."""
    if (own_s := one.replica.round_trip_s) is None or own_s - usual_s < _LEAST_ROUND_TRIP_S:
        return None
    outside_s = request_budgets(one.timeline).get((Phase.OUTSIDE, State.TRANSIT), np.zeros(1))
    # One trip to connect, and one for the request and its answer.
    each_s = min(float(outside_s.mean()), 2 * (own_s - usual_s))
    if each_s * one.requests < NOTICEABLE_SHARE * one.total_s:
        return None
    return Charge(
        "slow-link",
        Mend(spared_s=each_s),
        each_s * one.requests,
        evidence=f"A round trip from the router to it takes {duration(own_s)}, and to the usual "
        f"replica {duration(usual_s)}.",
        advice="Move it nearer to the router, or mend the network between them. Have the router "
        "keep its connections (keepalive in nginx's upstream).",
        culprit=None,
    )


def _mean_prompt(one: Examined) -> float:
    return float(prompt_sizes(one.timeline.requests).mean())


def _has_like_prompts(one: Examined, usual_prompt: float) -> bool:
    """Longer contexts make longer steps."""
    return _mean_prompt(one) <= _LIKE_PROMPTS * usual_prompt


def _usual(values: Sequence[float]) -> float:
    """Of two, the lesser."""
    return float(np.quantile(values, 0.5, method="lower")) if values else 0.0
