"""The API server before an engine: it takes requests in, and passes the steps' tokens on."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from heapq import heappop

from stallscope.whatif.jobs import Job, Served, StepTimes, streaming_delay_s

BURST_S = 0.02

# Of the delay that streaming causes a request, the part in which no other request is taken in.
_SERIAL_SHARE = 0.03
_QUIET_TURN_S = 0.001

# The time at which a request reaches the server, and its number.
Inbox = list[tuple[float, int]]


class ApiServer:
    """`firsts` and `lasts` are the requests whose first and last tokens the latest step made."""

    def __init__(
        self,
        jobs: Sequence[Job],
        times: StepTimes,
        inbox: Inbox,
        served: Served,
        ended: Callable[[int, float], None] | None,
    ) -> None:
        self._jobs, self._times, self._inbox = jobs, times, inbox
        self._served, self._ended = served, ended
        self._busy_batch = _QUIET_TURN_S / times.streaming_s if times.streaming_s else math.inf
        self.firsts: list[int] = []
        self.lasts: list[int] = []
        # When it will have taken in the requests so far, and passed on the tokens so far.
        self._taken_s = self.passed_s = -math.inf

    def take_in(self, now_s: float, batch: float, step_s: float, waiting: deque[int]) -> None:
        inbox, times, delay_s = self._inbox, self._times, 0.0
        if batch > self._busy_batch:
            delay_s = streaming_delay_s(times.turns, times.streaming_s * batch, step_s)
        while inbox and inbox[0][0] <= now_s:
            at_s, index = heappop(inbox)
            own_s = times.request_s + times.tokenizing_s * self._jobs[index].prompt_tokens
            self._taken_s = max(at_s, self._taken_s) + own_s + delay_s * _SERIAL_SHARE
            self._served.arrived_s[index] = self._taken_s + delay_s + times.quiet_delay_s * batch
            self.passed_s += 2 * times.request_s * (self.passed_s > now_s)
            waiting.append(index)

    def hand_over(self) -> None:
        while self.firsts:
            self._served.first_s[self.firsts.pop()] = self.passed_s
        for index in self.lasts:
            self._served.last_s[index] = self.passed_s
            if self._ended:
                self._ended(index, self.passed_s)
        self.lasts.clear()

    def wake_s(self) -> float:
        """Which of a burst make an idle engine's first step is a race; the recording decides it."""
        (ready_s, index), times = self._inbox[0], self._times
        burst = self._burst()
        if times.request_s:
            self._taken_s = max(self._taken_s, ready_s + times.request_s * (len(burst) - 1))
        return burst[: self._jobs[index].batched_together][-1][0]

    def _burst(self) -> Inbox:
        inbox, burst, places = self._inbox, [], [0]
        for place in places:
            if place < len(inbox) and inbox[place][0] <= inbox[0][0] + BURST_S:
                burst.append(inbox[place])
                places += [2 * place + 1, 2 * place + 2]
        return sorted(burst)
