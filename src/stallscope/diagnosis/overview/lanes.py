"""The lanes of a timeline, and thinning that keeps their spikes."""

from collections.abc import Sequence

import msgspec
import numpy as np

from stallscope.signals.series import Floats, Ints, Total, ratio

MOST_PIECES = 3000


class Curve(msgspec.Struct, frozen=True):
    """`values[i]` holds from `edges_s[i]` to the next."""

    name: str
    edges_s: list[float]
    values: list[float]


class Stack(msgspec.Struct, frozen=True):
    edges_s: list[float]
    layers: dict[str, list[float]]


class Spikes(msgspec.Struct, frozen=True):
    """Events of one kind. Each is drawn as high as it is long."""

    name: str
    starts_s: list[float]
    lengths_ms: list[float]
    notes: Sequence[str] = ()


class Lane(msgspec.Struct, frozen=True):
    """Without a `top`, the scale follows what is in view. Lanes of one title are drawn together."""

    title: str
    unit: str
    label: str = ""
    top: float | None = None
    stack: Stack | None = None
    spikes: Sequence[Spikes] = ()
    curves: Sequence[Curve] = ()
    note: str = ""


class Axis(msgspec.Struct, frozen=True):
    """The span of the load, in the run's seconds."""

    from_s: float
    until_s: float

    @property
    def length_s(self) -> float:
        return self.until_s - self.from_s

    def place(self, times_s: Floats) -> list[float]:
        return rounded(times_s - self.from_s, 5)

    def inner(self, edges: Floats) -> Floats:
        return np.unique(
            np.append(edges, (self.from_s, self.until_s)).clip(self.from_s, self.until_s)
        )

    def edges(self, exact: Floats, weights: Floats) -> Floats:
        """`exact` if they are few, or else even ones and those of the weightiest slices."""
        if len(exact) <= 3 * MOST_PIECES:
            return self.inner(exact)
        kept = np.argsort(weights)[-MOST_PIECES:]
        even = np.linspace(self.from_s, self.until_s, MOST_PIECES)
        return self.inner(np.concatenate([even, exact[kept], exact[kept + 1]]))

    def bins(self, times_s: Floats, count: int) -> Ints:
        place = ratio(times_s - self.from_s, self.length_s) * count
        return place.clip(0, count - 1).astype(np.int64)

    def percentages(self, edges: Floats, seconds: dict[str, Floats]) -> Stack:
        """`seconds` has an amount for each slice."""
        layers = {
            name: 100 * ratio(each, np.diff(edges)).clip(0, 1) for name, each in seconds.items()
        }
        seen = {name: rounded(layer, 1) for name, layer in layers.items() if (layer >= 0.5).any()}
        return Stack(self.place(edges), seen)

    def gauge(self, name: str, times_s: Floats, values: Floats) -> list[Curve]:
        """Each reading holds until the next. None unless one falls before the axis ends."""
        first = max(int(np.searchsorted(times_s, self.from_s, "right")) - 1, 0)
        kept = np.arange(first, np.searchsorted(times_s, self.until_s))
        if len(kept) > MOST_PIECES:
            bins = self.bins(times_s[kept], MOST_PIECES // 2)
            kept = kept[np.union1d(peaks(bins, values[kept]), peaks(bins, -values[kept]))]
        edges = np.append(times_s[kept].clip(min=self.from_s), self.until_s)
        return [Curve(name, self.place(edges), rounded(values[kept], 3))] * bool(len(kept))

    def rate(self, name: str, total: Total, factor: float) -> list[Curve]:
        edges = self.inner(total.times)
        return self.gauge(name, edges[:-1], factor * ratio(total.per_slice(edges), np.diff(edges)))


def peaks(bins: Ints, values: Floats) -> Ints:
    """The place of the largest value in each bin."""
    order = np.lexsort((-values, bins))
    return order[np.diff(bins[order], prepend=-1) > 0]


def rounded(values: Floats, digits: int) -> list[float]:
    return [float(value) for value in values.round(digits)]
