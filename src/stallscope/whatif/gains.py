"""What a fix would gain, and how far that figure can be trusted."""

import math
from dataclasses import dataclass, replace

from stallscope.signals.series import Range
from stallscope.timeline.assumptions import Assumption

_MOST_SPEEDUP = 1000
# Chosen so that the intervals of the lab's recorded cases hold 90 to 97% of the measured gains.
_FIXED_RUN_ERROR, _ERROR_OF_GAIN = 0.1, 0.3


@dataclass(frozen=True)
class Gain:
    """Mean request time now, over mean request time after the fix."""

    speedup: float
    low: float
    high: float
    ttft_speedup: float
    assumed: tuple[Assumption, ...] = ()

    def widened(self, factor: float) -> "Gain":
        low = min(self.low, max(self.low / factor, 1.0))
        return replace(self, low=low, high=self.high * factor)

    def with_fix_error(self) -> "Gain":
        """No replay shows how the fixed server will differ: the more, the larger the change."""
        error = math.hypot(_FIXED_RUN_ERROR, _ERROR_OF_GAIN * math.log(self.speedup))
        down, up = (
            math.hypot(math.log(end / self.speedup), error) for end in (self.low, self.high)
        )
        low = min(self.low, max(self.speedup * math.exp(-down), 1.0))
        return replace(self, low=low, high=self.speedup * math.exp(up))

    def within(self, least: float, most: float) -> "Gain":
        """With an interval from so many times the gain over 1, to so many."""
        over = self.speedup - 1
        return replace(self, low=1 + over * least, high=1 + over * most)


@dataclass(frozen=True)
class Savings:
    """Request-seconds that a fix would save. Unlike gains, they add up over segments and
    engines."""

    alone_s: Range
    # Once the other losses are gone.
    last_s: float = 0.0
    # For a queue: what would be left of it on an undisturbed engine.
    queue_left_s: float = 0.0
    first_token_s: float = 0.0
    # The time of requests that the fix sends elsewhere, so that the gain is of the others.
    moved_s: float = 0.0
    assumed: tuple[Assumption, ...] = ()


def saved_s(total_s: float, speedup: float) -> float:
    return total_s * (1 - 1 / speedup)


def speedup_from(total_s: float, saving_s: float) -> float:
    return total_s / max(total_s - saving_s, total_s / _MOST_SPEEDUP) if total_s > 0 else 1.0
