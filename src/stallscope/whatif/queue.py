"""Rebuilds the requests from the engine's gauges, and replays them on a changed engine."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stallscope.signals.series import Floats, Level, Total, ratio, weighted_quantile
from stallscope.timeline.gauges.concurrency import RequestGauges
from stallscope.whatif.jobs import Flat, Job, Limits, StepTimes
from stallscope.whatif.serving import Clients, Engines, play

_MAX_REQUESTS = 20_000
# Clients that wait for each answer keep the number of requests the same most of the time.
_STEADY_SHARE = 0.7
_STEADY_WITHIN = 0.05
# That number is the most that they have, so it lies above the median.
_USUAL = 0.75
# Gauges show no request's tokens, so its work is played as steps too short to matter.
_STEP_S = 1e-5


class Replayed(NamedTuple):
    """Request-seconds until the segment's end, and the requests that are still there then."""

    waited_s: float
    total_s: float
    remaining: int


@dataclass(frozen=True)
class Queue:
    """Requests in the order of arrival. One that outlasts the segment takes the mean."""

    arrived_s: Floats
    started_s: Floats
    service_s: Floats
    slots: int
    inherited: int
    end_s: float

    @property
    def total_s(self) -> float:
        return float(
            ((self.started_s + self.service_s).clip(max=self.end_s) - self.arrived_s).sum()
        )

    def replay(
        self, alone_s: Floats, slots: int, slope: float = 0.0, backlog: int | None = None
    ) -> Replayed:
        """Each request takes `alone_s` by itself, and each further one in the batch adds the share
        `slope` to a step. Only `backlog` of those already there take part."""
        first = 0 if backlog is None else max(self.inherited - backlog, 0)
        arrived_s, steps = self.arrived_s[first:], np.rint(alone_s[first:] / _STEP_S).astype(int)
        each = zip(arrived_s.tolist(), steps.tolist(), strict=True)
        if not (jobs := [Job(at_s, 0.0, 0.0, 0.0, count) for at_s, count in each]):
            return Replayed(0.0, 0.0, 0)
        base = Flat((1 - slope) * _STEP_S)
        engine = Engines(Limits(slots), StepTimes(base, base, slope * _STEP_S))
        served = play(jobs, Clients(closed_loop=False, in_flight=len(jobs)), engine).served
        ends_s = np.array([served.first_s, served.last_s])
        waited_s, total_s = (ends_s.clip(max=self.end_s) - arrived_s).sum(axis=1).tolist()
        return Replayed(waited_s, total_s, int((ends_s[1] > self.end_s).sum()))

    def alone_s(self, slope: float) -> Floats:
        """What each request would have taken without the others in its batch."""
        spans = self.started_s, self.started_s + self.service_s
        batch = Level.of_intervals(*spans)
        speed = 1 / (1 + slope * (batch.levels.clip(min=1, max=self.slots) - 1))
        return Level(batch.times, speed).integral().between(*spans)

    def share_lost(self, edges: Floats, busy_s: Floats, lost: Floats) -> Floats:
        """For each request, from the share of each slice that was `lost`."""
        spans = self.started_s, self.started_s + self.service_s
        lost_s = Total.of_slices(edges, busy_s * lost).between(*spans)
        served_s = Total.of_slices(edges, busy_s).between(*spans)
        mean = ratio((busy_s * lost).sum(), busy_s.sum())
        return np.where(served_s > 0, ratio(lost_s, served_s), mean)


def is_steady(gauges: RequestGauges) -> bool:
    """Leaves out the end of a load, in which any queue drains."""
    held = (gauges.running + gauges.waiting)[:-1]
    weights = np.diff(gauges.time_s) * (held > 0)
    if not weights.sum() > 0:
        return True
    until = np.flatnonzero(held >= weighted_quantile(held, weights, _USUAL))[-1] + 1
    return steady_count(held[:until], weights[:until]) is not None


def steady_count(held: Floats, weights: Floats) -> float | None:
    """The number of requests in the engine, if it was about the same most of the time.

    One fewer counts half, since a gauge often catches a client between two requests.
    """
    usual = weighted_quantile(held, weights, _USUAL)
    near = np.abs(held - usual) <= _STEADY_WITHIN * usual
    share = np.average(np.maximum(near, (held == usual - 1) * (held > 0) / 2), weights=weights)
    return usual if share >= _STEADY_SHARE else None


def rebuild_queue(gauges: RequestGauges, end_s: float) -> Queue | None:
    """None where nobody waited, or too few requests were seen to say what each took."""
    queued = (gauges.waiting > 0) & (gauges.running > 0)
    left = gauges.left - gauges.left[0]
    started = np.maximum.accumulate(left + gauges.running)
    arrived = np.maximum.accumulate(left + gauges.running + gauges.waiting)
    if not queued.any() or left[-1] < 1 or arrived[-1] > _MAX_REQUESTS:
        return None
    places = np.arange(int(arrived[-1])) + 0.5
    time_s = gauges.time_s.clip(0, end_s)
    arrived_s, started_s, left_s = (
        np.interp(places, count, time_s, right=end_s) for count in (arrived, started, left)
    )
    service_s = (left_s - started_s).clip(min=0)
    mean_s = service_s.sum() / left[-1]
    return Queue(
        arrived_s=arrived_s,
        started_s=started_s,
        service_s=np.where(places > left[-1], np.maximum(service_s, mean_s), service_s),
        slots=min(max(round(float(np.median(gauges.running[queued]))), 1), len(places)),
        inherited=int(arrived[0]),
        end_s=end_s,
    )
