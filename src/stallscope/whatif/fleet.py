"""Replays the replicas together, since a fix on one changes how busy all of them are."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from stallscope.run.manifest import Stage, Workload
from stallscope.signals.series import Floats, ratio
from stallscope.timeline.replicas.routing import Routing
from stallscope.timeline.timeline import Timeline
from stallscope.whatif.replay import Fix, Shift, WhatIf, replay

_ROUNDS = 60


@dataclass(frozen=True)
class Mend:
    """What changes on one replica: a `fix`, its steps' `slowdown`, and time `spared` each request.

    `doubt` multiplies the result, to find an interval.
    """

    fix: Fix = Fix.NOTHING
    slowdown: float = 1.0
    spared_s: float = 0.0
    doubt: float = 1.0

    def __or__(self, other: "Mend") -> "Mend":
        return Mend(
            self.fix | other.fix,
            self.slowdown * other.slowdown,
            self.spared_s + other.spared_s,
            self.doubt * other.doubt,
        )


@dataclass(frozen=True)
class Plan:
    """Mends by the replica's place. With `even`, each gets the same share of the requests.

    With `level` too, it gets the same share of those in flight instead.
    """

    mends: Mapping[int, Mend]
    even: bool = False
    level: bool = False

    def __or__(self, other: "Plan") -> "Plan":
        places = {*self.mends, *other.mends}
        mends = {p: self.mends.get(p, Mend()) | other.mends.get(p, Mend()) for p in places}
        return Plan(mends, self.even or other.even, self.level or other.level)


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
    """A replica without a timeline is taken to be like the one that served most.

    `shared` is false for an only replica. Unless all are `whole`, requests arrive as they did.
    """

    def __init__(
        self, timelines: Sequence[Timeline | None], workload: Workload, *, shared: bool, whole: bool
    ) -> None:
        self._timelines, self._stages = timelines, workload.stages
        self._workload = as_arrived(workload) if shared else workload
        self._shared, self._whole = shared, whole
        self._routings = [_routing(timelines, number) for number in range(len(workload.stages))]
        self._replays: dict[tuple[int, WhatIf], Floats] = {}

    def outlook(self, plan: Plan) -> Outlook:
        weights = [routing.requests.sum() for routing in self._routings]
        totals = sum(w * self._stage(number, plan) for number, w in enumerate(weights) if w)
        return Outlook(*(np.asarray(totals) / sum(weights)).tolist())

    def _stage(self, number: int, plan: Plan) -> Floats:
        routing, stage = self._routings[number], self._stages[number]
        got = routing.requests / routing.requests.sum()
        shares = np.full(len(got), 1 / len(got)) if plan.even else got
        used = np.flatnonzero(shares).tolist()
        like = [place if got[place] else int(got.argmax()) for place in used]
        mends = [plan.mends.get(place, Mend()) for place in like]
        shares = shares[used]
        if not (stage.closed_loop and self._shared and self._whole):
            shifts = [
                Shift(number, rate_factor=s / got[p]) for s, p in zip(shares, like, strict=True)
            ]
            return np.asarray(shares @ np.array(list(map(self._replica, like, mends, shifts))))
        # Each stream is in one replica at a time, and stays longest in the slowest.
        held = self._in_flight(number)
        streams = held.sum() * shares if plan.even else held[used]
        settled = plan.level or (routing.follows_load and not plan.even)
        for _ in range(1 if settled else _ROUNDS):
            times_s = np.array(
                [self._at(p, m, number, n) for p, m, n in zip(like, mends, streams, strict=True)]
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

    def _at(self, place: int, mend: Mend, number: int, streams: float) -> Floats:
        """Between the two nearest of a few whole numbers of streams."""
        streams = max(streams, 1.0)
        step = 2 ** max(math.floor(math.log2(streams)) - 1, 0)
        below = int(streams // step * step)
        low, high = (self._replica(place, mend, Shift(number, n)) for n in (below, below + step))
        return np.asarray(low + (high - low) * (streams - below) / step)

    def _replica(self, place: int, mend: Mend, shift: Shift) -> Floats:
        what_if, timeline = WhatIf(mend.fix, mend.slowdown, shift=shift), self._timelines[place]
        if (place, what_if) not in self._replays:
            assert timeline
            played = replay(timeline, self._workload, what_if)
            self._replays[place, what_if] = np.array(
                [played.e2e_s, played.ttft_s, played.slot_wait_s]
            )
        spared_s = np.array([mend.spared_s, mend.spared_s, 0.0])
        times_s: Floats = (self._replays[place, what_if] - spared_s) * mend.doubt
        return times_s.clip(min=1e-6)


def _routing(timelines: Sequence[Timeline | None], number: int) -> Routing:
    requests, seconds = np.zeros((2, len(timelines)))
    for place, timeline in enumerate(timelines):
        if timeline:
            own = timeline.requests.where(
                timeline.requests.ok & (timeline.requests.stage == number)
            )
            requests[place], seconds[place] = len(own), (own.last_s - own.sent_s).sum()
    return Routing(requests, seconds)


def _span_s(timeline: Timeline | None, number: int) -> tuple[float, float]:
    own = timeline.requests.where(timeline.requests.stage == number) if timeline else None
    return own.span_s if own else (math.nan, math.nan)
