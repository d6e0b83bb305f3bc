"""What a cause's detector returns. The ranking decides whether it is a finding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from stallscope.run.experiment import Change as SettingChange
from stallscope.run.startup import Setting
from stallscope.timeline.assumptions import Assumption
from stallscope.timeline.state import QUEUES
from stallscope.whatif.gains import Gain, Savings
from stallscope.whatif.graph.replay import Change
from stallscope.whatif.scenario import Scenario

NOTICEABLE_SHARE = 0.10
# For a loss that falls on a few requests, or into a few stalls.
LEAST_SHARE = 0.03


@dataclass(frozen=True)
class GraphFix:
    """A change to a trace's graph. Fixes refer to each other by `name`, as the what-ifs show it.

    Where two would recover the same time, that of the lower `precedence` has it.
    """

    name: str
    precedence: int
    change: Change = field(default_factory=Change)
    # The fix that cannot be made before this one.
    unblocks: str | None = None
    # An earlier fix whose loss is only a symptom of this one's.
    explains: str | None = None
    # An earlier fix that recovers the same time in another way.
    alternative_to: str | None = None
    # Slow kernels hide its loss, and it hides what faster ones would gain.
    hidden_by_kernels: bool = False


@dataclass(frozen=True)
class Candidate:
    evidence: str = ""
    advice: str = ""
    # Why it is no finding, if it is none. None if what was seen cannot rule it out.
    ruled_out_reason: str | None = None
    # The request, process or setting behind it, where one is known.
    culprit: str | None = None
    # Said unless it is a finding: what may cost time, though no loss could be timed.
    warning: str | None = None
    # Why it can be neither a finding nor ruled out.
    undecided: str | None = None
    # Widens the interval by what the replay cannot know about this cause.
    uncertainty: Callable[[Gain], Gain] = lambda gain: gain
    # For a cause that a slowed engine can bring about: the share of request time that it would
    # still take without the given ones.
    share_left: Callable[[Sequence["Candidate"]], float] | None = None
    least_share: float = NOTICEABLE_SHARE
    assumed: tuple[Assumption, ...] = ()
    # Those of the server's settings that can cause this loss.
    settings: tuple[Setting, ...] = ()
    # Each undoes one suspected flag or variable, the likeliest first.
    changes: tuple[SettingChange, ...] = ()
    # What leaving it out of the requests gained, where that was tried.
    measured_speedup: float | None = None

    # For a timeline, `Cause` fills these in from its states.
    cause: str = ""
    lost_s: float = 0.0
    scenario: Scenario = field(default_factory=Scenario)
    # In place of a scenario: for a trace, and where only sums of seconds are known.
    graph_fix: GraphFix | None = None
    savings: Savings | None = None
    # The loss is one rank's, of an engine that has several.
    on_straggler: bool = False

    @property
    def is_queue(self) -> bool:
        return bool(self.scenario.removed & QUEUES)
