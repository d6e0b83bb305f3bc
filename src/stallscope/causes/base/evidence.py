"""What a detector is given. Its annotation says which kind it takes; a subclass will do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from stallscope.causes.base.candidate import Candidate
from stallscope.engines.engine import Advice
from stallscope.run.reader import Run
from stallscope.run.startup import LogFacts, Setting
from stallscope.signals.gpus import GpuNeighbours
from stallscope.signals.metrics import Metrics
from stallscope.signals.rate_limits import RateLimits
from stallscope.signals.requests import Requests
from stallscope.timeline.costs.account import Account
from stallscope.timeline.gauges.timeline import GaugeTimeline
from stallscope.timeline.history.change import Change
from stallscope.timeline.replicas.affinity import Affinity
from stallscope.timeline.replicas.replicas import Replica
from stallscope.timeline.replicas.routing import Routing
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.sources.counters import CounterTimeline
from stallscope.timeline.sources.history import PeriodTimeline
from stallscope.timeline.sources.logs import LogTimeline
from stallscope.timeline.state import UNATTRIBUTED, State
from stallscope.timeline.steps.probed import ProbedSteps
from stallscope.timeline.thread_states import thread_total
from stallscope.timeline.timeline import Timeline
from stallscope.timeline.waste.find import Waste
from stallscope.whatif.replay import Replayed
from stallscope.whatif.requests import RequestReplay
from stallscope.whatif.scenario import Scenario, together


@dataclass(frozen=True)
class Evidence:
    """Of one engine, from any source. `settings` are those that may slow it."""

    timeline: Timeline
    advice: Advice
    settings: tuple[Setting, ...]


@dataclass(frozen=True)
class SavedEvidence(Evidence):
    timeline: CounterTimeline


@dataclass(frozen=True)
class LogEvidence(Evidence):
    """Of a log, or of a benchmark's result."""

    timeline: LogTimeline


@dataclass(frozen=True)
class HistoryEvidence(Evidence):
    """Of one period of a replica. `restart` names one with which the period began."""

    timeline: PeriodTimeline
    restart: str | None = None

    def change_with(self, *states: State) -> Change | None:
        """How the period differs from normal ones, if it lost time to those states."""
        return self.timeline.change if self.timeline.share(*states) else None


@dataclass(frozen=True)
class LiveEvidence(Evidence):
    """Of an engine that was recorded, under a load or in a watch."""

    run: Run
    metrics: Metrics
    gpu_neighbours: GpuNeighbours
    # None unless the timeline is the probe's.
    probed: ProbedSteps | None
    waste: Waste

    @property
    def requests(self) -> Requests | None:
        return None

    def counted(self, *columns: str) -> float:
        """What the engine's busiest threads added to these columns of `thread_states`."""
        tids = (
            {thread.tid for thread in self.timeline.host.hot_threads} if self.timeline.host else ()
        )
        return float(thread_total(self.run, tids, *columns).between(*self.timeline.edges[[0, -1]]))


@dataclass(frozen=True)
class WatchEvidence(LiveEvidence):
    timeline: GaugeTimeline


@dataclass(frozen=True)
class LoadEvidence(LiveEvidence):
    """`load` has the answered requests of every replica."""

    timeline: RequestTimeline
    replay: RequestReplay
    load: Requests
    account: Account

    @property
    def requests(self) -> Requests:
        return self.timeline.requests

    def without(self, causes: Sequence[Candidate], *states: State) -> Replayed:
        """The replay without those causes and states, and without the losses that have no cause."""
        removed = Scenario(UNATTRIBUTED.union(states))
        return self.replay.replayed(together([removed, *(one.scenario for one in causes)]))


@dataclass(frozen=True)
class ReplicaEvidence:
    """One replica beside the usual one. `found` has the causes that it was given so far."""

    replica: Replica
    timeline: RequestTimeline
    found: Sequence[Candidate]
    usual_round_trip_s: float


@dataclass(frozen=True)
class SpeedEvidence:
    """Its steps take `slowness` times the usual replica's, net of the `known_s` of its `total_s`.

    Its weight allows for `allowance` times. Its host took `on_host_s`.
    """

    slowness: float
    allowance: float
    total_s: float
    on_host_s: float
    known_s: float
    saw_host: bool
    saw_metrics: bool = True


@dataclass(frozen=True)
class AffinityEvidence:
    """The prefill of what a cache missed took `lost_s` of the load's `total_s`."""

    affinity: Affinity
    lost_s: float
    total_s: float


@dataclass(frozen=True)
class RouterEvidence:
    """`speedup_if_even` replays the load of `total_s` with the same share for each replica."""

    routing: Routing
    replicas: Sequence[str]
    step_slowness: Mapping[int, float | None]
    total_s: float
    speedup_if_even: Callable[[], float]


@dataclass(frozen=True)
class RateLimitEvidence:
    limits: RateLimits
    advice: Advice


@dataclass(frozen=True)
class StartupEvidence:
    log: LogFacts
    advice: Advice
