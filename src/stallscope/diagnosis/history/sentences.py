"""What is said of a history's incidents, beside each cause's own words."""

from collections.abc import Sequence

from stallscope.causes.base.candidate import Candidate
from stallscope.diagnosis.history.events import Happening
from stallscope.diagnosis.history.results import EventKind
from stallscope.diagnosis.watch.results import Incident
from stallscope.run.history import HostSignal
from stallscope.timeline.budget import Phase
from stallscope.timeline.history.change import MORE
from stallscope.timeline.sources.history import PeriodTimeline
from stallscope.timeline.state import State
from stallscope.units import clock_time, duration, long_duration

_WATCH = "To see the cause next time, leave `stallscope watch URL` running on its host."
_MORE_WORK = (
    *(State.WAITING, State.LARGER_BATCH, State.OTHER_PREFILL, State.PREFIX_MISS),
    *(State.HEAVY_SAMPLING, State.PREEMPTED),
)


def against_normal(timeline: PeriodTimeline) -> str:
    """Whether there was more work, or the same work cost more."""
    if not (change := timeline.change) or not (now := change.now).tokens:
        return ""
    usual = change.usual
    took = f"A token took {duration(now.token_s)} against a normal {duration(usual.token_s)}"
    if now.requests and usual.requests:
        first, normal = (duration(one.first_s / one.requests) for one in (now, usual))
        took += f", and the first {first} against {normal}"
    rates = f"{now.per_s(now.tokens):,.0f} tokens a second against {usual.per_s(usual.tokens):,.0f}"
    if timeline.share(State.UNEXPLAINED) * 2 >= timeline.share(*timeline.losses):
        return f"{took}, at {rates}."
    if timeline.share(*_MORE_WORK):
        return f"There was more work. {took}, at {rates}."
    if change.traffic >= MORE:
        return f"There was more traffic, and its work also cost more. {took}, at {rates}."
    return f"The same work cost more. {took}, at {rates}."


def without_a_cause(timeline: PeriodTimeline, state: State) -> Candidate:
    period = timeline.period
    if state is State.STOLEN:
        stolen = timeline.on_host.now[HostSignal.NODE_STOLEN]
        return Candidate(
            f"The hypervisor took {stolen:.1f} of its host's CPUs.",
            "Move the engine to dedicated CPUs, or to another machine.",
        )
    lines = [line for line in timeline.budget if line.state is state]
    phase = max(lines, key=lambda line: line.seconds).phase
    running, waiting = (period.per_s(s) for s in (period.running_s, period.waiting_s))
    if period.stuck_s >= period.total_s / 2:
        return Candidate(
            f"The engine said that it ran {running:.0f} requests, and gave no token for "
            f"{long_duration(period.silent_s)}. It was stuck, or its gauge was.",
            "Look at the engine's log for that time.",
        )
    if phase is Phase.OUTSIDE:
        return Candidate(
            "First tokens came late, though no queue or step was longer: the time may have passed "
            "in the API server.",
            _WATCH,
        )
    if not timeline.change:
        return Candidate(
            f"On average {waiting:.1f} requests waited, while {running:.1f} ran. Without the "
            "engine's counts of tokens, more traffic cannot be told from a slower engine.",
            "Read all the engine's series, with `stallscope history`.",
        )
    return Candidate(
        f"A step held {period.batch:.1f} requests, and normally {timeline.change.usual.batch:.1f}. "
        "More clients on a saturated engine would do that, and so would a slower engine.",
        _WATCH,
    )


def of_outage(*, came_back: bool) -> Candidate:
    return Candidate(
        "It did not answer scrapes" + (", and then had restarted." if came_back else " any more."),
        "If that was not planned, read the end of its log, and check for an out-of-memory kill.",
    )


def of_restart(start: Happening, near: Sequence[Happening]) -> str:
    changed = [one.detail for one in near if one.kind in (EventKind.VERSION, EventKind.SETTINGS)]
    what = f"the {start.kind} at {clock_time(start.time_s)} {start.detail}".strip()
    return what + f", which changed {' and '.join(changed)}" * bool(changed)


def of_worst(incident: Incident) -> str:
    slower = f", with requests {incident.slowdown:.1f}x as slow" if incident.slowdown else ""
    return (
        f"{incident.cause}{where(incident)} from {incident.time} for "
        f"{long_duration(incident.duration_s)}{slower}"
    )


def where(incident: Incident) -> str:
    """Empty for a single server."""
    count = len(incident.replicas)
    return f" on {count} replicas" if count > 1 else f" on {incident.replica}" * bool(count)
