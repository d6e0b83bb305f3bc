"""What a histogram's buckets and its sum together say about its largest values."""

import math
from dataclasses import dataclass

import numpy as np

from stallscope.signals.counters import buckets
from stallscope.signals.pages.window import Window
from stallscope.signals.series import Floats, Range


@dataclass(frozen=True)
class Buckets:
    """In ascending order. The counts are not cumulative, and the last `high` is finite."""

    lows: Floats
    highs: Floats
    counts: Floats
    total: float

    @property
    def count(self) -> float:
        return float(self.counts.sum())

    def median_bound(self) -> float:
        return float(self.highs[np.searchsorted(self.counts.cumsum(), self.count / 2)])

    def count_from(self, bound: float) -> float:
        return float(self.counts[self.lows >= bound].sum())

    def sum_of_largest(self, count: float) -> Range:
        """The bounds are certain. The likely sum has every value equally far into its bucket."""
        above = self.count - self.counts.cumsum()
        taken = np.clip(count - above, 0, self.counts)
        rest, widths = self.counts - taken, self.highs - self.lows
        low = max(taken @ self.lows, self.total - rest @ self.highs)
        high = max(min(taken @ self.highs, self.total - rest @ self.lows), low)
        depth = (self.total - self.counts @ self.lows) / max(float(self.counts @ widths), 1e-12)
        likely = np.clip(taken @ (self.lows + depth * widths), low, high)
        return Range(float(low), float(likely), float(high))


def buckets_of(window: Window, name: str) -> Buckets | None:
    """None if the histogram gained nothing, or its parts do not fit together."""
    cumulative = [(bound, count) for bound, _, count in buckets(window.gains, name)]
    if window.mean(name) is None or not cumulative or cumulative[-1][0] != math.inf:
        return None
    highs, running = np.array(cumulative).T
    lows, counts = np.append(0, highs[:-1]), np.diff(running, prepend=0)
    total = window.gained(f"{name}.sum")
    if counts.min() < 0 or not math.isclose(
        running[-1], window.gained(f"{name}.count"), rel_tol=0.01
    ):
        return None
    if not 0 <= lows.min() <= lows.max() <= 1e30 or (spare := total - counts @ lows) < 0:
        return None
    highs[-1] = lows[-1] + spare
    return Buckets(lows, highs, counts, total) if total <= 1.01 * (counts @ highs) else None
