"""The budget: the engine's timeline integrated over each request that succeeded."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum

import msgspec

from stallscope.signals.series import Floats, Total, ratio
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import ENGINE_STATES, WORK, State


class Phase(StrEnum):
    CLIENT = "client"
    OUTSIDE = "outside"
    QUEUE = "queue"
    PREFILL = "prefill"
    DECODE = "decode"
    # In a watch that cannot tell prefill from decode.
    RUNNING = "running"


class BudgetLine(msgspec.Struct, frozen=True):
    phase: Phase
    state: State
    seconds: float


def add_lines(entries: Iterable[tuple[Phase, State, float]]) -> tuple[BudgetLine, ...]:
    lines: dict[tuple[Phase, State], float] = defaultdict(float)
    for phase, state, seconds in entries:
        lines[phase, state] += float(seconds)
    return tuple(BudgetLine(*line, seconds) for line, seconds in lines.items() if seconds > 1e-6)


def request_budget(timeline: RequestTimeline) -> tuple[BudgetLine, ...]:
    return add_lines((phase, state, s.sum()) for phase, state, s in _entries(timeline))


def request_budgets(timeline: RequestTimeline) -> dict[tuple[Phase, State], Floats]:
    """The lines of the budget, each with the seconds of every request that succeeded."""
    lines: dict[tuple[Phase, State], Floats] = {}
    for phase, state, seconds in _entries(timeline):
        if seconds.any():
            lines[phase, state] = lines.get((phase, state), 0.0) + seconds
    return {line: seconds for line, seconds in lines.items() if seconds.sum() > 1e-6}


def _entries(timeline: RequestTimeline) -> Iterator[tuple[Phase, State, Floats]]:
    """A negative entry moves time out of a line."""
    requests, admission, times = timeline.requests, timeline.admission, timeline.times
    ok = requests.ok
    yield Phase.CLIENT, State.UNSENT, (requests.sent_s - requests.scheduled_s)[ok]
    outside_s = admission.arrived_s - requests.sent_s + requests.last_s - times.left_s
    yield Phase.OUTSIDE, State.TRANSIT, outside_s[ok]
    for state in sorted(times.frontend_s, key=list(State).index):
        held_s = timeline.in_frontend_s(state)
        yield Phase.OUTSIDE, state, held_s
        yield Phase.OUTSIDE, State.TRANSIT, -held_s
    in_engine = {
        Phase.OUTSIDE: (admission.arrived_s, admission.past_cap_s),
        Phase.QUEUE: (admission.past_cap_s, admission.started_s),
        Phase.PREFILL: (admission.started_s, times.first_s),
        Phase.DECODE: (times.first_s, times.left_s),
    }
    for phase, (starts_s, ends_s) in in_engine.items():
        for doing in ENGINE_STATES:
            for state, amounts_s in _states(timeline, phase, doing):
                total = Total.of_slices(timeline.edges, amounts_s)
                yield phase, state, total.between(starts_s[ok], ends_s[ok])
                if phase is Phase.DECODE and doing in WORK:
                    for waiting, waited_s in (
                        (State.PREEMPTED, timeline.while_preempted_s(amounts_s)),
                        (State.BUFFERED, timeline.while_buffered_s(amounts_s)),
                    ):
                        yield phase, state, -waited_s
                        yield phase, waiting, waited_s


def _states(timeline: RequestTimeline, phase: Phase, state: State) -> list[tuple[State, Floats]]:
    """Our own prefill is the work of a request in prefill, and someone else's for the rest."""
    seconds = timeline.seconds[state]
    ours = state in (State.PREFILL, State.LONG_PREFILL)
    if phase is Phase.OUTSIDE and state in WORK:
        return [(State.CAPPED, seconds)]
    if state is State.OTHER_CLIENT_PREFILL or (ours and phase is not Phase.PREFILL):
        return [(State.OTHER_PREFILL, seconds)]
    if state not in WORK:
        return [(state, seconds)]
    on_host_s = seconds * timeline.host_work_share
    return [(State.COMPUTING, seconds - on_host_s), (State.HOST_WORK, on_host_s)]


def share_in(budget: Sequence[BudgetLine], state: State) -> float:
    own_s = sum(line.seconds for line in budget if line.state is state)
    return float(ratio(own_s, sum(line.seconds for line in budget)))


def add_budgets(*budgets: Iterable[BudgetLine]) -> tuple[BudgetLine, ...]:
    return add_lines((line.phase, line.state, line.seconds) for lines in budgets for line in lines)
