"""All that is known of a window in which requests finished, and its budget."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from stallscope.engines.engine import Advice, Signal
from stallscope.engines.labels import engine_title
from stallscope.signals.pages.window import Window
from stallscope.timeline.budget import BudgetLine, Phase, State
from stallscope.timeline.counters.gaps import Gaps, read_gaps
from stallscope.timeline.counters.phases import Split, split_time

_STATES = {Phase.OUTSIDE: State.TRANSIT, Phase.QUEUE: State.WAITING}


@dataclass(frozen=True)
class Inquiry:
    """`engine` is the name of one of several."""

    window: Window
    split: Split
    gaps: Gaps | None
    advice: Advice
    engine: str | None = None

    @property
    def phases(self) -> dict[Phase, float]:
        return self.split.phases

    @property
    def total_s(self) -> float:
        return sum(self.phases.values())

    @property
    def queue_s(self) -> float:
        """For a slot or for room in the cache."""
        return max(self.phases.get(Phase.QUEUE, 0.0) - self.split.deferred_s, 0)

    @property
    def untimed_s(self) -> float:
        return sum(self.split.unexplained.values())

    @property
    def stalled_s(self) -> float:
        return self.gaps.stalled_s.likely if self.gaps else 0.0


def open_inquiries(window: Window, advice: Advice) -> list[Inquiry]:
    """One for each engine, if each times its own requests. Else one for all, or none."""
    apart = [_open(own, advice, engine_title(label)) for label, own in window.engines.items()]
    return list(filter(None, apart if any(apart) else [_open(window, advice, None)]))


def _open(window: Window, advice: Advice, engine: str | None) -> Inquiry | None:
    if (split := split_time(window)) is None:
        return None
    gaps = read_gaps(window, split.prefill_s, split.phases[Phase.DECODE])
    return Inquiry(window, split, gaps, advice, engine)


def draw_up(inquiries: Sequence[Inquiry]) -> tuple[BudgetLine, ...]:
    lines: dict[tuple[Phase, State], float] = defaultdict(float)
    for inquiry in inquiries:
        for phase, seconds in inquiry.phases.items():
            lines[phase, _STATES.get(phase, State.COMPUTING)] += seconds
        for phase, state, seconds in _set_apart(inquiry):
            lines[phase, state] += seconds
            lines[phase, _STATES.get(phase, State.COMPUTING)] -= seconds
    return tuple(BudgetLine(*key, seconds) for key, seconds in lines.items() if seconds > 1e-6)


def _set_apart(inquiry: Inquiry) -> list[tuple[Phase, State, float]]:
    parts = [(phase, State.UNEXPLAINED, s) for phase, s in inquiry.split.unexplained.items()]
    if gaps := inquiry.gaps:
        stalled = State.OTHER_PREFILL if gaps.prompts else State.UNEXPLAINED
        parts.append((Phase.DECODE, State.PREEMPTED, gaps.preempted_s.likely))
        parts.append((Phase.DECODE, stalled, gaps.stalled_s.likely))
    elif inquiry.window.gained(Signal.PREEMPTIONS):
        # Nothing tells the time that preempted requests sat out from their decoding.
        parts.append((Phase.DECODE, State.UNEXPLAINED, inquiry.phases[Phase.DECODE]))
    return parts
