"""The request-seconds that a segment would have taken with some losses removed."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from stallscope.signals.series import Floats, ratio
from stallscope.signals.slicer import Slicer
from stallscope.timeline.sources.gauges import Stretch
from stallscope.timeline.state import Activity
from stallscope.whatif.queue import is_steady, rebuild_queue


@dataclass(frozen=True)
class Outcome:
    """`queue_left` is a share of the recorded waits; `backlog` is for the next segment's replay."""

    total_s: float
    queue_left: float
    backlog: int | None


class WhatIf:
    def __init__(self, stretch: Stretch) -> None:
        self._stretch = stretch
        census = stretch.presence.census if stretch.presence else None
        # Clients that wait for each answer send faster to a faster engine, so their queue stays.
        arrives_anyway = census is not None and not is_steady(census)
        end_s = float(stretch.edges[-1])
        self._queue = rebuild_queue(census, end_s) if census and arrives_anyway else None

    def without(self, activities: Collection[Activity], backlog: int | None = None) -> Outcome:
        stretch, removed_s = self._stretch, self._removable_s(activities)
        left_s = stretch.busy_s - removed_s
        waited_s = float((stretch.waiting * stretch.busy_s).sum())
        queue_left, remaining = float(ratio((stretch.waiting * left_s).sum(), waited_s)), None
        if queue := self._queue:
            faster = queue.share_lost(
                stretch.edges, stretch.busy_s, ratio(removed_s, stretch.busy_s)
            )
            # A ratio of two replays, so that an error common to both cancels.
            (after_s, remaining), (now_s, _) = (
                queue.replay(faster, backlog),
                queue.replay(faster * 0),
            )
            if now_s > 0:
                queue_left = min(queue_left, after_s / now_s)
        total_s = float((stretch.running * left_s).sum()) + waited_s * queue_left + stretch.asleep_s
        return Outcome(total_s, queue_left, remaining)

    def _removable_s(self, activities: Collection[Activity]) -> Floats:
        stretch, host = self._stretch, self._stretch.host
        lost_s = np.zeros_like(stretch.busy_s)
        for activity in activities:
            lost_s = lost_s + stretch.lost.get(activity, 0.0)
        if host and host.quotas and Activity.THROTTLED not in activities:
            # The quota takes over where the work would outrun it.
            slicer = Slicer(stretch.edges, stretch.busy_s)
            lost_s = lost_s * slicer.share(stretch.busy_s - host.quota_floor_s, lost_s).clip(min=0)
        return np.asarray(np.minimum(lost_s, stretch.busy_s))


def with_room_s(stretch: Stretch, waited_s: Floats, slope: float) -> float:
    """The request-seconds saved if those who waited had joined the batch instead.

    Each further stream adds `slope` of a one-stream step.
    """
    joined = ratio(waited_s, stretch.work_s).clip(max=stretch.waiting)
    now = stretch.running.clip(min=1)
    batch = now + joined
    speedup = batch / now * (1 + slope * (now - 1)) / (1 + slope * (batch - 1))
    return float((stretch.work_s * batch * (1 - 1 / speedup)).sum())
