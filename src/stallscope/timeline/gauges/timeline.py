"""The timeline of a server's own traffic, in which only the number of requests counts."""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

import numpy as np

from stallscope.signals.series import Flags, Floats
from stallscope.timeline.gauges.concurrency import Concurrency
from stallscope.timeline.state import ENGINE_STATES, State
from stallscope.timeline.stepcost import StepCost
from stallscope.timeline.timeline import Timeline


class Basis(StrEnum):
    """The time that a watch divides up."""

    REQUESTS = "request time"
    # Of a server that does not say how many requests it holds.
    BUSY = "the busy time"
    JOB = "the job's time"
    # Of a history in which something happened.
    INCIDENTS = "request time in incidents"


@dataclass(frozen=True)
class LongPrefills:
    """In each slice, so many running requests were `stalled` by the prefill of a long prompt.

    `own_s` is the time of the requests with those prompts, if they are a part of the traffic.
    """

    tokens: float
    stalled: Floats
    own_s: float = 0.0


@dataclass(frozen=True)
class Queues:
    """Why the waiting requests of each slice waited. `slots` is the limit, as far as it is
    known."""

    for_slot: Flags
    for_kv: Flags
    slots: int | None


@dataclass(frozen=True, kw_only=True)
class GaugeTimeline(Timeline):
    """`running` and `waiting` are means over each slice's busy time. Without a `concurrency`, one
    request is taken to run. Without the probe, short prefills count as decode.
    """

    basis: Basis
    running: Floats
    waiting: Floats
    concurrency: Concurrency | None
    queues: Queues
    # None if too few steps were seen to tell.
    long_prefills: LongPrefills | None
    # Where the probe or the prompts show what a larger batch costs.
    step_cost: StepCost | None = None
    # Request-seconds in the API server.
    frontend_s: dict[State, Floats] = field(default_factory=dict)

    @property
    def held(self) -> Floats:
        return self.running + self.waiting

    @property
    def work_s(self) -> Floats:
        return self.seconds[State.DECODE] + self.seconds[State.PREFILL]

    @property
    def losses(self) -> list[State]:
        """The states in which the engine did not do that ordinary work."""
        others = (state for state in ENGINE_STATES if state not in (State.DECODE, State.PREFILL))
        return [state for state in others if self.seconds[state].any()]

    @property
    def asleep_s(self) -> float:
        """A job that waits for input takes that time too. A server without requests does not."""
        return float((np.diff(self.edges) - self.busy_s).sum()) if self.basis is Basis.JOB else 0.0

    @cached_property
    def request_s(self) -> Floats:
        """In each slice."""
        return sum(self.frontend_s.values(), self.held * self.busy_s)

    @property
    def total_s(self) -> float:
        return float(self.request_s.sum()) + self.asleep_s

    def lost_s(self, state: State) -> Floats:
        prefill_s, queues, long = self.seconds[State.LONG_PREFILL], self.queues, self.long_prefills
        # If long prompts are the traffic itself, their prefill holds a slot like any other work.
        ordinary = not (long and long.own_s)
        match state:
            case State.WAITING | State.PREEMPTED:
                why = queues.for_slot if state is State.WAITING else queues.for_kv
                return self.waiting * why * (self.work_s + prefill_s * ordinary)
            case State.LONG_PREFILL:
                queued = self.waiting * ~((queues.for_slot | queues.for_kv) & ordinary)
                return ((long.stalled if long else 0.0) + queued) * prefill_s
        return self.held * self.seconds.get(state, 0.0) + self.in_frontend_s(state)

    def in_frontend_s(self, state: State) -> Floats:
        return self.frontend_s.get(state, np.zeros_like(self.busy_s))
