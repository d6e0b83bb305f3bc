"""A watch's history as a timeline."""

from datetime import datetime

import numpy as np

from stallscope.causes.base.registry import cause_of
from stallscope.diagnosis.overview.build import TimelineView
from stallscope.diagnosis.overview.lanes import Lane, Spikes, Stack, rounded
from stallscope.diagnosis.overview.moments import Moment, densest
from stallscope.diagnosis.watch.results import WatchDiagnosis
from stallscope.diagnosis.watch.segment import RUNNING, WAITING, WATCHED
from stallscope.report.results.verdict import MIN_SHARE
from stallscope.signals.series import ratio
from stallscope.timeline.state import QUEUES, State

_WORK = ("computing", State.ASLEEP)


def watch_view(result: WatchDiagnosis) -> TimelineView | None:
    if not (watched_s := result.history.series.get(WATCHED)):
        return None
    count = len(watched_s)
    edges_s = rounded(result.history.bin_s * np.arange(count + 1.0), 1)
    states = {
        name: ratio([*seconds, *[0.0] * count][:count], watched_s)
        for name, seconds in sorted(result.history.series.items(), key=lambda s: s[0] not in _WORK)
        if name != WATCHED
    }
    requests = {name: states.pop(name) for name in (RUNNING, WAITING) if name in states}
    shares = {name: rounded(100 * s, 1) for name, s in states.items() if s.max() >= MIN_SHARE}
    counts = {name: rounded(means, 2) for name, means in requests.items()}
    lanes = [Lane("Engine state", "%", top=100, stack=Stack(edges_s, shares))]
    lanes += [Lane("Running and waiting requests", "", stack=Stack(edges_s, counts))] * bool(counts)
    lanes += [Lane("Stalls", "ms", spikes=[_stalls(result)])] * bool(result.incidents)
    moments = worst_moments(result)
    if WAITING in requests:
        first, end = densest(requests[WAITING])
        moments |= dict.fromkeys(map(cause_of, QUEUES), Moment(edges_s[first], edges_s[end]))
    return TimelineView(edges_s[-1], lanes, moments, started_s=started_s(result))


def worst_moments(result: WatchDiagnosis) -> dict[str, Moment]:
    by_cost = sorted(result.incidents, key=lambda incident: incident.lost_seconds)
    return {one.cause: Moment(one.start_s, one.end_s) for one in by_cost}


def started_s(result: WatchDiagnosis) -> float:
    return datetime.fromisoformat(result.coverage.started).timestamp()


def _stalls(result: WatchDiagnosis) -> Spikes:
    every = [one for one in result.incidents if not one.failed_requests]
    notes = [f"{i.cause}, {i.time}" for i in every]
    return Spikes("stall", [i.start_s for i in every], [1000 * i.duration_s for i in every], notes)
