"""When each finding was at its worst, and which request it cost most then."""

from collections.abc import Sequence

import msgspec
import numpy as np

from stallscope.causes.base.candidate import Candidate
from stallscope.diagnosis.engine.stalls import Stall
from stallscope.diagnosis.overview.lanes import Axis
from stallscope.signals.series import Floats, Level, Total
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import ENGINE_STATES, State

_SHORTEST_BIN_S = 0.05
_MOST_BINS = 200_000


class Moment(msgspec.Struct, frozen=True):
    start_s: float
    end_s: float
    request: int | None = None


def worst_moment(
    axis: Axis, timeline: RequestTimeline, found: Candidate, stalls: Sequence[Stall]
) -> Moment:
    lost_s = timeline.lost_to(found.scenario.removed)
    served = timeline.requests.where(timeline.requests.ok)
    starts_s, ends_s = served.scheduled_s - axis.from_s, served.last_s - axis.from_s
    if own := [stall for stall in stalls if stall.cause == found.cause]:
        stall = max(own, key=lambda stall: stall.seconds * stall.victim_count)
        start_s, end_s = stall.start_s, stall.start_s + stall.seconds
    elif span_s := _in_engine(axis, timeline, found):
        start_s, end_s = span_s
    else:
        start_s, end_s = starts_s[lost_s.argmax()], ends_s[lost_s.argmax()]
    victim = np.where((starts_s < end_s) & (ends_s > start_s), lost_s, -1).argmax()
    return Moment(float(start_s), float(end_s), int(served.id[victim]))


def _in_engine(
    axis: Axis, timeline: RequestTimeline, found: Candidate
) -> tuple[float, float] | None:
    """None for a cause that mostly shows in the requests, and not in what the engine did."""
    states = sorted(found.scenario.removed.intersection(ENGINE_STATES) - {State.PREFIX_MISS})
    if 2 * sum(timeline.spent_s(state).sum() for state in states) <= found.lost_s:
        return None
    inside = Level.of_intervals(timeline.admission.arrived_s, timeline.times.left_s)
    held = inside.at((timeline.edges[:-1] + timeline.edges[1:]) / 2)
    lost = Total.of_slices(timeline.edges, held * sum(timeline.seconds[a] for a in states))
    count = int(np.clip(axis.length_s / _SHORTEST_BIN_S, 1, _MOST_BINS))
    edges = np.linspace(0, axis.length_s, count + 1)
    first, end = densest(lost.per_slice(axis.from_s + edges))
    return edges[first], edges[end]


def densest(amounts: Floats) -> tuple[int, int]:
    """The slices, from the first up to the end, that most exceed halfway from mean to peak."""
    excess = np.append(0, np.cumsum(amounts - (amounts.mean() + amounts.max()) / 2))
    end = int((excess[1:] - np.minimum.accumulate(excess[:-1])).argmax()) + 1
    return int(excess[:end].argmin()), end
