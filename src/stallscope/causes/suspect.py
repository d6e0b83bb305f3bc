"""What a cause is given to look at, and what it reports back."""

from collections.abc import Callable
from dataclasses import dataclass

from stallscope.engines.engine import Advice
from stallscope.run.reader import Run
from stallscope.signals.gpus import GpuNeighbours
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.signals.series import Floats
from stallscope.timeline.budget import request_time_s
from stallscope.timeline.steps.probed import Inside
from stallscope.timeline.timeline import Timeline
from stallscope.timeline.waste.find import Waste
from stallscope.whatif.gains import Gain, Predictor
from stallscope.whatif.replay import Fix


@dataclass(frozen=True)
class Case:
    run: Run
    timeline: Timeline
    metrics: Metrics
    predictor: Predictor
    advice: Advice
    gpu_neighbours: GpuNeighbours
    # None unless the timeline is the probe's.
    inside: Inside | None
    waste: Waste
    # The answered requests of every replica.
    load: Requests

    @property
    def span_s(self) -> tuple[float, float]:
        return self.timeline.requests.span_s

    def share(self, lost_s: Floats) -> float:
        return float(lost_s.sum() / request_time_s(self.timeline).sum())


@dataclass(frozen=True)
class Suspect:
    """A cause that could be looked for. The ranking decides whether it is a finding.

    `lost_s` has the seconds of each request that succeeded, and no second is in two suspects.
    """

    cause: str
    fix: Fix
    lost_s: Floats
    evidence: str
    advice: str
    # Why it is no finding, if it is none. None if that cannot be told from what was seen.
    alibi: str | None
    # Widens the interval by what the replay cannot know about this cause.
    doubt: Callable[[Gain], Gain] = lambda gain: gain
    # For a cause that a slowed engine can bring about: the share of request time that it would
    # still take once the given fixes are made.
    share_left: Callable[[Fix], float] | None = None
    # The request, process or setting behind it, where one is known.
    culprit: str | None = None
