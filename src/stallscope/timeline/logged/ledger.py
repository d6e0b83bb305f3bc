"""The request-seconds of each row, by phase and state. Booking moves them, so they add up."""

import numpy as np

from stallscope.signals.series import Floats, ratio
from stallscope.timeline.budget import Phase
from stallscope.timeline.logged.work import Work
from stallscope.timeline.state import State


class Ledger:
    def __init__(self, work: Work) -> None:
        self._work = work
        self.lines: dict[tuple[Phase, State], Floats] = {
            (Phase.QUEUE, State.WAITING): work.queue_s,
            (Phase.PREFILL, State.COMPUTING): work.prefill_s,
            (Phase.DECODE, State.COMPUTING): work.decode_s,
            (Phase.RUNNING, State.COMPUTING): np.maximum(
                work.running_s - work.prefill_s - work.decode_s, 0
            ),
        }

    @property
    def decoding(self) -> Phase:
        return Phase.DECODE if self._work.decode_s.any() else Phase.RUNNING

    def add(self, phase: Phase, state: State, seconds: Floats) -> None:
        self.lines[phase, state] = self.lines.get((phase, state), 0.0) + seconds

    def take(self, phase: Phase, seconds: Floats) -> Floats:
        """Out of the phase's ordinary work or wait, as far as there is any left."""
        line = phase, State.WAITING if phase is Phase.QUEUE else State.COMPUTING
        taken_s = np.clip(seconds, 0, self.lines[line])
        self.lines[line] = self.lines[line] - taken_s
        return taken_s

    def book(self, phase: Phase, state: State, seconds: Floats) -> Floats:
        self.add(phase, state, taken_s := self.take(phase, seconds))
        return taken_s

    def book_with_queue(self, phase: Phase, state: State, seconds: Floats) -> None:
        """Those who wait lose the same part of their time as those who run."""
        share = ratio(self.book(phase, state, seconds), self._work.running_s)
        self.book(Phase.QUEUE, state, share * self._work.queue_s)

    def of(self, state: State) -> Floats:
        own = [seconds for (_, its), seconds in self.lines.items() if its is state]
        return np.asarray(np.sum([np.zeros_like(self._work.seconds), *own], axis=0))
