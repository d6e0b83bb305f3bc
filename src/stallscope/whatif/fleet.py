"""Replays the replicas together, since a fix on one changes how busy all of them are."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from stallscope.run.manifest import Stage, Workload
from stallscope.signals.series import Floats, ratio
from stallscope.timeline.replicas.routing import Routing
from stallscope.timeline.requests import RequestTimeline
from stallscope.whatif.replay import replay
from stallscope.whatif.scenario import Scenario, Shift

_ROUNDS = 60


@dataclass(frozen=True)
class Plan:
    """A scenario for each replica that changes, by its place. `errors` multiply a replica's request
    time, to find an interval. With `level`, each replica has as many requests in flight.
    """

    scenarios: Mapping[int, Scenario] = field(default_factory=dict)
    errors: Mapping[int, float] = field(default_factory=dict)
    level: bool = False

    @property
    def even(self) -> bool:
        return self.level or any(scenario.even_routing for scenario in self.scenarios.values())


@dataclass(frozen=True)
class Outlook:
    """Means over the requests of all replicas."""

    e2e_s: float
    ttft_s: float
    slot_wait_s: float


def as_arrived(workload: Workload) -> Workload:
    """For one replica of several. Its requests came when they did, not when one of its ended."""
    return replace(workload, stages=tuple(Stage(None, 1.0) for _ in workload.stages))


class FleetReplay:
    """A replica without a timeline is taken to be like the one that served most. So is one that
    served few and is to get more, if both are `sound`: its own steps say little of larger batches.

    `shared` is false for an only replica. Unless all are `whole`, requests arrive as they did.
    """

    def __init__(
        self,
        timelines: Sequence[RequestTimeline | None],
        workload: Workload,
        *,
        shared: bool,
        whole: bool,
        sound: Collection[int],
    ) -> None:
        self._sound = sound
        self._timelines, self._stages = timelines, workload.stages
        self._workload = as_arrived(workload) if shared else workload
        self._shared, self._whole = shared, whole
        self._routings = [_routing(timelines, number) for number in range(len(workload.stages))]
        self._replays: dict[tuple[int, Scenario], Floats] = {}

    def outlook(self, plan: Plan) -> Outlook:
        weights = [routing.requests.sum() for routing in self._routings]
        totals = sum(w * self._stage(number, plan) for number, w in enumerate(weights) if w)
        return Outlook(*(np.asarray(totals) / sum(weights)).tolist())

    def _stage(self, number: int, plan: Plan) -> Floats:
        routing, stage = self._routings[number], self._stages[number]
        got = routing.requests / routing.requests.sum()
        shares = np.full(len(got), 1 / len(got)) if plan.even else got
        used = np.flatnonzero(shares).tolist()
        most, few = int(got.argmax()), got < shares / 2
        like = [
            most if not got[place] or (few[place] and {place, most} <= {*self._sound}) else place
            for place in used
        ]
        shares = shares[used]
        if not (stage.closed_loop and self._shared and self._whole):
            shifts = [Shift(number, rate_factor=shares[n] / got[p]) for n, p in enumerate(like)]
            each_s = [self._replica(p, plan, s) for p, s in zip(like, shifts, strict=True)]
            return np.asarray(shares @ np.array(each_s))
        # Each stream is in one replica at a time, and stays longest in the slowest.
        held = self._in_flight(number)
        streams = held.sum() * shares if plan.even else held[used]
        settled = plan.level or (routing.follows_load and not plan.even)
        for _ in range(1 if settled else _ROUNDS):
            times_s = np.array(
                [self._at(p, plan, number, n) for p, n in zip(like, streams, strict=True)]
            )
            if settled:
                shares = streams / times_s[:, 0] / (streams / times_s[:, 0]).sum()
            streams = held.sum() * shares * times_s[:, 0] / (shares @ times_s[:, 0])
        return np.asarray(shares @ times_s)

    def _in_flight(self, number: int) -> Floats:
        """On average, while the stage ran. Think time and unplaced requests lower it."""
        spans_s = np.array([_span_s(timeline, number) for timeline in self._timelines])
        during_s = np.nanmax(spans_s[:, 1]) - np.nanmin(spans_s[:, 0])
        return ratio(self._routings[number].seconds, during_s)

    def _at(self, place: int, plan: Plan, number: int, streams: float) -> Floats:
        """Between the two nearest of a few whole numbers of streams."""
        streams = max(streams, 1.0)
        step = 2 ** max(math.floor(math.log2(streams)) - 1, 0)
        below = int(streams // step * step)
        low, high = (self._replica(place, plan, Shift(number, n)) for n in (below, below + step))
        return np.asarray(low + (high - low) * (streams - below) / step)

    def _replica(self, place: int, plan: Plan, shift: Shift) -> Floats:
        scenario = dataclasses.replace(
            plan.scenarios.get(place, Scenario()), shift=shift, even_routing=False
        )
        timeline = self._timelines[place]
        if (place, scenario) not in self._replays:
            assert timeline
            played = replay(timeline, self._workload, scenario)
            self._replays[place, scenario] = np.array(
                [played.e2e_s, played.ttft_s, played.slot_wait_s]
            )
        times_s: Floats = self._replays[place, scenario] * plan.errors.get(place, 1.0)
        return times_s.clip(min=1e-6)


def _routing(timelines: Sequence[RequestTimeline | None], number: int) -> Routing:
    requests, seconds = np.zeros((2, len(timelines)))
    for place, timeline in enumerate(timelines):
        if timeline:
            every = timeline.requests
            own = every.where(every.ok & (every.stage == number))
            requests[place], seconds[place] = len(own), (own.last_s - own.sent_s).sum()
    return Routing(requests, seconds)


def _span_s(timeline: RequestTimeline | None, number: int) -> tuple[float, float]:
    own = timeline.requests.where(timeline.requests.stage == number) if timeline else None
    return own.span_s if own else (math.nan, math.nan)
