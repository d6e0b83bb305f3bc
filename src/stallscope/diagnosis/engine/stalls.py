"""The costliest stalls of a load: their causes, their culprits and the requests they delayed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from stallscope.causes.base.registry import cause_of
from stallscope.run.clock import NS_PER_S
from stallscope.run.deep_tables import Stack
from stallscope.run.probe_tables import LoopTick, PauseKind
from stallscope.run.reader import Run
from stallscope.signals.series import Intervals, Ints, row_times_s
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State
from stallscope.timeline.steps.culprits import longest_pauses, name_request
from stallscope.timeline.steps.members import NOBODY
from stallscope.timeline.steps.probed import ProbedSteps

MAX_STALLS = 20
MAX_VICTIMS = 64

# Victims are looked for only in the longest of each kind.
_CANDIDATES = 200
_SHORTEST_S = 0.05
_STEPS = 5
_PAUSES = {State.GC: PauseKind.GC, State.COMPILING: PauseKind.COMPILE}
_PREFILLS = (State.LONG_PREFILL, State.OTHER_CLIENT_PREFILL, State.RECOMPUTING)
_ORDINARY = (State.DECODE, State.OTHER_CLIENT_DECODE, State.PREFILL)


class Stall(msgspec.Struct, frozen=True):
    """`start_s` counts from the load's start. `victims` are the first of the `victim_count` ids."""

    start_s: float
    seconds: float
    cause: str
    culprit: str | None
    victim_count: int
    victims: tuple[int, ...]
    stack: str | None


@dataclass(frozen=True)
class _RawStall:
    """`victims` are places among the requests. `blamed` is a sequence or a kind of pause."""

    start_s: float
    end_s: float
    state: State
    blamed: int | PauseKind | str | None
    victims: Ints


def find_stalls(
    run: Run, timeline: RequestTimeline, probed: ProbedSteps, load_s: tuple[float, float]
) -> tuple[Stall, ...]:
    """The costliest, in the order of time. They are cut off at the ends of the whole load."""
    least_s = max(_SHORTEST_S, _STEPS * timeline.step_cost.step_s)
    stalls = [
        *_slow_steps(timeline, probed, least_s),
        *_preemptions(timeline, least_s),
        *_blocked_event_loop(run, timeline, probed, least_s),
    ]
    stalls = [
        replace(one, start_s=max(one.start_s, load_s[0]), end_s=min(one.end_s, load_s[1]))
        for one in stalls
    ]
    stalls.sort(key=lambda stall: (stall.start_s - stall.end_s) * len(stall.victims))
    worst = sorted((s for s in stalls[:MAX_STALLS] if len(s.victims)), key=lambda s: s.start_s)
    return tuple(_describe(run, timeline, probed, stall, load_s[0]) for stall in worst)


def _slow_steps(
    timeline: RequestTimeline, probed: ProbedSteps, least_s: float
) -> Iterator[_RawStall]:
    periods, batches, states = probed.periods, probed.batches, list(probed.seconds)
    slow = np.flatnonzero(probed.during & (periods.length_s >= least_s))
    main = np.argmax([probed.seconds[state][slow] for state in states], axis=0)
    spans: list[tuple[int, int, State, int | PauseKind | None]] = []
    for step, state in zip(slow.tolist(), (states[i] for i in main), strict=True):
        if state in _ORDINARY:
            continue
        blamed: int | PauseKind | None = _PAUSES.get(state)
        if state in _PREFILLS or state is State.HEAVY_SAMPLING:
            blamed = int((batches.prefilling if state in _PREFILLS else batches.heavy)[step])
        goes_on = spans and spans[-1][1:] == (step - 1, state, blamed)
        spans.append((spans.pop()[0] if goes_on else step, step, state, blamed))
    spans.sort(key=lambda span: periods.start_s[span[0]] - periods.end_s[span[1]])
    for first, last, state, blamed in spans[:_CANDIDATES]:
        start_s, end_s = float(periods.start_s[first]), float(periods.end_s[last])
        victims = _present(
            Intervals(timeline.admission.arrived_s, timeline.times.left_s), start_s, end_s
        )
        if isinstance(blamed, int) and blamed != NOBODY:
            victims = victims[victims != probed.members.owner[blamed]]
        if state is State.LONG_PREFILL:
            # A request that was itself in prefill was not stalled.
            victims = victims[timeline.times.first_s[victims] <= start_s]
        yield _RawStall(start_s, end_s, state, blamed, victims)


def _preemptions(timeline: RequestTimeline, least_s: float) -> Iterator[_RawStall]:
    preempted = timeline.times.preempted
    for i in np.flatnonzero(preempted.length_s >= least_s):
        span_s = float(preempted.start_s[i]), float(preempted.end_s[i])
        culprit = "the requests before it, which filled the KV cache"
        yield _RawStall(*span_s, State.PREEMPTED, culprit, preempted.owner[i : i + 1])


def _blocked_event_loop(
    run: Run, timeline: RequestTimeline, probed: ProbedSteps, least_s: float
) -> Iterator[_RawStall]:
    requests, frontend = timeline.requests, probed.frontend
    ends_s = row_times_s(run, LoopTick)
    late_s = run.column(LoopTick, "late_ns") / NS_PER_S
    stuck = Intervals(ends_s - late_s, ends_s).where(late_s >= least_s).level()
    heavy = probed.batches.heavy[probed.batches.with_heavy]
    length_s = np.diff(stuck.times) * (stuck.levels[:-1] > 0)
    for i in np.argsort(-length_s)[: min(np.count_nonzero(length_s), _CANDIDATES)]:
        span_s = float(stuck.times[i]), float(stuck.times[i + 1])
        victims = _present(Intervals(requests.sent_s, requests.last_s), *span_s)
        half_s = (span_s[1] - span_s[0]) / 2
        if frontend.paused.between(*span_s) > half_s:
            yield _RawStall(*span_s, State.PAUSED, "the API server", victims)
        elif frontend.in_gc.between(*span_s) > half_s:
            yield _RawStall(*span_s, State.GC, PauseKind.GC, victims)
        elif frontend.heavy_saturates and frontend.working.between(*span_s) > half_s:
            before = probed.batches.heavy[: probed.periods.at(stuck.times[i : i + 1])[0] + 1]
            latest = np.append(heavy[0], before[before != NOBODY])[-1]
            yield _RawStall(*span_s, State.HEAVY_SAMPLING, int(latest), victims)
        else:
            yield _RawStall(*span_s, State.FRONTEND, "the API server's event loop", victims)


def _present(requests: Intervals, start_s: float, end_s: float) -> Ints:
    """For a tenth of the span at least."""
    return np.flatnonzero(requests.clipped(start_s, end_s).length_s > (end_s - start_s) / 10)


def _describe(
    run: Run, timeline: RequestTimeline, probed: ProbedSteps, stall: _RawStall, from_s: float
) -> Stall:
    requests, blamed = timeline.requests, stall.blamed
    if isinstance(blamed, PauseKind):
        pauses = longest_pauses(run, blamed, stall.start_s, stall.end_s)
        blamed = ", ".join(name for name, _, _ in pauses[:3]) or None
    elif isinstance(blamed, int):
        blamed = None if blamed == NOBODY else name_request(probed, requests, blamed)
    taken_s = row_times_s(run, Stack, "start_ns")
    stacks = run.column(Stack, "frames")[(taken_s >= stall.start_s) & (taken_s < stall.end_s)]
    return Stall(
        start_s=round(stall.start_s - from_s, 4),
        seconds=round(stall.end_s - stall.start_s, 4),
        cause=cause_of(stall.state),
        culprit=blamed,
        victim_count=len(stall.victims),
        victims=tuple(requests.id[stall.victims[:MAX_VICTIMS]].tolist()),
        stack=str(stacks[0]) if len(stacks) else None,
    )
