"""The timeline of a load, in which each request's own times are known."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from stallscope.signals.requests import Requests
from stallscope.signals.series import Flags, Floats, Intervals, Ints, Total
from stallscope.timeline.admission import Admission
from stallscope.timeline.progress import Progress
from stallscope.timeline.state import WORK, State
from stallscope.timeline.stepcost import StepCost
from stallscope.timeline.timeline import Timeline
from stallscope.timeline.traffic import Traffic

# A timer and a connection take this long on any client.
_USUAL_SEND_DELAY_S = 0.002
# A preempted request's time behind a long prefill is that prefill's.
_WHILE_PREEMPTED = (State.DECODE, State.PREFILL, State.OTHER_CLIENT_DECODE)


@dataclass(frozen=True)
class RequestIntervals(Intervals):
    """Any number for each request. `owner` is the request's place in the timeline."""

    owner: Ints

    def per_request(self, total: Total, requests: int) -> Floats:
        return np.bincount(self.owner, self.of(total), requests).astype(float)


@dataclass(frozen=True)
class RequestTimes:
    """Each request's time in the engine, after its admission.

    It got room in the KV cache at `kv_ready_s`, its first token was made at `first_s`, and its last
    one left at `left_s`. It took `sequences` places in each of `decode_steps`.
    """

    kv_ready_s: Floats
    first_s: Floats
    left_s: Floats
    decode_steps: Floats
    sequences: Floats
    preempted: RequestIntervals
    # Seconds in the API server on the way in, and on the way out.
    frontend_s: dict[State, tuple[Floats, Floats]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RequestTimeline(Timeline):
    """The engine is busy while it has a request of ours.

    `requests` are those of the load that got a token; `prefill_s` and `long_prompt` go with them.
    """

    requests: Requests
    admission: Admission
    times: RequestTimes
    prefill_s: Floats
    long_prompt: Flags
    progress: Progress
    step_cost: StepCost
    # What the replay's scheduler charges for our prompts in each slice.
    prefill_work_s: Floats
    # Other clients' sequences in our batches, on average.
    others_in_batch: float
    # Whether it is the length of their prompts that sets other clients apart from our load.
    others_are_long: bool
    traffic: Traffic
    # What a step with a prompt in it takes the host, however few its tokens.
    prefill_floor_s: float = 0.0
    # Whether sequences go on decoding in a step with a prefill.
    mixed_steps: bool = True
    # Of the ordinary work in each slice, the share in which the device waited for the host.
    host_work_share: Floats | float = 0.0
    # For each request: how long a buffer held its first token, and the part of `prefill_s` that a
    # cache could have spared it.
    buffered_s: Floats | float = 0.0
    cacheable_s: Floats | float = 0.0

    # The arrays below have a value for each request that succeeded.

    @cached_property
    def request_s(self) -> Floats:
        return (self.requests.last_s - self.requests.scheduled_s)[self.requests.ok]

    @property
    def total_s(self) -> float:
        return float(self.request_s.sum())

    @property
    def span_s(self) -> tuple[float, float]:
        return self.requests.span_s

    @property
    def others_are_choices(self) -> bool:
        """Whether what holds slots besides our requests is only their further choices."""
        return bool(self.traffic.alone and (self.requests.choices > 1).any())

    @property
    def unbuffered_s(self) -> Floats:
        """When a buffer passed the first token on, or the engine was through with the request."""
        return np.minimum(self.times.first_s + self.buffered_s, self.times.left_s)

    def lost_s(self, state: State) -> Floats:
        requests, admission, times = self.requests, self.admission, self.times
        match state:
            case State.UNSENT:
                late_s = requests.sent_s - requests.scheduled_s - _USUAL_SEND_DELAY_S
                return late_s[requests.ok].clip(min=0)
            case State.CAPPED:
                return self.behind_work_s(admission.arrived_s, admission.past_cap_s)
            case State.BUFFERED:
                return self.while_buffered_s(np.sum([self.seconds[s] for s in WORK], axis=0))
            case State.WAITING:
                queued_s = self.behind_work_s(admission.past_cap_s, admission.slot_s)
                return queued_s + self.queued_behind_short_prompts_s
            case State.PREEMPTED:
                work_s = np.sum([self.seconds[work] for work in _WHILE_PREEMPTED], axis=0)
                queued_s = self.behind_work_s(admission.slot_s, times.kv_ready_s)
                return queued_s + self.while_preempted_s(work_s)
            case State.OTHER_CLIENT_PREFILL:
                return self.spent_s(state) - self.queued_behind_short_prompts_s
            case State.LONG_PREFILL:
                return self.spent_s(state, (times.first_s, times.left_s))
        return self.in_frontend_s(state) + (self.spent_s(state) if state in self.seconds else 0.0)

    @property
    def queued_behind_short_prompts_s(self) -> Floats:
        """Another client's prefill holds a slot like any other work, unless its prompt is long."""
        queued = self.admission.past_cap_s, self.admission.slot_s
        return self.spent_s(State.OTHER_CLIENT_PREFILL, queued) * (not self.others_are_long)

    def spent_s(self, state: State, between: tuple[Floats, Floats] | None = None) -> Floats:
        """What the engine spent in a state: by default, while it had the request."""
        starts_s, ends_s = between or (self.admission.arrived_s, self.times.left_s)
        total, ok = Total.of_slices(self.edges, self.seconds[state]), self.requests.ok
        return total.between(starts_s[ok], ends_s[ok])

    def behind_work_s(self, starts_s: Floats, ends_s: Floats) -> Floats:
        """Time in which the engine itself was held up belongs to whatever held it up."""
        return np.asarray(np.sum([self.spent_s(s, (starts_s, ends_s)) for s in WORK], axis=0))

    def in_frontend_s(self, state: State) -> Floats:
        """On the way in and out together."""
        ways_s = self.times.frontend_s.get(state, np.zeros((2, len(self.requests))))
        return np.asarray(np.sum(ways_s, axis=0)[self.requests.ok])

    def while_preempted_s(self, amounts_s: Floats) -> Floats:
        """Of an amount for each slice."""
        total = Total.of_slices(self.edges, amounts_s)
        return self.times.preempted.per_request(total, len(self.requests))[self.requests.ok]

    def while_buffered_s(self, amounts_s: Floats) -> Floats:
        """Of an amount for each slice, while a buffer held the first token."""
        total = Total.of_slices(self.edges, amounts_s)
        held_s = total.between(self.times.first_s, self.unbuffered_s)[self.requests.ok]
        return (held_s - self.while_preempted_s(amounts_s)).clip(min=0)
