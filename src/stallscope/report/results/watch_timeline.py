"""A watch's history as a timeline, and the lanes that it shares with that of `history`."""

import numpy as np

from stallscope.causes.base.registry import CAUSES
from stallscope.diagnosis.overview.lanes import Axis, Lane, Spikes
from stallscope.diagnosis.overview.moments import Moment
from stallscope.diagnosis.overview.view import TimelineView
from stallscope.diagnosis.watch.binned import Binned
from stallscope.diagnosis.watch.results import (
    FAILED_REQUESTS,
    SERVER_DOWN,
    Incident,
    WatchDiagnosis,
)
from stallscope.diagnosis.watch.segment import WATCHED
from stallscope.signals.packing import Lanes
from stallscope.signals.series import groups


def watch_view(result: WatchDiagnosis) -> TimelineView | None:
    if not (watched_s := result.history.series.get(WATCHED)):
        return None
    # The last bin is seldom full.
    until_s = result.history.bin_s * (len(watched_s) - 1) + watched_s[-1]
    axis = Axis(0, max([until_s, *(one.end_s for one in result.incidents)]))
    bins = Binned(result, result.history)
    lanes = [*incident_lanes(result), *bins.lanes(axis)]
    if not (axis.length_s and any(lane.is_drawn for lane in lanes)):
        return None
    return on_the_clock(result, axis.length_s, lanes, dict(bins.moments(axis)))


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


def _spikes(incidents: list[Incident], cause: str) -> Spikes:
    own = [one for one in incidents if one.cause == cause]
    state = "failed" if cause in (FAILED_REQUESTS, SERVER_DOWN) else cause
    state = next(iter(CAUSES[cause].states), state) if cause in CAUSES else state
    notes = [" on ".join(filter(None, (f"From {i.time}", ", ".join(i.replicas[:3])))) for i in own]
    lengths_ms = [1000 * one.duration_s for one in own]
    return Spikes(cause, [one.start_s for one in own], lengths_ms, notes, str(state))
