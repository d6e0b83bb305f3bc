"""`summary.json`: the sums over every segment so far. Its size does not grow with their number."""

from typing import Annotated, TypeVar

import msgspec

from stallscope.diagnosis.accounts import Account, Amount
from stallscope.diagnosis.watch.history import History
from stallscope.diagnosis.watch.results import Incident
from stallscope.run.manifest import ServingRole
from stallscope.signals.counters import Counters
from stallscope.timeline.gauges.timeline import Basis
from stallscope.timeline.replicas.counted import Counted
from stallscope.timeline.replicas.data_parallel import EngineTotals
from stallscope.timeline.replicas.differences import Difference
from stallscope.timeline.state import State

Number = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

_Name = TypeVar("_Name", bound=str)
MAX_INCIDENTS = 50
MAX_NAMES = 1000
# A restart ends a segment, so this many in one mean that its pages are of several servers.
SEVERAL_RESETS = 2


class WatchedReplica(msgspec.Struct):
    """`lost` says why it cannot be read now, and it is `down` if it could be before.

    `slowness_s` is its steps' slowness, weighted by the `judged_s` of its requests.
    """

    listed: bool = True
    lost: str = ""
    down: bool = False
    outages: Number = 0
    weight: float = 1.0
    role: ServingRole = ""
    difference: Difference = msgspec.field(default_factory=Difference)
    totals: EngineTotals = msgspec.field(default_factory=EngineTotals)
    counted: Counted = msgspec.field(default_factory=Counted)
    # By cause.
    lost_s: dict[str, Amount] = {}
    slowness_s: Amount = 0.0
    judged_s: Amount = 0.0


class Period(msgspec.Struct):
    """One replica's sums since the replicas were last compared."""

    counted: Counted = msgspec.field(default_factory=Counted)
    whole: bool = True
    odd: bool = False
    saw_host: bool = False
    # Lost to stops and slowdowns that have a cause.
    explained_s: Amount = 0.0
    queue_left_s: dict[str, Amount] = {}


class WatchTotals(Counters, msgspec.Struct):
    """Times are seconds since the watch began. `outside`, `queue` and `running` have
    request-seconds by state."""

    last_segment: Number = 0
    segments: Number = 0
    unreadable: Number = 0
    damaged: Number = 0
    ungauged: Number = 0
    basis: Basis | None = None
    until_s: Amount = 0.0
    watched_s: Amount = 0.0
    unreachable_s: Amount = 0.0
    # Without an answer from /metrics, and without a request that was known of.
    silent_s: Amount = 0.0
    gone: bool = False
    saw_host: bool = False
    restarts: Number = 0
    resets: Number = 0
    steps: Number = 0
    finished: Amount = 0.0
    outside: dict[State, Amount] = {}
    queue: dict[State, Amount] = {}
    running: dict[State, Amount] = {}
    accounts: dict[str, Account] = {}
    # With every stop and slowdown of the engine removed.
    undisturbed_s: Amount = 0.0
    # The requests that each replay had left at the end of the last segment.
    backlogs: dict[str, Number] = {}
    busy_s: Amount = 0.0
    # The part of that in which the engine's threads were seen, and what they and the GPU did then.
    host_busy_s: Amount = 0.0
    on_cpu_s: Amount = 0.0
    on_gpu_s: Amount | None = None
    accelerated: bool = False
    # Of the part that the probe did not time: when another process had the GPU too, and when its
    # clock was held down.
    gpu_shared_s: Amount = 0.0
    gpu_neighbour: str = ""
    gpu_slowed_s: Amount = 0.0
    gains: dict[str, Amount] = {}
    # Of a server with several data-parallel engines.
    engines: dict[str, EngineTotals] = {}
    # Of several named replicas, with each cause's last warning about them.
    replicas: dict[str, WatchedReplica] = {}
    period: dict[str, Period] = {}
    period_at_s: Amount = 0.0
    notes: dict[str, str] = {}
    incident_count: Number = 0
    # Those of them that are failing requests, and no stalls.
    failure_count: Number = 0
    incidents: list[Incident] = []
    not_seen: dict[str, str] = {}
    history: History = msgspec.field(default_factory=History)

    @property
    def total_s(self) -> float:
        return sum(sum(part.values()) for part in (self.outside, self.queue, self.running))

    @property
    def stall_count(self) -> int:
        return self.incident_count - self.failure_count

    def in_state(self, state: State) -> float:
        return sum(part.get(state, 0.0) for part in (self.outside, self.queue, self.running))


def add_to(sums: dict[_Name, float], name: _Name, amount: float) -> None:
    """A server chooses its buckets' names, so their number is capped."""
    if name in sums or len(sums) < MAX_NAMES:
        sums[name] = min(sums.get(name, 0.0) + max(float(amount), 0.0), 1e30)
