"""What a replay is asked to change."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from stallscope.timeline.state import State


@dataclass(frozen=True)
class Shift:
    """One stage alone, with another part of a router's load: so many streams, or a faster rate."""

    stage: int
    streams: int | None = None
    rate_factor: float = 1.0


@dataclass(frozen=True)
class Scenario:
    """The states in `removed` take no time. Each step takes `slowdown` times as long, and each
    request is `spared_s` on its way."""

    removed: frozenset[State] = frozenset()
    slowdown: float = 1.0
    spared_s: float = 0.0
    # The router gives each replica the same share of the requests.
    even_routing: bool = False
    # How many count as enough, if not all that could be used.
    slots: int | None = None
    # Moves the cost of a larger batch by so many standard errors.
    slope_errors: float = 0.0
    shift: Shift | None = None

    def __or__(self, other: "Scenario") -> "Scenario":
        return Scenario(
            self.removed | other.removed,
            self.slowdown * other.slowdown,
            self.spared_s + other.spared_s,
            self.even_routing or other.even_routing,
        )


def together(scenarios: Iterable[Scenario]) -> Scenario:
    return functools.reduce(operator.or_, scenarios, Scenario())
