"""The timeline of saved pages: one slice, as long as all the requests that finished in it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.engines.labels import engine_title
from stallscope.signals.pages.buckets import buckets_of
from stallscope.signals.pages.window import Window
from stallscope.signals.series import Floats
from stallscope.timeline.budget import BudgetLine, Phase, add_lines
from stallscope.timeline.counters.gaps import Gaps, read_gaps
from stallscope.timeline.counters.phases import Split, finished, split_time
from stallscope.timeline.preemption import KV_FULL
from stallscope.timeline.state import State
from stallscope.timeline.timeline import Timeline, every_state
from stallscope.units import counted

_OF_PHASE = {Phase.OUTSIDE: State.TRANSIT, Phase.QUEUE: State.WAITING}
# With this many preemptions for each request that queued, it was the cache that held the queue.
_OFTEN_PREEMPTED = 0.1


@dataclass(frozen=True, kw_only=True)
class CounterTimeline(Timeline):
    """`engine` is the name of one of several."""

    window: Window
    split: Split
    gaps: Gaps | None
    budget: tuple[BudgetLine, ...]
    engine: str | None

    @property
    def total_s(self) -> float:
        return sum(self.split.phases.values())

    @property
    def first_token_s(self) -> float:
        return self.total_s - self.split.phases[Phase.DECODE]

    @property
    def queue_s(self) -> float:
        """For a slot or for room in the KV cache."""
        return max(self.split.phases.get(Phase.QUEUE, 0.0) - self.split.deferred_s, 0)

    @property
    def stalled_s(self) -> float:
        return self.gaps.stalled_s.likely if self.gaps else 0.0

    @property
    def on_engine(self) -> str:
        return f" on {self.engine}" if self.engine else ""

    @property
    def queue_caveat(self) -> str:
        if self.split.queue_is_timed:
            return ""
        levels = map(self.window.levels, (Signal.WAITING, Signal.RUNNING))
        waiting, running = max(zip(*levels, strict=True))
        return (
            f" That is an estimate, since no series times the queue: {counted(waiting, 'request')} "
            f"waited behind {running:,.0f}."
        )

    def queue_is_under(self, share: float) -> bool:
        queued_s = self.split.phases.get(Phase.QUEUE, 0)
        return self.split.queue_is_timed and queued_s < share * self.total_s

    @cached_property
    def kv_share(self) -> float:
        """Of the queue. One engine's full cache says nothing of another's queue."""
        engines = list(self.window.engines.values()) or [self.window]
        weights = [
            e.gained(f"{Signal.QUEUE_S}.sum") or sum(e.levels(Signal.WAITING)) for e in engines
        ]
        held = sum(w for w, own in zip(weights, engines, strict=True) if _cache_held_the_queue(own))
        return held / sum(weights) if held else 0.0

    def lost_s(self, state: State) -> Floats:
        queued = {State.WAITING: 1 - self.kv_share, State.PREEMPTED: self.kv_share}.get(state, 0)
        running = (b for b in self.budget if b.state is state and b.phase is not Phase.QUEUE)
        return np.array([queued * self.queue_s + sum(line.seconds for line in running)])


def counter_timelines(window: Window) -> list[CounterTimeline]:
    """One for each engine, if each times its own requests. Else one for all, or none."""
    apart = [_timeline(own, engine_title(label)) for label, own in window.engines.items()]
    return list(filter(None, apart if any(apart) else [_timeline(window, None)]))


def _timeline(window: Window, engine: str | None) -> CounterTimeline | None:
    if (split := split_time(window)) is None:
        return None
    gaps = read_gaps(window, split.prefill_s, split.phases[Phase.DECODE])
    budget = add_lines(_entries(window, split, gaps))
    busy_s = np.array([sum(split.phases.values())])
    return CounterTimeline(
        edges=np.append(0, busy_s),
        busy_s=busy_s,
        seconds=every_state({State.DECODE: busy_s}),
        host=None,
        window=window,
        split=split,
        gaps=gaps,
        budget=budget,
        engine=engine,
    )


def _entries(
    window: Window, split: Split, gaps: Gaps | None
) -> Iterator[tuple[Phase, State, float]]:
    """A negative entry moves time out of a line."""
    for phase, seconds in split.phases.items():
        yield phase, _OF_PHASE.get(phase, State.COMPUTING), seconds
    parts = [(phase, State.UNEXPLAINED, s) for phase, s in split.unexplained.items()]
    if gaps:
        stalled = State.OTHER_PREFILL if gaps.prompts else State.UNEXPLAINED
        parts.append((Phase.DECODE, State.PREEMPTED, gaps.preempted_s.likely))
        parts.append((Phase.DECODE, stalled, gaps.stalled_s.likely))
    elif window.gained(Signal.PREEMPTIONS):
        # Nothing tells the time for which requests were preempted from their decoding.
        parts.append((Phase.DECODE, State.UNEXPLAINED, split.phases[Phase.DECODE]))
    for phase, state, seconds in parts:
        yield phase, state, seconds
        yield phase, _OF_PHASE.get(phase, State.COMPUTING), -seconds


def _cache_held_the_queue(window: Window) -> bool:
    queue = buckets_of(window, Signal.QUEUE_S)
    # Most engines' first bucket is wide, so a queue within it counts every request.
    every = finished(window) or window.gained(f"{Signal.QUEUE_S}.count")
    queued = (queue and queue.count - queue.counts[0]) or every
    if window.gained(Signal.PREEMPTIONS) >= _OFTEN_PREEMPTED * queued > 0:
        return True
    seen = zip(window.levels(Signal.WAITING), window.levels(Signal.KV_USAGE), strict=True)
    full = [usage >= KV_FULL for waiting, usage in seen if waiting]
    return bool(full) and all(full)
