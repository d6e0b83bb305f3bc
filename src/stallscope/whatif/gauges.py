"""The request-seconds that a watch's segment would have taken with some losses removed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from stallscope.signals.series import Floats, Range, ratio
from stallscope.signals.slicer import Slicer
from stallscope.timeline.assumptions import BATCH_COST_ON_CPU, BATCH_COST_ON_GPU, BATCH_COST_UNKNOWN
from stallscope.timeline.gauges.timeline import GaugeTimeline
from stallscope.timeline.state import QUEUES, UNATTRIBUTED, State
from stallscope.whatif.gains import Gain, Savings, saved_s, speedup_from
from stallscope.whatif.queue import is_steady, rebuild_queue

# Gauges are read twice a second, and it is not known how the clients would react.
_MODEL_ERROR = 1.2
# The most that one more sequence adds to a step of one. On a CPU, a batch was seen to be slower
# than its sequences one by one.
_MOST_BATCH_COST_ON_GPU, MOST_BATCH_COST = 0.25, 1.25
# What requests cost each other. The rest is lost by the engine, and so by every request in it.
AMONG_REQUESTS = QUEUES | {State.LONG_PREFILL}


@dataclass(frozen=True)
class _Outcome:
    """`queue_left` is a share of the recorded waits."""

    total_s: float
    queue_left: float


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
        """Those who waited would join the batch. Unless the probe timed larger ones, their cost is
        assumed."""
        timeline, host, on_gpu = self._timeline, self._timeline.host, self._timeline.on_gpu
        cost = BATCH_COST_ON_GPU if on_gpu else BATCH_COST_ON_CPU if host else BATCH_COST_UNKNOWN
        waited_s = np.sum([timeline.lost_s(state) for state in removed & QUEUES], axis=0)
        slopes = _MOST_BATCH_COST_ON_GPU if on_gpu else MOST_BATCH_COST, cost.value, 0.0
        if (timed := timeline.step_cost) and timed.step_s:
            each = [timed.with_slope(timed.slope_s + n * timed.slope_error_s) for n in (2, 0, -2)]
            slopes = Range(*(one.slope_s / (one.base_s + one.slope_s) for one in each))
        redone_s = sum(float(timeline.lost_s(state).sum()) for state in removed - QUEUES)
        alone_s = Range(*(self._joining_s(waited_s, slope) + redone_s for slope in slopes))
        # Stalls without a cause make a queue as well.
        undisturbed = self._without(self._named | UNATTRIBUTED)
        work_share = ratio(timeline.work_s.sum(), timeline.busy_s.sum())
        left = min(undisturbed.queue_left / max(float(work_share), 1e-9), 1.0)
        left_s = float(waited_s.sum()) * left + redone_s
        prior = timed.prior if timed else cost
        return Savings(alone_s, alone_s.likely * left, left_s, assumed=(prior,) if prior else ())

    def _joining_s(self, waited_s: Floats, slope: float) -> float:
        timeline = self._timeline
        now = timeline.running.clip(min=1)
        batch = now + ratio(waited_s, timeline.work_s).clip(max=timeline.waiting)
        speedup = batch / now * (1 + slope * (now - 1)) / (1 + slope * (batch - 1))
        return float((timeline.work_s * batch * (1 - 1 / speedup)).sum())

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
            after_s, self.backlogs[name] = queue.replay(faster, self._before.get(name))
            # A ratio of two replays, so that an error common to both cancels.
            if (now_s := queue.replay(0 * faster)[0]) > 0:
                queue_left = min(queue_left, after_s / now_s)
        outside_s = sum(s.sum() for state, s in timeline.frontend_s.items() if state in states)
        gone_s = timeline.running @ removed_s + waited_s * (1 - queue_left) + outside_s
        self._outcomes[name] = _Outcome(timeline.total_s - float(gone_s), queue_left)
        return self._outcomes[name]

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
