"""A watch's history as a timeline, and the lanes that it shares with that of `history`."""

import numpy as np

from stallscope.causes.base.registry import CAUSES
from stallscope.diagnosis.overview.lanes import (
    MOST_ROWS,
    Lane,
    Spikes,
    Stack,
    rounded,
    side_by_side,
)
from stallscope.diagnosis.overview.moments import Moment, densest
from stallscope.diagnosis.overview.view import TimelineView
from stallscope.diagnosis.watch.results import (
    FAILED_REQUESTS,
    SERVER_DOWN,
    Incident,
    WatchDiagnosis,
)
from stallscope.diagnosis.watch.segment import RUNNING, WAITING, WATCHED
from stallscope.report.results.verdict import MIN_SHARE
from stallscope.signals.packing import Lanes
from stallscope.signals.series import Floats, groups, ratio
from stallscope.timeline.state import QUEUES, State

_WORK = ("computing", State.ASLEEP)


def watch_view(result: WatchDiagnosis) -> TimelineView | None:
    if not (watched_s := result.history.series.get(WATCHED)):
        return None
    edges = result.history.bin_s * np.arange(len(watched_s) + 1.0)
    # The last bin is seldom full.
    until_s = max([edges[-2] + watched_s[-1], *(one.end_s for one in result.incidents)])
    edges_s = rounded(edges.clip(max=until_s), 3)
    states = {
        name: _means(seconds, watched_s)
        for name, seconds in sorted(result.history.series.items(), key=lambda s: s[0] not in _WORK)
        if name != WATCHED
    }
    requests = {name: states.pop(name) for name in (RUNNING, WAITING) if name in states}
    shares = {name: rounded(100 * s, 1) for name, s in states.items() if s.max() >= MIN_SHARE}
    counts = {name: rounded(means, 2) for name, means in requests.items()}
    lanes = [
        *incident_lanes(result),
        Lane("Engine state", "%", top=100, stack=Stack(edges_s, shares)),
        Lane("Running and waiting requests", "", stack=Stack(edges_s, counts)),
        *replica_lanes(result, edges_s),
    ]
    if not (edges_s[-1] and any(lane.is_drawn for lane in lanes)):
        return None
    states |= dict.fromkeys(QUEUES, requests[WAITING]) if WAITING in requests else {}
    moments = {}
    for cause in (finding.cause for finding in result.findings):
        if own := [states[state] for state in CAUSES[cause].states if state in states]:
            first, end = densest(np.sum(own, axis=0) * np.diff(edges_s))
            moments[cause] = Moment(edges_s[first], edges_s[end])
    return on_the_clock(result, edges_s[-1], lanes, moments)


def on_the_clock(
    result: WatchDiagnosis, length_s: float, lanes: list[Lane], steady: dict[str, Moment]
) -> TimelineView:
    """A cause's worst moment is its costliest incident, or else that in `steady`."""
    by_cost = sorted(result.incidents, key=lambda incident: incident.lost_seconds)
    moments = steady | {one.cause: Moment(one.start_s, one.end_s) for one in by_cost}
    drawn = [lane for lane in lanes if lane.is_drawn]
    return TimelineView(
        length_s, drawn, moments, started_s=result.coverage.started_unix_s, finest_s=1.0
    )


def incident_lanes(result: WatchDiagnosis) -> list[Lane]:
    """A row for each replica, and further ones where incidents overlap."""
    by_replica: dict[str, list[Incident]] = {}
    for one in result.incidents:
        several = len(one.replicas) > 1
        by_replica.setdefault("several" if several else one.replica or "", []).append(one)
    lanes = []
    for name, own in sorted(by_replica.items()):
        starts_s, ends_s = np.array([(one.start_s, one.end_s) for one in own]).T
        for places in groups(Lanes().place(starts_s, ends_s)).values():
            row = [own[place] for place in places]
            spikes = [_spikes(row, cause) for cause in dict.fromkeys(one.cause for one in row)]
            lanes.append(Lane("Incidents", "", name, spikes=spikes, flat=True))
    return lanes


def replica_lanes(result: WatchDiagnosis, edges_s: list[float]) -> list[Lane]:
    """Those with a cause first, and then those that held most."""
    held, watched_s = result.history.replicas, result.history.series.get(WATCHED, [])
    blamed = {one.name for one in result.replicas if one.causes}
    order = sorted(held, key=lambda n: (n not in blamed, -sum(map(sum, held[n].values()))))
    own = {}
    for name in sorted(order[:MOST_ROWS]):
        layers = {kind: rounded(_means(each, watched_s), 2) for kind, each in held[name].items()}
        own[name] = [Lane("Requests on each replica", "", stack=Stack(edges_s, layers))]
    return side_by_side(own, max(len(held), len(result.replicas)), "replica")


def _means(seconds: list[float], watched_s: list[float]) -> Floats:
    return ratio([*seconds, *[0.0] * len(watched_s)][: len(watched_s)], watched_s)


def _spikes(incidents: list[Incident], cause: str) -> Spikes:
    own = [one for one in incidents if one.cause == cause]
    state = "failed" if cause in (FAILED_REQUESTS, SERVER_DOWN) else cause
    state = next(iter(CAUSES[cause].states), state) if cause in CAUSES else state
    notes = [" on ".join(filter(None, (f"From {i.time}", ", ".join(i.replicas[:3])))) for i in own]
    lengths_ms = [1000 * one.duration_s for one in own]
    return Spikes(cause, [one.start_s for one in own], lengths_ms, notes, str(state))
