"""What an engine's counters and histograms gained, whether scraped, watched or saved."""

import math
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from stallscope.engines.engine import Signal


class Histogram(msgspec.Struct, frozen=True):
    """What a histogram gained during the run, from all clients. `buckets` are cumulative."""

    count: int
    mean: float | None
    buckets: dict[str, int]


class Counters:
    """A base for whatever has `gains`: the increase of each counter, by its name."""

    __slots__ = ()
    gains: dict[str, float]

    def gained(self, name: str) -> float:
        """Zero for a series that is missing."""
        return self.gains.get(name, 0.0)

    def mean(self, histogram: str) -> float | None:
        count, total = self.gained(f"{histogram}.count"), self.gains.get(f"{histogram}.sum")
        return total / count if count >= 1 and total is not None else None

    def histogram(self, name: str) -> Histogram:
        counts = {text: as_count(count) for _, text, count in buckets(self.gains, name)}
        return Histogram(as_count(self.gained(f"{name}.count")), self.mean(name), counts)

    def histograms(self) -> dict[str, Histogram]:
        names = [name.removesuffix(".count") for name in self.gains if name.endswith(".count")]
        return {name: self.histogram(name) for name in names}

    @property
    def computed_prompt_tokens(self) -> float:
        return max(self.gained(Signal.PROMPT_TOKENS) - self.gained(Signal.CACHED_PROMPT_TOKENS), 0)


def buckets(gains: Mapping[str, float], histogram: str) -> list[tuple[float, str, float]]:
    """Each one's upper bound, its `le` label and its cumulative count, in ascending order."""
    found = []
    for series, count in gains.items():
        name, _, label = series.partition(".le.")
        with suppress(ValueError):
            if name == histogram and not math.isnan(float(label)):
                found.append((float(label), label, count))
    return sorted(found)


def as_count(amount: float) -> int:
    """A server can report any float, and JSON is written with 64-bit integers."""
    return min(round(amount), 2**63 - 1)
