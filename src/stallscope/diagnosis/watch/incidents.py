"""The spells in which the engine lost most of its time, whatever they add up to over days."""

from collections.abc import Iterator

import msgspec
import numpy as np

from stallscope.diagnosis.watch.results import Incident
from stallscope.diagnosis.watch.suspects import Sitting
from stallscope.diagnosis.watch.totals import MAX_INCIDENTS, Ledger
from stallscope.signals.series import Flags, Floats, around
from stallscope.timeline.gauges.pace import spells
from stallscope.timeline.sources.gauges import Stretch
from stallscope.timeline.state import Activity

# For each activity that has a cause: its name, and the evidence.
Names = dict[Activity, tuple[str, str]]

_STALLED_SHARE = 0.5
_LEAST_STALL_S = 1.0
# Spells that are nearer to each other than this are one.
_BREATH_S = 1.0
_NAMELESS = ("unexplained", "The engine made no progress, and what was seen names no cause.")


def find_incidents(sitting: Sitting, names: Names, number: int) -> Iterator[Incident]:
    """Their times are the segment's own."""
    stretch = sitting.stretch
    edges, lost = stretch.edges, _felt(stretch, sitting.waits.streams_s > 0)
    lost_s = sum(lost.values(), np.zeros_like(stretch.busy_s))
    stalled = lost_s >= _STALLED_SHARE * np.diff(edges)
    for near_start, near_end in spells(around(edges, stalled.astype(float), _BREATH_S / 2) > 0):
        inside = near_start + np.flatnonzero(stalled[near_start:near_end])
        if lost_s[inside].sum() >= _LEAST_STALL_S:
            spell = slice(inside[0], inside[-1] + 1)
            by_cause: dict[tuple[str, str], float] = {}
            for activity, seconds in lost.items():
                name = names.get(activity, _NAMELESS)
                by_cause[name] = by_cause.get(name, 0.0) + seconds[spell].sum()
            yield Incident(
                float(edges[spell.start]),
                float(edges[spell.stop] - edges[spell.start]),
                float((lost_s * stretch.held)[spell].sum()),
                *max(by_cause, key=lambda name: by_cause[name]),
                segment=number,
            )


def note_incident(ledger: Ledger, new: Incident) -> None:
    """One that goes on from the segment before is joined to it. The latest is always kept."""
    kept = ledger.incidents
    last = kept[-1] if kept else None
    if (
        last
        and last.cause == new.cause
        and new.start_s - last.start_s < last.duration_s + _BREATH_S
    ):
        denser = new.lost_seconds / new.duration_s > last.lost_seconds / max(last.duration_s, 1e-9)
        kept[-1] = msgspec.structs.replace(
            new if denser and new.duration_s > _LEAST_STALL_S else last,
            start_s=last.start_s,
            duration_s=new.start_s + new.duration_s - last.start_s,
            lost_seconds=last.lost_seconds + new.lost_seconds,
        )
        return
    ledger.incident_count += 1
    if len(kept) >= MAX_INCIDENTS:
        kept.remove(min(kept, key=lambda incident: incident.lost_seconds))
    kept.append(new)


def _felt(stretch: Stretch, streams_waited: Flags) -> dict[Activity, Floats]:
    """A long prompt that holds nobody up is just work."""
    return {
        activity: seconds * streams_waited if activity is Activity.LONG_PREFILL else seconds
        for activity, seconds in stretch.lost.items()
    }
