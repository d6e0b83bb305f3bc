"""The sums of a watch that only ever grow, for a monitoring system to take rates of."""

from collections.abc import Mapping

import msgspec

from stallscope.diagnosis.watch.caveats import has_mixed_replicas
from stallscope.diagnosis.watch.ranking import CROWDINGS, QUEUES
from stallscope.diagnosis.watch.segment import ASLEEP
from stallscope.diagnosis.watch.totals import Ledger
from stallscope.timeline.budget import State
from stallscope.timeline.state import HOST_LOSSES

# A rate misses the first rise of a series that appears only with it, so all start at zero.
CAUSES = (
    *CROWDINGS,
    *("cpu-quota", "cpu-contention", "thread-oversubscription", "process-paused"),
    *("page-faults", "storage-latency", "gc-pause", "jit-compile"),
)
STATES = (State.COMPUTING, State.OTHER_PREFILL, *HOST_LOSSES, State.GC, State.COMPILING, ASLEEP)


class Totals(msgspec.Struct, frozen=True):
    """`symptom_s` is the part of a cause's `lost_s` that an undisturbed engine would not have."""

    lost_s: dict[str, float]
    symptom_s: dict[str, float]
    state_s: dict[str, float]
    request_s: float
    watched_s: float
    busy_s: float
    host_busy_s: float
    stalls: int
    mixed_replicas: bool


def take_totals(ledger: Ledger, before: Totals | None = None) -> Totals:
    accounts = ledger.accounts
    symptom_s = {c: accounts[c].lost_s - accounts[c].left_s for c in QUEUES if c in accounts}
    lost_s = dict.fromkeys(CAUSES, 0.0) | {c: account.lost_s for c, account in accounts.items()}
    states = dict.fromkeys((*map(str, STATES), *ledger.queue, *ledger.running))
    return Totals(
        lost_s=lost_s,
        symptom_s=_at_least(symptom_s, before.symptom_s if before else dict.fromkeys(lost_s, 0.0)),
        state_s={state: ledger.in_state(state) for state in states},
        request_s=max(ledger.total_s, before.request_s if before else 0.0),
        watched_s=ledger.watched_s,
        busy_s=ledger.busy_s,
        host_busy_s=ledger.host_busy_s,
        stalls=ledger.incident_count,
        mixed_replicas=has_mixed_replicas(ledger),
    )


def _at_least(sums: Mapping[str, float], before: Mapping[str, float]) -> dict[str, float]:
    """A difference can fall by a rounding error, and any fall is read as a restart from zero."""
    return {name: max(sums.get(name, 0.0), before.get(name, 0.0)) for name in {**before, **sums}}
