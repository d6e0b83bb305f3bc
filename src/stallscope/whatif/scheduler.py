"""A continuous-batching scheduler that plays one stage's requests again."""

import heapq
import math
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

_BURST_S = 0.02


class Job(msgspec.Struct, frozen=True):
    """One request. `lag_steps` pass between getting a slot and the step of its first token."""

    scheduled_s: float
    # After the end of the request that made room for it in the client.
    turnaround_s: float
    transit_s: float
    prefill_s: float
    decode_steps: int
    lag_steps: int = 0
    prefilled_elsewhere: bool = False
    # How many requests the engine took together in its first prefill after this one arrived.
    batched_together: int = 1
    sequences: float = 1
    # From the last step until the client has the token.
    return_s: float = 0.0
    # Of `transit_s`, what it was late in the client; and how long a buffer held its first token.
    late_s: float = 0.0
    buffered_s: float = 0.0


class Served(msgspec.Struct):
    scheduled_s: float
    arrived_s: float
    first_s: float = math.nan
    last_s: float = math.nan


@dataclass(frozen=True)
class Pace:
    """The recorded step times: the engine took `time_s[i]` to get through `work_s[i]` of work.

    Both start at zero and rise strictly. Past the end, the mean pace holds.
    """

    work_s: Sequence[float]
    time_s: Sequence[float]

    def time_at(self, work_s: float) -> float:
        return _follow(self.work_s, self.time_s, work_s)

    def work_at(self, time_s: float) -> float:
        return _follow(self.time_s, self.work_s, time_s)


@dataclass(frozen=True)
class Setup:
    """A step of n sequences is `base_s + n * slope_s` of work, plus any prefill in it.

    One with a prefill is at least `prefill_floor_s`, and decodes only with `mixed_steps`.
    """

    closed_loop: bool
    in_flight: int
    slots: int
    base_s: float
    slope_s: float
    prefill_floor_s: float = 0.0
    mixed_steps: bool = True


class Scheduler:
    """Jobs are in the order sent. After `play`, `served` has their times."""

    def __init__(self, jobs: Sequence[Job], setup: Setup, pace: Pace) -> None:
        self.served: list[Served] = []
        self.work_s = 0.0
        self._jobs, self._setup, self._pace = jobs, setup, pace
        self._now_s = -math.inf
        self._step, self._batch = 0, 0.0
        self._elsewhere_free_s = -math.inf
        self._in_transit: list[tuple[float, int]] = []
        self._waiting: deque[int] = deque()
        self._starting: list[tuple[int, int]] = []
        self._decoding: list[tuple[int, int]] = []

    def play(self) -> None:
        for _ in range(min(self._setup.in_flight, len(self._jobs))):
            self._send(may_send_s=None)
        while self._in_transit or self._waiting or self._starting or self._decoding:
            if not (self._waiting or self._starting or self._decoding):
                self._now_s = max(self._now_s, self._wake_s())
            self._admit()
            self._advance()

    def _send(self, may_send_s: float | None) -> None:
        index = len(self.served)
        if index == len(self._jobs):
            return
        job = self._jobs[index]
        scheduled_s = sent_s = job.scheduled_s
        if may_send_s is not None and self._setup.closed_loop:
            scheduled_s = sent_s = may_send_s + job.turnaround_s
        elif may_send_s is not None:
            sent_s = max(scheduled_s, may_send_s)
        arrived_s = sent_s + job.transit_s
        if job.prefilled_elsewhere:
            mean_pace = self._pace.time_s[-1] / self._pace.work_s[-1]
            arrived_s = max(arrived_s, self._elsewhere_free_s) + job.prefill_s * mean_pace
            self._elsewhere_free_s = arrived_s
        self.served.append(Served(scheduled_s, arrived_s))
        heapq.heappush(self._in_transit, (arrived_s, index))

    def _wake_s(self) -> float:
        """Which of a burst make an idle engine's first step is a race; the recording decides it."""
        first_s, index = self._in_transit[0]
        together = self._jobs[index].batched_together
        burst = heapq.nsmallest(together, self._in_transit) if together > 1 else []
        return max((at_s for at_s, _ in burst if at_s <= first_s + _BURST_S), default=first_s)

    def _has_free_slot(self) -> bool:
        return len(self._starting) + len(self._decoding) < self._setup.slots

    def _admit(self) -> None:
        while self._in_transit and self._in_transit[0][0] <= self._now_s:
            self._waiting.append(heapq.heappop(self._in_transit)[1])
        while self._waiting and self._has_free_slot():
            index = self._waiting.popleft()
            heapq.heappush(self._starting, (self._step + self._jobs[index].lag_steps, index))

    def _advance(self) -> None:
        """Run one step with prefill in it, or all decode steps up to the next change."""
        batch = self._batch
        step_s = self._setup.base_s + batch * self._setup.slope_s if self._decoding else 0.0
        if not self._decoding:
            self._step = max(self._step, self._starting[0][0])
        prefilled = _pop_due(self._starting, self._step)
        steps = int(self._setup.mixed_steps) if prefilled else self._steps_until_change(step_s)
        jobs = [self._jobs[index] for index in prefilled]
        prefills_s = [job.prefill_s for job in jobs if not job.prefilled_elsewhere]
        floor_s = self._setup.prefill_floor_s if prefills_s else 0.0
        work_s = max(steps * step_s + sum(prefills_s), floor_s)
        self._now_s += self._pace.time_at(self.work_s + work_s) - self._pace.time_at(self.work_s)
        self.work_s += work_s
        self._step += steps
        for index, job in zip(prefilled, jobs, strict=True):
            self.served[index].first_s = self._now_s
            self._batch += job.sequences
            heapq.heappush(self._decoding, (self._step + job.decode_steps, index))
        for index in _pop_due(self._decoding, self._step):
            self.served[index].last_s = self._now_s
            self._batch -= self._jobs[index].sequences
            self._send(may_send_s=self._now_s + self._jobs[index].return_s)

    def _steps_until_change(self, step_s: float) -> int:
        steps = min(queue[0][0] for queue in (self._decoding, self._starting) if queue) - self._step
        if self._in_transit and self._has_free_slot() and step_s > 0:
            time_s = self._pace.time_at(self.work_s) + self._in_transit[0][0] - self._now_s
            until_arrival = (self._pace.work_at(time_s) - self.work_s) / step_s
            steps = max(math.ceil(min(steps, until_arrival)), 1)
        return steps


def _pop_due(queue: list[tuple[int, int]], step: int) -> list[int]:
    due = []
    while queue and queue[0][0] <= step:
        due.append(heapq.heappop(queue)[1])
    return due


def _follow(xs: Sequence[float], ys: Sequence[float], x: float) -> float:
    if x >= xs[-1]:
        return x * ys[-1] / xs[-1]
    at = max(bisect_right(xs, x), 1)
    return ys[at - 1] + (x - xs[at - 1]) * (ys[at] - ys[at - 1]) / (xs[at] - xs[at - 1])
