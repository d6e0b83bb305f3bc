"""The budget: the engine's timeline integrated over each request that succeeded."""

from collections import defaultdict
from enum import StrEnum

import msgspec
import numpy as np

from stallscope.analysis.series import Floats, Total
from stallscope.analysis.timeline import Activity, Timeline


class Phase(StrEnum):
    CLIENT = "client"
    OUTSIDE = "outside"
    QUEUE = "queue"
    PREFILL = "prefill"
    DECODE = "decode"


class State(StrEnum):
    UNSENT = "unsent"
    TRANSIT = "transit"
    COMPUTING = "computing"
    OTHER_PREFILL = "other-prefill"
    THROTTLED = "throttled"
    CPU_WAIT = "cpu-wait"
    OWN_THREADS = "own-threads"
    STOLEN = "stolen"
    UNEXPLAINED = "unexplained"


class BudgetLine(msgspec.Struct, frozen=True):
    phase: Phase
    state: State
    seconds: float


WORK = (Activity.DECODE, Activity.PREFILL, Activity.LONG_PREFILL, Activity.OTHERS_DECODE)


def spent_s(
    timeline: Timeline, activity: Activity, between: tuple[Floats, Floats] | None = None
) -> Floats:
    """For each request that succeeded, what an activity took: by default, while in the engine."""
    starts_s, ends_s = between or (timeline.admission.arrived_s, timeline.requests.last_s)
    ok = timeline.requests.ok
    total = Total.of_slices(timeline.edges, timeline.seconds[activity])
    return total.between(starts_s[ok], ends_s[ok])


def request_time_s(timeline: Timeline) -> Floats:
    requests = timeline.requests
    return (requests.last_s - requests.scheduled_s)[requests.ok]


def draw_up_budget(timeline: Timeline) -> tuple[BudgetLine, ...]:
    requests, admission = timeline.requests, timeline.admission
    lines: dict[tuple[Phase, State], float] = defaultdict(float)
    lines[Phase.CLIENT, State.UNSENT] = np.sum(
        requests.sent_s - requests.scheduled_s, where=requests.ok
    )
    lines[Phase.OUTSIDE, State.TRANSIT] = np.sum(
        admission.arrived_s - requests.sent_s, where=requests.ok
    )
    in_engine = {
        Phase.QUEUE: (admission.arrived_s, admission.started_s),
        Phase.PREFILL: (admission.started_s, requests.first_s),
        Phase.DECODE: (requests.first_s, requests.last_s),
    }
    for phase, interval in in_engine.items():
        for activity in Activity:
            lines[phase, _state(phase, activity)] += spent_s(timeline, activity, interval).sum()
    return tuple(
        BudgetLine(phase, state, float(seconds))
        for (phase, state), seconds in lines.items()
        if seconds > 1e-9
    )


def _state(phase: Phase, activity: Activity) -> State:
    """Our own prefill is the work of a request in prefill, and someone else's for the rest."""
    ours = activity in (Activity.PREFILL, Activity.LONG_PREFILL)
    if activity is Activity.OTHERS_PREFILL or (ours and phase is not Phase.PREFILL):
        return State.OTHER_PREFILL
    return State.COMPUTING if activity in WORK else State(activity.value)
