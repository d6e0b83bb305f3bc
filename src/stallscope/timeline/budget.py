"""The budget: the engine's timeline integrated over each request that succeeded."""

from collections import defaultdict
from collections.abc import Iterator
from enum import StrEnum

import msgspec
import numpy as np

from stallscope.signals.series import Floats, Total
from stallscope.timeline.timeline import Activity, Holdup, Timeline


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
    # In a queue, where saved pages do not show what the engine did meanwhile.
    WAITING = "waiting"
    OTHER_PREFILL = "other-prefill"
    THROTTLED = "throttled"
    CPU_WAIT = "cpu-wait"
    OWN_THREADS = "own-threads"
    OVERSUBSCRIBED = "oversubscribed"
    STOLEN = "stolen"
    PAUSED = "paused"
    PAGING = "paging"
    STORAGE = "storage"
    REMOTE_MEMORY = "remote-memory"
    MEMORY_BUS = "memory-bus"
    REREADING = "rereading"
    SPECULATING = "speculating"
    CAPPED = "capped"
    BUFFERED = "buffered"
    UNEXPLAINED = "unexplained"
    PREEMPTED = "preempted"
    FRONTEND = "frontend"
    HOST_WORK = "host-work"
    HEAVY_SAMPLING = "heavy-sampling"
    RECOMPUTING = "recomputing"
    GC = "gc"
    COMPILING = "compiling"
    LAUNCHING = "launching"
    HOST_SYNC = "host-sync"
    GPU_SHARED = "gpu-shared"
    GPU_THROTTLED = "gpu-throttled"
    SLOW_KERNEL = "slow-kernel"
    OBSERVER = "observer"


class BudgetLine(msgspec.Struct, frozen=True):
    phase: Phase
    state: State
    seconds: float


WORK = (Activity.DECODE, Activity.PREFILL, Activity.LONG_PREFILL, Activity.OTHERS_DECODE)


def spent_s(
    timeline: Timeline, activity: Activity, between: tuple[Floats, Floats] | None = None
) -> Floats:
    """For each request that succeeded, what an activity took: by default, while in the engine."""
    starts_s, ends_s = between or (timeline.admission.arrived_s, timeline.stay.left_s)
    ok = timeline.requests.ok
    total = Total.of_slices(timeline.edges, timeline.seconds[activity])
    return total.between(starts_s[ok], ends_s[ok])


def request_time_s(timeline: Timeline) -> Floats:
    requests = timeline.requests
    return (requests.last_s - requests.scheduled_s)[requests.ok]


def waiting_on_work_s(timeline: Timeline, starts_s: Floats, ends_s: Floats) -> Floats:
    """Time in which the engine itself was held up belongs to whatever held it up."""
    return np.asarray(
        np.sum([spent_s(timeline, work, (starts_s, ends_s)) for work in WORK], axis=0)
    )


def held_up_s(timeline: Timeline, holdup: Holdup) -> Floats:
    """For each request that succeeded, on its way in and out together."""
    ways_s = timeline.stay.holdups.get(holdup, np.zeros((2, len(timeline.requests))))
    return np.asarray(np.sum(ways_s, axis=0)[timeline.requests.ok])


def sat_out_s(timeline: Timeline, amounts_s: Floats) -> Floats:
    """For each request that succeeded, the slices' amounts while it was preempted."""
    total, requests = Total.of_slices(timeline.edges, amounts_s), timeline.requests
    return timeline.stay.preempted.per_request(total, len(requests))[requests.ok]


def buffered_s(timeline: Timeline, amounts_s: Floats) -> Floats:
    """For each request that succeeded, the slices' amounts while its first token was held back."""
    total, stay = Total.of_slices(timeline.edges, amounts_s), timeline.stay
    until_s = np.minimum(stay.first_s + timeline.buffered_s, stay.left_s)
    held_s = total.between(stay.first_s, until_s)[timeline.requests.ok]
    return (held_s - sat_out_s(timeline, amounts_s)).clip(min=0)


def draw_up_budget(timeline: Timeline) -> tuple[BudgetLine, ...]:
    lines: dict[tuple[Phase, State], float] = defaultdict(float)
    for phase, state, seconds in _entries(timeline):
        lines[phase, state] += seconds.sum()
    return tuple(
        BudgetLine(phase, state, float(seconds))
        for (phase, state), seconds in lines.items()
        if seconds > 1e-6
    )


def request_budgets(timeline: Timeline) -> dict[tuple[Phase, State], Floats]:
    """The lines of the budget, each with the seconds of every request that succeeded."""
    lines: dict[tuple[Phase, State], Floats] = {}
    for phase, state, seconds in _entries(timeline):
        if seconds.any():
            lines[phase, state] = lines.get((phase, state), 0.0) + seconds
    return {line: seconds for line, seconds in lines.items() if seconds.sum() > 1e-6}


def _entries(timeline: Timeline) -> Iterator[tuple[Phase, State, Floats]]:
    """A negative entry moves time out of a line."""
    requests, admission, stay = timeline.requests, timeline.admission, timeline.stay
    ok = requests.ok
    yield Phase.CLIENT, State.UNSENT, (requests.sent_s - requests.scheduled_s)[ok]
    outside_s = admission.arrived_s - requests.sent_s + requests.last_s - stay.left_s
    yield Phase.OUTSIDE, State.TRANSIT, outside_s[ok]
    for holdup in Holdup:
        held_s = held_up_s(timeline, holdup)
        yield Phase.OUTSIDE, State(holdup.value), held_s
        yield Phase.OUTSIDE, State.TRANSIT, -held_s
    in_engine = {
        Phase.OUTSIDE: (admission.arrived_s, admission.through_s),
        Phase.QUEUE: (admission.through_s, admission.started_s),
        Phase.PREFILL: (admission.started_s, stay.first_s),
        Phase.DECODE: (stay.first_s, stay.left_s),
    }
    for phase, (starts_s, ends_s) in in_engine.items():
        for activity in Activity:
            for state, amounts_s in _states(timeline, phase, activity):
                total = Total.of_slices(timeline.edges, amounts_s)
                yield phase, state, total.between(starts_s[ok], ends_s[ok])
                if phase is Phase.DECODE and activity in WORK:
                    for waiting, part in (State.PREEMPTED, sat_out_s), (State.BUFFERED, buffered_s):
                        waited_s = part(timeline, amounts_s)
                        yield phase, state, -waited_s
                        yield phase, waiting, waited_s


def _states(timeline: Timeline, phase: Phase, activity: Activity) -> list[tuple[State, Floats]]:
    """Our own prefill is the work of a request in prefill, and someone else's for the rest."""
    seconds = timeline.seconds[activity]
    ours = activity in (Activity.PREFILL, Activity.LONG_PREFILL)
    if phase is Phase.OUTSIDE and activity in WORK:
        return [(State.CAPPED, seconds)]
    if activity is Activity.OTHERS_PREFILL or (ours and phase is not Phase.PREFILL):
        return [(State.OTHER_PREFILL, seconds)]
    if activity not in WORK:
        return [(State(activity.value), seconds)]
    on_host_s = seconds * timeline.host_work_share
    return [(State.COMPUTING, seconds - on_host_s), (State.HOST_WORK, on_host_s)]
