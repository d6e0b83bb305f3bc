"""The lanes of a timeline, and thinning that keeps their spikes."""

from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from stallscope.signals.series import Floats, Intervals, Ints, Total, ratio
from stallscope.units import counted

MOST_PIECES = 3000
# Of replicas or ranks in one lane.
MOST_ROWS = 8


class Curve(msgspec.Struct, frozen=True):
    """`values[i]` holds from `edges_s[i]` to the next, or if `sampled`, only at that moment."""

    name: str
    edges_s: list[float]
    values: list[float]
    sampled: bool = False


class Stack(msgspec.Struct, frozen=True):
    edges_s: list[float]
    layers: dict[str, list[float]]


class Spikes(msgspec.Struct, frozen=True):
    """Events of one kind. They have the fill of `state`, or else that of their name."""

    name: str
    starts_s: list[float]
    lengths_ms: list[float]
    notes: Sequence[str] = ()
    state: str = ""


class Lane(msgspec.Struct, frozen=True):
    """Without a `top`, the scale follows what is in view. Lanes of one title are drawn together.

    A spike is as high as it is long, unless the lane is `flat`.
    """

    title: str
    unit: str
    label: str = ""
    top: float | None = None
    stack: Stack | None = None
    spikes: Sequence[Spikes] = ()
    curves: Sequence[Curve] = ()
    note: str = ""
    flat: bool = False

    @property
    def is_drawn(self) -> bool:
        return bool((self.stack and self.stack.layers) or self.spikes or self.curves)

    @property
    def highest(self) -> float:
        layers = list(self.stack.layers.values()) if self.stack else []
        others = [*(curve.values for curve in self.curves), *(s.lengths_ms for s in self.spikes)]
        return float(np.concatenate([[0], np.sum(layers or [[0]], axis=0), *others]).max())


class Axis(msgspec.Struct, frozen=True):
    """The span that is drawn, in the run's seconds, and the digits that those keep."""

    from_s: float
    until_s: float
    digits: int = 5

    @property
    def length_s(self) -> float:
        return self.until_s - self.from_s

    def place(self, times_s: Floats) -> list[float]:
        return rounded(times_s - self.from_s, self.digits)

    def spikes(self, name: str, spans: Intervals, notes: Sequence[str]) -> Spikes:
        """Cut off at the ends of the axis."""
        inside = spans.clipped(self.from_s, self.until_s)
        lengths_ms = rounded(1000 * inside.length_s, max(self.digits - 3, 3))
        return Spikes(name, self.place(inside.start_s), lengths_ms, notes)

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
        kept = self._extremes(kept, times_s, values)
        edges = np.append(times_s[kept].clip(min=self.from_s), self.until_s)
        return [Curve(name, self.place(edges), rounded(values[kept], 3))] * bool(len(kept))

    def samples(self, name: str, times_s: Floats, values: Floats) -> list[Curve]:
        """For what changes much between two readings, so that none may be taken to hold."""
        kept = np.flatnonzero((times_s >= self.from_s) & (times_s <= self.until_s))
        kept = self._extremes(kept[times_s[kept].argsort()], times_s, values)
        curve = Curve(name, self.place(times_s[kept]), rounded(values[kept], 3), sampled=True)
        return [curve] * bool(len(kept))

    def _extremes(self, kept: Ints, times_s: Floats, values: Floats) -> Ints:
        if len(kept) <= MOST_PIECES:
            return kept
        bins = self.bins(times_s[kept], MOST_PIECES // 2)
        return kept[np.union1d(peaks(bins, values[kept]), peaks(bins, -values[kept]))]

    def rate(self, name: str, total: Total, factor: float) -> list[Curve]:
        edges = self.inner(total.times)
        return self.gauge(name, edges[:-1], factor * ratio(total.per_slice(edges), np.diff(edges)))


def side_by_side(own: Mapping[str, Sequence[Lane]], count: int, noun: str) -> list[Lane]:
    """The lanes of some of `count` replicas or ranks, as rows that share a title and a scale."""
    by_title: dict[str, list[Lane]] = {}
    for name, lanes in own.items():
        for lane in lanes:
            row = msgspec.structs.replace(lane, label=" ".join(filter(None, (name, lane.label))))
            by_title.setdefault(lane.title, []).extend([row] * lane.is_drawn)
    every = []
    for rows in filter(None, by_title.values()):
        top = rows[0].top or max(row.highest for row in rows) or 1
        scale = f"{top:.3g}" if top < 100 else f"{top:,.0f}"
        notes = [
            next(filter(None, (row.note for row in rows)), ""),
            f"each from 0 to {scale}" * (not rows[0].flat and top != 100),
            f"{len(own)} of {counted(count, noun)}" * (len(own) < count),
        ]
        note = "; ".join(filter(None, notes))
        every += [msgspec.structs.replace(row, top=top, note=note) for row in rows]
    return every


def peaks(bins: Ints, values: Floats) -> Ints:
    """The place of the largest value in each bin."""
    order = np.lexsort((-values, bins))
    return order[np.diff(bins[order], prepend=-1) > 0]


def rounded(values: Floats, digits: int) -> list[float]:
    return [float(value) for value in values.round(digits)]
