"""The request-seconds that a watch's segment would have taken with some losses removed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from stallscope.signals.series import Floats, Range, Total, ratio
from stallscope.signals.slicer import Slicer
from stallscope.timeline.assumptions import (
    BATCH_COST_ON_CPU,
    BATCH_COST_ON_GPU,
    BATCH_COST_UNKNOWN,
    Assumption,
)
from stallscope.timeline.gauges.timeline import GaugeTimeline
from stallscope.timeline.state import QUEUES, UNATTRIBUTED, State
from stallscope.whatif.gains import Gain, Savings, saved_s, speedup_from
from stallscope.whatif.queue import Queue, Replayed, is_steady, rebuild_queue

# Gauges are read twice a second, and it is not known how the clients would react.
_MODEL_ERROR = 1.2
# The most that one more sequence adds to a step of one. On a CPU, a batch was seen to be slower
# than its sequences one by one.
_MOST_BATCH_COST_ON_GPU, MOST_BATCH_COST = 0.25, 1.25
# How much slower and faster than expected the steps of a server with more slots were.
_CHANGED_STEPS = Range(1.2, 1.0, 1 / 1.1)
# What requests cost each other. The rest is lost by the engine, and so by every request in it.
AMONG_REQUESTS = QUEUES | {State.LONG_PREFILL}


@dataclass(frozen=True)
class _Outcome:
    """`queue_left` is a share of the recorded waits."""

    total_s: float
    queue_left: float


@dataclass(frozen=True)
class _End:
    """Of a queue's gain. The gain holds for `span_s` of each slice."""

    name: str
    slope: float
    slower: float
    span_s: Floats


class GaugeReplay:
    """`named` are the states that have a cause. Each replay of the queue starts with the backlog
    that it had left in the segment `before`, and leaves its own in `backlogs`.
    """

    def __init__(
        self,
        timeline: GaugeTimeline,
        named: frozenset[State],
        engine: str,
        before: Mapping[str, int],
    ) -> None:
        self._timeline, self._named, self._engine, self._before = timeline, named, engine, before
        self.backlogs: dict[str, int] = {}
        gauges = timeline.concurrency.gauges if timeline.concurrency else None
        # Clients that wait for each answer send faster to a faster engine, so their queue stays.
        arrives_anyway = gauges is not None and not is_steady(gauges)
        self._queue = (
            rebuild_queue(gauges, timeline.span_s[1]) if gauges and arrives_anyway else None
        )
        self._replayed_wait_s = (
            queue.replay(queue.service_s, queue.slots).waited_s if (queue := self._queue) else 0.0
        )
        self._outcomes: dict[str, _Outcome] = {}
        self.undisturbed_s = self._without(named).total_s

    def savings(self, removed: frozenset[State], uncertainty: Callable[[Gain], Gain]) -> Savings:
        if removed & QUEUES:
            return self._of_queue(removed)
        if State.LONG_PREFILL in removed:
            return self._of_long_prefills()
        total_s = self._timeline.total_s
        speedup = speedup_from(total_s, total_s - self._without(removed).total_s)
        # The error is in the gain, or thousands of quiet segments would add up to one.
        gain = Gain(speedup, speedup, speedup, speedup).within(1 / _MODEL_ERROR, _MODEL_ERROR)
        gain = uncertainty(gain) if speedup > 1.01 else gain
        alone_s = Range(*(saved_s(total_s, one) for one in (gain.low, speedup, gain.high)))
        return Savings(alone_s, self._without(self._named - removed).total_s - self.undisturbed_s)

    def _of_queue(self, removed: frozenset[State]) -> Savings:
        """Those who waited would join the batch."""
        timeline, (slopes, prior) = self._timeline, self._slopes()
        waited_s = np.sum([timeline.lost_s(state) for state in removed & QUEUES], axis=0)
        redone_s = sum(float(timeline.lost_s(state).sum()) for state in removed - QUEUES)
        # Whether more slots would also shorten the wait through a stall is not known.
        spans_s = timeline.busy_s, timeline.work_s, timeline.busy_s
        ends = list(map(_End, Range._fields, slopes, _CHANGED_STEPS, spans_s))
        low_s, likely_s, high_s = (self._joining_s(waited_s, end) for end in ends)
        if drained_s := self._draining_s(removed, waited_s, ends):
            # Clients that wait for each answer are not always recognised, so both kinds count.
            low_s, high_s = min(low_s, drained_s.low), max(high_s, drained_s.high)
            likely_s = drained_s.likely
        alone_s = Range(low_s + redone_s, likely_s + redone_s, high_s + redone_s)
        # Stalls without a cause make a queue as well.
        undisturbed = self._without(self._named | UNATTRIBUTED)
        work_share = ratio(timeline.work_s.sum(), timeline.busy_s.sum())
        left = min(undisturbed.queue_left / max(float(work_share), 1e-9), 1.0)
        left_s = float(waited_s.sum()) * left + redone_s
        return Savings(alone_s, alone_s.likely * left, left_s, assumed=(prior,) if prior else ())

    def _slopes(self) -> tuple[Range, Assumption | None]:
        """What each further sequence adds to a step of one, for each end of the gain."""
        timed, host, on_gpu = self._timeline.step_cost, self._timeline.host, self._timeline.on_gpu
        most = _MOST_BATCH_COST_ON_GPU if on_gpu else MOST_BATCH_COST
        if not (timed and timed.step_s):
            cost = (
                BATCH_COST_ON_GPU if on_gpu else BATCH_COST_ON_CPU if host else BATCH_COST_UNKNOWN
            )
            return Range(most, cost.value, 0.0), cost
        each = [timed.with_slope(timed.slope_s + n * timed.slope_error_s) for n in (2, 0, -2)]
        steep, likely, flat = (one.share for one in each)
        return Range(max(steep, most) if timed.prior else steep, likely, flat), timed.prior

    def _joining_s(self, waited_s: Floats, end: _End) -> float:
        """Clients that wait for each answer gain what the throughput does."""
        timeline, slope = self._timeline, end.slope
        now = timeline.running.clip(min=1)
        batch = now + ratio(waited_s, timeline.work_s).clip(max=timeline.waiting)
        speedup = batch / now * (1 + slope * (now - 1)) / (1 + slope * (batch - 1))
        return float((end.span_s * batch * (1 - end.slower / speedup)).sum())

    def _draining_s(
        self, removed: frozenset[State], waited_s: Floats, ends: list[_End]
    ) -> Range | None:
        """Where requests come anyway, a little more throughput keeps a queue from building up."""
        timeline = self._timeline
        if not (self._queue and timeline.concurrency):
            return None
        # Stalls stay, so the replay's clock stands still in them.
        stalled_s = (timeline.busy_s - timeline.work_s).clip(min=0)
        clock = Total.of_slices(timeline.edges, np.diff(timeline.edges) - stalled_s)
        gauges = timeline.concurrency.gauges
        queue = rebuild_queue(replace(gauges, time_s=clock.at(gauges.time_s)), clock.values[-1])
        if not queue:
            return None
        share = min(float(ratio(waited_s.sum(), timeline.waiting @ timeline.work_s)), 1.0)
        # Waits beside a free slot are in no queue's state, and may go with the queue all the same.
        most = float(ratio(waited_s.sum(), sum(timeline.lost_s(state).sum() for state in QUEUES)))
        saved = []
        for end, drained in zip(ends, (share, share, most), strict=True):
            name = " ".join([self._engine, end.name, *sorted(removed)])
            alone_s = queue.alone_s(end.slope)
            # Requests may also wait beside a small batch, which makes the slots seem too few.
            now_s = min(queue.replay(alone_s, queue.slots, end.slope).total_s, queue.total_s)
            after = self._replay(name, queue, alone_s * end.slower, len(alone_s), end.slope)
            total_s = float(timeline.held @ end.span_s) * drained
            saved.append(saved_s(total_s, speedup_from(now_s, now_s - after.total_s)))
        return Range(*saved)

    def _of_long_prefills(self) -> Savings:
        timeline, prefills = self._timeline, self._timeline.long_prefills
        lost_s = float(timeline.lost_s(State.LONG_PREFILL).sum())
        moved_s = prefills.own_s if prefills else 0.0
        # Only stalls are counted, so the gain may be as large again.
        most_s = lost_s * (2 - float(ratio(lost_s, timeline.total_s - moved_s)))
        return Savings(Range(0.7 * lost_s, lost_s, most_s), lost_s, moved_s=moved_s)

    def _without(self, states: frozenset[State]) -> _Outcome:
        timeline = self._timeline
        name = " ".join([self._engine, *sorted(states)])
        if name in self._outcomes:
            return self._outcomes[name]
        removed_s = self._removable_s(states)
        waited_s = float(timeline.waiting @ timeline.busy_s)
        queue_left = float(ratio(timeline.waiting @ (timeline.busy_s - removed_s), waited_s))
        if queue := self._queue:
            lost = ratio(removed_s, timeline.busy_s)
            faster = queue.share_lost(timeline.edges, timeline.busy_s, lost)
            after = self._replay(name, queue, queue.service_s * (1 - faster), queue.slots)
            # A ratio of two replays, so that an error common to both cancels.
            if self._replayed_wait_s > 0:
                queue_left = min(queue_left, after.waited_s / self._replayed_wait_s)
        outside_s = sum(s.sum() for state, s in timeline.frontend_s.items() if state in states)
        gone_s = timeline.running @ removed_s + waited_s * (1 - queue_left) + outside_s
        self._outcomes[name] = _Outcome(timeline.total_s - float(gone_s), queue_left)
        return self._outcomes[name]

    def _replay(
        self, name: str, queue: Queue, alone_s: Floats, slots: int, slope: float = 0.0
    ) -> Replayed:
        held = queue.replay(alone_s, slots, slope, self._before.get(name))
        self.backlogs[name] = held.remaining
        return held

    def _removable_s(self, states: frozenset[State]) -> Floats:
        timeline, host = self._timeline, self._timeline.host
        lost_s = sum(
            (timeline.seconds[s] for s in timeline.losses if s in states), 0 * timeline.busy_s
        )
        if host and host.quotas and State.THROTTLED not in states:
            # The quota takes over where the work would outrun it.
            slicer = Slicer(timeline.edges, timeline.busy_s)
            lost_s = lost_s * slicer.share(timeline.busy_s - host.quota_floor_s, lost_s).clip(min=0)
        return np.asarray(np.minimum(lost_s, timeline.busy_s))
