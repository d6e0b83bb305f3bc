"""The stalls of an engine, whatever they add up to over days."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from stallscope.causes.base.candidate import Candidate
from stallscope.diagnosis.watch.results import Incident
from stallscope.diagnosis.watch.totals import MAX_INCIDENTS, WatchTotals
from stallscope.signals.series import around, true_runs
from stallscope.timeline.gauges.timeline import GaugeTimeline
from stallscope.timeline.state import State

_STALLED_SHARE = 0.5
_LEAST_STALL_S = 1.0
# Stalls of one cause that are nearer to each other than this are one.
_NEAR_S = 1.0
_UNEXPLAINED = Candidate(
    "The engine made no progress, and what was seen names no cause.", cause=State.UNEXPLAINED.value
)


def find_incidents(
    timeline: GaugeTimeline, found: Sequence[Candidate], segment: int
) -> Iterator[Incident]:
    """Where the engine lost half its time. Each slice goes to the cause that took most of it.

    An incident's seconds are its cause's own in those slices, so they are a part of the finding's.
    """
    edges, losses = timeline.edges, set(timeline.losses)
    named = {state for one in found for state in one.scenario.removed}
    states = [*(one.scenario.removed for one in found), frozenset(losses - named)]
    # A long prefill that holds nobody up is just work.
    holding_s = {s: timeline.seconds[s] * (timeline.lost_s(s) > 0) for s in losses}
    none_s = 0 * timeline.busy_s
    engine_s = np.array([sum((holding_s[s] for s in own & losses), none_s) for own in states])
    stalled = engine_s.sum(axis=0) >= _STALLED_SHARE * np.diff(edges)
    for place, (one, own) in enumerate(zip((*found, _UNEXPLAINED), states, strict=True)):
        if not (slices := stalled & (engine_s.argmax(axis=0) == place)).any():
            continue
        lost_s = timeline.lost_to(own)
        for start, end in true_runs(around(edges, slices.astype(float), _NEAR_S / 2) > 0):
            inside = start + np.flatnonzero(slices[start:end])
            if engine_s[:, inside].sum() >= _LEAST_STALL_S:
                start_s, end_s = float(edges[inside[0]]), float(edges[inside[-1] + 1])
                cost_s = float(lost_s[inside[0] : inside[-1] + 1].sum())
                yield Incident(start_s, end_s - start_s, cost_s, one.cause, one.evidence, segment)


def note_incident(totals: WatchTotals, new: Incident) -> None:
    """One that goes on from the segment before is joined to it. The latest is always kept."""
    kept = totals.incidents
    if account := totals.accounts.get(new.cause):
        account.stalled_s += new.lost_seconds
    for place, last in enumerate(kept):
        if last.cause == new.cause and 0 <= new.start_s - last.start_s < last.duration_s + _NEAR_S:
            denser = new.lost_seconds * last.duration_s > last.lost_seconds * new.duration_s
            kept[place] = msgspec.structs.replace(
                new if denser and new.duration_s > _LEAST_STALL_S else last,
                start_s=last.start_s,
                duration_s=max(new.start_s + new.duration_s - last.start_s, last.duration_s),
                lost_seconds=last.lost_seconds + new.lost_seconds,
            )
            return
    totals.incident_count += 1
    if len(kept) >= MAX_INCIDENTS:
        kept.remove(min(kept, key=lambda incident: incident.lost_seconds))
    kept.append(new)
