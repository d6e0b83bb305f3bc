"""The sums of a watch that only ever grow, for a monitoring system to take rates of."""

from collections.abc import Mapping

import msgspec

from stallscope.causes.base.cause import Source
from stallscope.causes.base.evidence import RouterEvidence, SpeedEvidence, WatchEvidence
from stallscope.causes.base.registry import CAUSES
from stallscope.diagnosis.watch.caveats import has_mixed_replicas
from stallscope.diagnosis.watch.totals import WatchTotals
from stallscope.timeline.state import ENGINE_STATES, HOST_LOSSES, State

# A rate misses the first rise of a series that appears only with it, so all start at zero.
_CAUSES = [
    cause
    for cause in CAUSES.values()
    if any(map(cause.looks_at, (WatchEvidence, SpeedEvidence, RouterEvidence)))
    and cause.needs is not Source.LOAD
]
_LOSSES = (s for c in _CAUSES for s in c.states if s in ENGINE_STATES or s is State.FRONTEND)
_STATES = dict.fromkeys(
    (State.COMPUTING, State.OTHER_PREFILL, *HOST_LOSSES, *_LOSSES, State.ASLEEP)
)
del _STATES[State.LONG_PREFILL], _STATES[State.OTHER_CLIENT_PREFILL]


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


def take_totals(totals: WatchTotals, before: Totals | None = None) -> Totals:
    accounts = totals.accounts
    symptom_s = {
        c: a.lost_s - a.queue_left_s for c, a in accounts.items() if a.candidate(c).is_queue
    }
    lost_s = {cause.id: 0.0 for cause in _CAUSES} | {
        c: account.lost_s for c, account in accounts.items()
    }
    states = dict.fromkeys((*_STATES, *totals.outside, *totals.queue, *totals.running))
    return Totals(
        lost_s=lost_s,
        symptom_s=_at_least(symptom_s, before.symptom_s if before else dict.fromkeys(lost_s, 0.0)),
        state_s={state.value: totals.in_state(state) for state in states},
        request_s=max(totals.total_s, before.request_s if before else 0.0),
        watched_s=totals.watched_s,
        busy_s=totals.busy_s,
        host_busy_s=totals.host_busy_s,
        stalls=totals.stall_count,
        mixed_replicas=has_mixed_replicas(totals),
    )


def _at_least(sums: Mapping[str, float], before: Mapping[str, float]) -> dict[str, float]:
    """A difference can fall by a rounding error, and any fall is read as a restart from zero."""
    return {name: max(sums.get(name, 0.0), before.get(name, 0.0)) for name in {**before, **sums}}
