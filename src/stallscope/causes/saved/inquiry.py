"""All that is known of a window in which requests finished, and its budget."""

from dataclasses import dataclass

from stallscope.analysis.budget import BudgetLine, Phase, State
from stallscope.analysis.saved.gaps import Gaps, read_gaps
from stallscope.analysis.saved.window import Window
from stallscope.engines.engine import Advice


@dataclass(frozen=True)
class Inquiry:
    window: Window
    phases: dict[Phase, float]
    gaps: Gaps | None
    advice: Advice

    @property
    def total_s(self) -> float:
        return sum(self.phases.values())

    @property
    def queue_s(self) -> float:
        return self.phases.get(Phase.QUEUE, 0.0)

    @property
    def stalled_s(self) -> float:
        return self.gaps.stalled_s.likely if self.gaps else 0.0


def open_inquiry(window: Window, phases: dict[Phase, float], advice: Advice) -> Inquiry:
    gaps = read_gaps(window, phases[Phase.PREFILL], phases[Phase.DECODE])
    return Inquiry(window, phases, gaps, advice)


def draw_up(inquiry: Inquiry) -> tuple[BudgetLine, ...]:
    lines = {
        (phase, State.TRANSIT if phase is Phase.OUTSIDE else State.COMPUTING): seconds
        for phase, seconds in inquiry.phases.items()
    }
    if gaps := inquiry.gaps:
        stalled = State.OTHER_PREFILL if gaps.prompts else State.UNEXPLAINED
        for state, lost_s in ((State.PREEMPTED, gaps.preempted_s), (stalled, gaps.stalled_s)):
            lines[Phase.DECODE, state] = lost_s.likely
            lines[Phase.DECODE, State.COMPUTING] -= lost_s.likely
    return tuple(BudgetLine(*key, seconds) for key, seconds in lines.items() if seconds > 1e-6)
