"""Moves shares of a timeline's work, and of its time outside the engine, to the state of a loss."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stallscope.signals.series import Floats, ratio
from stallscope.timeline.assumptions import Assumption
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State

PREFILLS = (State.PREFILL, State.LONG_PREFILL)


class ByPhase(NamedTuple):
    decode: float = 0.0
    prefill: float = 0.0


def work_s(timeline: RequestTimeline) -> tuple[Floats, Floats]:
    """Decode and prefill, in each slice."""
    seconds = timeline.seconds
    return seconds[State.DECODE], seconds[State.PREFILL] + seconds[State.LONG_PREFILL]


def with_loss(
    timeline: RequestTimeline,
    state: State,
    shares: ByPhase,
    *,
    on_host: bool = False,
    assumed: Assumption | None = None,
) -> RequestTimeline:
    """On a GPU, a loss `on_host` is at most the time for which the device waited."""
    before_s = np.sum(work_s(timeline), axis=0)
    exposed = timeline.host_work_share
    timed = isinstance(exposed, np.ndarray)
    for work in (State.DECODE, *PREFILLS):
        share = shares.decode if work is State.DECODE else shares.prefill
        limited = np.minimum(share, exposed) if on_host and timed else share
        timeline = timeline.relabelled(work, state, limited, assumed if share > 0 else None)
    if not timed:
        return timeline
    after_s = np.sum(work_s(timeline), axis=0)
    waited_s = exposed * before_s - (before_s - after_s) * on_host
    return replace(timeline, host_work_share=ratio(waited_s, after_s).clip(0, 1))


def stalls_as_work(timeline: RequestTimeline, share: float) -> RequestTimeline:
    """Gives a share of the unexplained time to the work of each slice, as the host's."""
    seconds, host, share = timeline.seconds, timeline.host, min(share, 1.0)
    moved_s, before_s = seconds[State.UNEXPLAINED] * share, np.sum(work_s(timeline), axis=0)
    added_s = {work: moved_s * ratio(seconds[work], before_s) for work in PREFILLS}
    added_s |= {State.DECODE: moved_s - sum(added_s.values()), State.UNEXPLAINED: -moved_s}
    if host:
        left_s = host.loss[State.UNEXPLAINED] * (1 - share)
        host = replace(host, loss=host.loss | {State.UNEXPLAINED: left_s})
    exposed = timeline.host_work_share
    if isinstance(exposed, np.ndarray):
        exposed = ratio(exposed * before_s + moved_s, before_s + moved_s)
    seconds = seconds | {state: seconds[state] + more_s for state, more_s in added_s.items()}
    return replace(timeline, seconds=seconds, host=host, host_work_share=exposed)


def with_outside_loss(
    timeline: RequestTimeline,
    state: State,
    taken_from: Iterable[State],
    shares: tuple[float, float],
) -> RequestTimeline:
    """`shares` are of the way in and of the way out. TRANSIT is what has no other state."""
    requests, times = timeline.requests, timeline.times
    ways_s = {own: np.array(both_s) for own, both_s in times.frontend_s.items()}
    whole_s = np.array(
        [timeline.admission.arrived_s - requests.sent_s, requests.last_s - times.left_s]
    )
    transit_s = (whole_s - sum(ways_s.values())).clip(min=0)
    moved_s = ways_s.get(state, np.zeros_like(whole_s))
    for source in taken_from:
        held_s = transit_s if source is State.TRANSIT else ways_s.get(source, 0 * whole_s)
        taken_s = held_s * np.clip(shares, 0, 1)[:, None]
        moved_s = moved_s + taken_s
        if source in ways_s:
            ways_s[source] = held_s - taken_s
    ways_s[state] = moved_s
    frontend_s = {own: (both_s[0], both_s[1]) for own, both_s in ways_s.items()}
    return replace(timeline, times=replace(times, frontend_s=frontend_s))
