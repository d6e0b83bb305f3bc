"""The timeline of one period of a history: one slice, as long as all its requests.

What they took beyond their normal time goes to the one change that accounts for it. The queue and
the larger batch of a slowed engine are its symptoms.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from stallscope.signals.scrapes import Period, over
from stallscope.signals.series import Floats
from stallscope.timeline.budget import BudgetLine, Phase, add_lines
from stallscope.timeline.history.change import MORE, Change
from stallscope.timeline.history.host import HostChange, state_on_host
from stallscope.timeline.state import OF_A_RANK, State
from stallscope.timeline.timeline import Timeline, every_state

_SLOWER = 1.3
# Preemptions and long prompts stall steps by an amount that is only roughly known.
_SLOWER_ANYWAY = 2.0
_MORE_CHOICES, _LONGER_PROMPTS = 1.5, 1.5
_MUCH_PREFILL = 0.15
_MOST_LOST = 0.95
_OF_THE_ENGINE = {*OF_A_RANK, State.STOLEN, State.SLOW_STEPS}


@dataclass(frozen=True, kw_only=True)
class PeriodTimeline(Timeline):
    """Without a `change`, the replica has no normal period, or this is it."""

    period: Period
    change: Change | None
    on_host: HostChange
    budget: tuple[BudgetLine, ...]

    @property
    def total_s(self) -> float:
        return self.period.total_s

    @property
    def losses(self) -> dict[State, float]:
        states = {line.state for line in self.budget} - {State.COMPUTING}
        return {state: float(self.lost_s(state).sum()) for state in sorted(states)}

    @property
    def slowdown(self) -> float:
        """Its requests' time over what they should have taken."""
        return over(
            self.total_s, max(self.total_s - sum(self.losses.values()), self.total_s / 1000)
        )

    def with_loss(self, state: State, lost_s: float) -> Self:
        """A share of every line goes to that state, and the rest counts as work."""
        share = min(over(lost_s, self.total_s), _MOST_LOST)
        lines = (
            (line.phase, own, line.seconds * part)
            for line in self.budget
            for own, part in ((State.COMPUTING, 1 - share), (state, share))
        )
        return replace(self, budget=add_lines(lines))

    def lost_s(self, state: State) -> Floats:
        return np.array([sum(line.seconds for line in self.budget if line.state is state)])


def slow_timeline(
    change: Change, onset: Change, host: HostChange, *, restarted: bool
) -> PeriodTimeline:
    """An engine that was slow at the `onset` is taken to stay so, whatever its traffic does."""
    at_onset = _state(onset, host, restarted)
    now, state = change.now, _state(change, host, restarted)
    if at_onset in _OF_THE_ENGINE and state in (None, State.PREEMPTED):
        state = at_onset
        change = replace(change, onset=onset)
    queue_s = min(now.queue_s, now.first_s)
    first_s = min(float(change.normal.first_s(now)), now.first_s - queue_s)
    token_s = min(change.like.token_s, change.usual.token_s)
    decode_s = min(now.tokens * token_s, now.decode_s)
    late_s, longer_s = now.first_s - queue_s - first_s, now.decode_s - decode_s
    busier = change.traffic >= MORE or queue_s >= longer_s / 2
    if state is None and not busier and change.least_slowness * MORE < over(now.token_s, token_s):
        # Traffic that fills a CPU's engine, and a slower engine on a GPU, look the same.
        state = State.UNEXPLAINED
    in_steps = state or (State.LARGER_BATCH if busier else State.UNEXPLAINED)
    # A first token that is later than the steps can explain waited outside the engine.
    by_steps_s = late_s if state else min(late_s, first_s * max(over(now.token_s, token_s) - 1, 0))
    entries = [
        (Phase.OUTSIDE, State.UNEXPLAINED, late_s - by_steps_s),
        (Phase.QUEUE, state or State.WAITING, queue_s),
        (Phase.PREFILL, State.COMPUTING, first_s),
        (Phase.PREFILL, in_steps, by_steps_s),
        (Phase.DECODE, State.COMPUTING, decode_s),
        (Phase.DECODE, in_steps, longer_s),
        (Phase.DECODE, State.UNEXPLAINED, now.stuck_s),
    ]
    return _timeline(now, change, host, add_lines(entries))


def plain_timeline(period: Period, host: HostChange, queue: State) -> PeriodTimeline:
    """All but the queue counts as work."""
    return _timeline(period, None, host, add_lines(_plain_entries(period, queue)))


def _plain_entries(period: Period, queue: State) -> Iterator[tuple[Phase, State, float]]:
    yield Phase.QUEUE, queue, min(period.queue_s, period.first_s)
    yield Phase.PREFILL, State.COMPUTING, max(period.first_s - period.queue_s, 0)
    yield Phase.DECODE, State.COMPUTING, period.decode_s
    yield Phase.DECODE, State.UNEXPLAINED, period.stuck_s


def _state(change: Change, host: HostChange, restarted: bool) -> State | None:
    """None if nothing changed but the number of requests."""
    now = change.now
    if now.stuck_s >= now.total_s / 2:
        return State.UNEXPLAINED
    if change.slowness >= _SLOWER:
        busier = over(now.busy_share, change.usual.busy_share)
        if state := state_on_host(
            host, change.slowness, now.busy_share, busier, restarted=restarted
        ):
            return state
    if change.choices >= _MORE_CHOICES:
        return State.HEAVY_SAMPLING
    if change.fewer_accepted >= max(_SLOWER, change.least_slowness**0.5):
        return State.SPECULATING
    of_traffic = _state_of_prompts(change) if not change.lacks_kv else State.PREEMPTED
    if change.least_slowness >= (_SLOWER_ANYWAY if of_traffic else _SLOWER):
        return State.SLOW_STEPS
    return of_traffic


def _state_of_prompts(change: Change) -> State | None:
    now = change.now
    if change.prefill_growth < _LONGER_PROMPTS or change.more_prefill_s < _MUCH_PREFILL * (
        now.length_s * now.busy_share
    ):
        return None
    more_tokens = now.computed_tokens * (1 - 1 / change.prefill_growth)
    return State.PREFIX_MISS if change.missed_tokens >= more_tokens / 2 else State.OTHER_PREFILL


def _timeline(
    period: Period, change: Change | None, host: HostChange, budget: tuple[BudgetLine, ...]
) -> PeriodTimeline:
    busy_s = np.array([period.total_s])
    return PeriodTimeline(
        edges=np.append(0, busy_s),
        busy_s=busy_s,
        seconds=every_state({State.DECODE: busy_s}),
        host=None,
        period=period,
        change=change,
        on_host=host,
        budget=budget,
    )
