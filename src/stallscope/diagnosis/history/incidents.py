"""Joins what happened on several replicas at once into one incident."""

from collections.abc import Mapping, Sequence

from stallscope.diagnosis.history.replica import ReplicaHistory, Span, Trouble
from stallscope.diagnosis.watch.results import Incident
from stallscope.signals.counters import as_count
from stallscope.signals.scrapes import over
from stallscope.units import clock_time

# Troubles of one cause are one incident across a pause of this share of the shorter.
_NEAR_SHARE = 0.25


def join_troubles(replicas: Mapping[int, ReplicaHistory], step_s: float) -> list[list[Trouble]]:
    """In the order of time. In each, the costliest is first."""
    every = [one for own in replicas.values() for one in own.troubles]
    incidents: list[list[Trouble]] = []
    latest: dict[tuple[str, str], tuple[list[Trouble], Span]] = {}
    for one in sorted(every, key=lambda one: one.span_s):
        key, (start_s, end_s) = (replicas[one.place].replica.group, one.found[0].cause), one.span_s
        joined, (from_s, until_s) = latest.get(key, ([], (0.0, 0.0)))
        near_s = max(_NEAR_SHARE * min(end_s - start_s, until_s - from_s), step_s)
        if not joined or start_s > until_s + near_s:
            incidents.append(joined := [])
            from_s = start_s
        joined.append(one)
        latest[key] = joined, (from_s, max(until_s, end_s))
    return [sorted(own, key=lambda one: -one.lost_s) for own in incidents]


def describe(
    troubles: Sequence[Trouble], replicas: Mapping[int, ReplicaHistory], started_s: float
) -> Incident:
    start_s = max(min(one.span_s[0] for one in troubles), started_s)
    found, timeline = troubles[0].found[0], troubles[0].timeline
    lost_s = sum(one.lost_s for one in troubles)
    total_s = sum(one.timeline.total_s for one in troubles if one.timeline)
    names = tuple(dict.fromkeys(replicas[one.place].replica.name for one in troubles))
    return Incident(
        start_s=start_s - started_s,
        duration_s=max(one.span_s[1] for one in troubles) - start_s,
        lost_seconds=lost_s,
        cause=found.cause,
        evidence=f"On {names[0]}: " * (len(names) > 1) + found.evidence,
        time=clock_time(start_s),
        culprit=found.culprit,
        advice=found.advice,
        slowdown=over(total_s, total_s - lost_s) or None,
        traffic=timeline.change.traffic if timeline and timeline.change else None,
        replica=names[0] if len(replicas) > 1 else None,
        replicas=names * (len(replicas) > 1),
        failed_requests=as_count(sum(one.failed for one in troubles)),
    )
