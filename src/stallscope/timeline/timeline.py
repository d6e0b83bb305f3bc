"""The one timeline: an engine's time in slices, each split among the states that it was in.

A subclass says what that cost the requests, as exactly as its source allows: `RequestTimeline`
from each request's own times, `GaugeTimeline` from how many the engine held, and `CounterTimeline`
from the engine's histograms.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np

from stallscope.signals.series import Floats, ratio, weighted_quantile
from stallscope.timeline.assumptions import Assumption
from stallscope.timeline.host import Host
from stallscope.timeline.state import ENGINE_STATES, State

# Streams wait for each other's prompts on any healthy server. A prompt of our own load counts
# as interference only if it is long, and stops the others for many steps.
LONG_PROMPT_TOKENS = 256
LONG_PROMPT_STEPS = 10


@dataclass(frozen=True, kw_only=True)
class Timeline(ABC):
    """`seconds` has every state of an engine, and adds up to `busy_s` in each slice."""

    edges: Floats
    busy_s: Floats
    seconds: dict[State, Floats]
    host: Host | None
    # The constants that a state's seconds rest on.
    assumed: Mapping[State, Assumption] = field(default_factory=dict)

    @property
    @abstractmethod
    def total_s(self) -> float:
        """The time of all requests together."""

    @abstractmethod
    def lost_s(self, state: State) -> Floats:
        """The part of that which a state cost, for each request or each slice.

        No second is in two states. Causes, incidents and what is ruled out all use these sums.
        """

    def in_frontend_s(self, state: State) -> Floats:
        """The part of `lost_s` that passed in the API server."""
        return np.zeros(1)

    @property
    def span_s(self) -> tuple[float, float]:
        return float(self.edges[0]), float(self.edges[-1])

    @property
    def on_gpu(self) -> bool:
        """Without the host, neither this nor `on_cpu` holds."""
        return bool(self.host and self.host.uses_accelerator)

    @property
    def on_cpu(self) -> bool:
        return bool(self.host and not self.host.uses_accelerator)

    def lost_to(self, states: Iterable[State]) -> Floats:
        return np.asarray(np.sum([self.lost_s(state) for state in sorted(states)], axis=0))

    def share(self, *states: State) -> float:
        """Of the requests' time."""
        return float(ratio(self.lost_to(states).sum(), self.total_s))

    def busy_share(self, state: State) -> float:
        """Of the engine's time."""
        return float(ratio(self.seconds[state].sum(), self.busy_s.sum()))

    def relabelled(
        self, work: State, waste: State, share: Floats | float, assumed: Assumption | None = None
    ) -> Self:
        """With a share of what counted as work known to be waste."""
        moved_s = self.seconds[work] * np.clip(share, 0, 1)
        changed = {work: self.seconds[work] - moved_s, waste: self.seconds[waste] + moved_s}
        return replace(
            self,
            seconds=self.seconds | changed,
            assumed={**self.assumed, **({waste: assumed} if assumed else {})},
        )


AnyTimeline = TypeVar("AnyTimeline", bound=Timeline)


def every_state(seconds: dict[State, Floats]) -> dict[State, Floats]:
    return dict.fromkeys(ENGINE_STATES, np.zeros_like(seconds[State.DECODE])) | seconds


def prompts_are_long(theirs: Floats, ours: Floats) -> bool:
    """Both are the prompts' tokens."""
    if not len(theirs):
        return False
    usual = weighted_quantile(theirs, theirs, 0.5)
    return bool(usual >= min(LONG_PROMPT_TOKENS, 2.5 * np.median(ours)))
