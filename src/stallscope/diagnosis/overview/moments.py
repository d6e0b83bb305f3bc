"""When each finding was at its worst, and which request it cost most then."""

from collections.abc import Collection, Sequence

import msgspec
import numpy as np

from stallscope.causes.base.candidate import Candidate
from stallscope.diagnosis.engine.stalls import Stall
from stallscope.diagnosis.overview.lanes import Axis
from stallscope.signals.series import Floats, Intervals, Level, Total
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import ENGINE_STATES, State

_SHORTEST_BIN_S = 0.05
_MOST_BINS = 200_000


class Moment(msgspec.Struct, frozen=True):
    """`request` is one that lost time to the cause then."""

    start_s: float
    end_s: float
    request: int | None = None


def worst_moment(
    axis: Axis, timeline: RequestTimeline, found: Candidate, stalls: Sequence[Stall]
) -> Moment:
    served, states = timeline.requests.where(timeline.requests.ok), found.scenario.removed
    lost_s = timeline.lost_to(states) if states else np.zeros(len(served))
    # A cause that no state shows, such as a router's, costs the slowest request most.
    lost_s = lost_s if lost_s.any() else timeline.request_s
    if own := [stall for stall in stalls if stall.cause == found.cause]:
        stall = max(own, key=lambda stall: stall.seconds * stall.victim_count)
        span_s = stall.start_s, stall.start_s + stall.seconds
        victims = np.isin(served.id, stall.victims)
        held_s = np.minimum(served.last_s - axis.from_s, span_s[1])
        held_s -= np.maximum(served.scheduled_s - axis.from_s, span_s[0])
        then_s = np.minimum(lost_s, held_s) * victims
    elif in_engine_s := _in_engine(axis, timeline, found):
        span_s = in_engine_s
        then_s = _lost_within(timeline, states, axis.from_s + span_s[0], axis.from_s + span_s[1])
    else:
        then_s, worst = lost_s, lost_s.argmax()
        span_s = served.scheduled_s[worst] - axis.from_s, served.last_s[worst] - axis.from_s
    victim = int(served.id[then_s.argmax()]) if then_s.max() > 0 else None
    return Moment(float(span_s[0]), float(span_s[1]), victim)


def _lost_within(
    timeline: RequestTimeline, states: Collection[State], from_s: float, until_s: float
) -> Floats:
    """To each request. A long prefill is no loss to a request that is itself before its token."""
    lost_s, times = np.zeros(len(timeline.request_s)), timeline.times
    for state in sorted(set(states).intersection(ENGINE_STATES)):
        since_s = times.first_s if state is State.LONG_PREFILL else timeline.admission.arrived_s
        held = Intervals(since_s, times.left_s).clipped(from_s, until_s)
        lost_s += timeline.spent_s(state, (held.start_s, held.end_s))
    return lost_s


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
