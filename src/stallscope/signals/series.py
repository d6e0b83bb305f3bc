"""Interval arithmetic. Times in the analysis are float seconds since the run started."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stallscope.run.clock import NS_PER_S
from stallscope.run.reader import Run
from stallscope.run.tables import Row

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Range(NamedTuple):
    low: float
    likely: float
    high: float


NOTHING = Range(0, 0, 0)


def run_seconds(run: Run, times_ns: ArrayLike) -> Floats:
    return (np.asarray(times_ns, np.int64) - run.manifest.started_ns) / NS_PER_S


def row_times_s(run: Run, table: type[Row], column: str = "time_ns") -> Floats:
    return run_seconds(run, run.column(table, column))


@dataclass(frozen=True)
class Total:
    """A running total: linear between its readings, flat before the first and after the last."""

    times: Floats
    values: Floats

    @classmethod
    def of_slices(cls, edges: Floats, amounts: Floats) -> Self:
        return cls(edges, np.concatenate([[0.0], np.cumsum(amounts)]))

    def at(self, times: ArrayLike) -> Floats:
        if not len(self.times):
            return np.zeros(np.shape(times))
        return np.asarray(np.interp(np.asarray(times, float), self.times, self.values))

    def between(self, starts: ArrayLike, ends: ArrayLike) -> Floats:
        return self.at(ends) - self.at(starts)

    def per_slice(self, edges: Floats) -> Floats:
        return np.diff(self.at(edges))


@dataclass(frozen=True)
class Level:
    """A step function: `levels[i]` holds from `times[i]` until `times[i + 1]`."""

    times: Floats
    levels: Floats

    @classmethod
    def of_intervals(cls, starts: Floats, ends: Floats, weights: ArrayLike = 1.0) -> Self:
        """The sum of the weights of the intervals that are open."""
        weights = np.broadcast_to(np.asarray(weights, float), starts.shape)
        times, position = np.unique(np.concatenate([starts, ends]), return_inverse=True)
        changes = np.bincount(position, np.concatenate([weights, -weights]), len(times))
        opened = np.bincount(position, np.repeat([1, -1], len(starts)), len(times))
        # Where nothing is open the sum is exactly zero, whatever rounding has left.
        return cls(times, np.where(np.cumsum(opened) > 0, np.cumsum(changes), 0.0))

    @classmethod
    def of_events(cls, times: Floats, amounts: Floats) -> Self:
        """The sum of the amounts so far."""
        order = np.argsort(times)
        return cls(times[order], np.cumsum(amounts[order], dtype=float))

    def at(self, times: ArrayLike) -> Floats:
        padded = np.concatenate([[0.0], self.levels])
        return np.asarray(padded[np.searchsorted(self.times, np.asarray(times), side="right")])

    def integral(self) -> Total:
        return Total.of_slices(self.times, self.levels[:-1] * np.diff(self.times))

    def occupied(self) -> "Level":
        """1 where the level is above zero."""
        return Level(self.times, (self.levels > 0).astype(float))


@dataclass(frozen=True)
class Columns:
    """A table: its arrays have one length, and the first field is one of them."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def where(self, chosen: Flags | Ints) -> Self:
        arrays = {name: a for name, a in vars(self).items() if isinstance(a, np.ndarray)}
        return replace(self, **{name: array[chosen] for name, array in arrays.items()})

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))


@dataclass(frozen=True)
class Intervals(Columns):
    """Spans of time, which may overlap. A subclass adds columns that say whose they are."""

    start_s: Floats
    end_s: Floats

    @staticmethod
    def of_rows(run: Run, table: type[Row]) -> "Intervals":
        return Intervals(row_times_s(run, table, "start_ns"), row_times_s(run, table, "end_ns"))

    @property
    def length_s(self) -> Floats:
        return self.end_s - self.start_s

    def of(self, total: Total) -> Floats:
        return total.between(self.start_s, self.end_s)

    def level(self, weights: ArrayLike = 1.0) -> Level:
        return Level.of_intervals(self.start_s, self.end_s, weights)

    def covered(self) -> Total:
        """The time in which at least one is open."""
        return self.level().occupied().integral()

    def contains(self, times_s: Floats) -> Flags:
        """An interval has its end, but not its start."""
        opened = np.searchsorted(np.sort(self.start_s), times_s)
        return np.asarray(opened > np.searchsorted(np.sort(self.end_s), times_s))

    def clipped(self, from_s: float, until_s: float) -> Self:
        start_s, end_s = self.start_s.clip(from_s, until_s), self.end_s.clip(from_s, until_s)
        return replace(self, start_s=start_s, end_s=end_s)


def ratio(above: ArrayLike, below: ArrayLike) -> Floats:
    """Zero where there is nothing to divide by."""
    above, below = np.broadcast_arrays(np.asarray(above, float), np.asarray(below, float))
    return np.asarray(np.divide(above, below, out=np.zeros(above.shape), where=below > 0))


def around(edges: Floats, amounts: Floats, reach_s: float) -> Floats:
    """For each slice, the amount that falls within `reach_s` of it."""
    return Total.of_slices(edges, amounts).between(edges[:-1] - reach_s, edges[1:] + reach_s)


def settle_backwards(amounts: Floats, capacity: Floats) -> Floats:
    """Move what exceeds a slice's capacity into the slices before it.

    The kernel counts a wait when it ends, so one reading can hold several intervals' worth.
    """
    overflow = np.cumsum((amounts - capacity)[::-1])
    carried = (overflow - np.minimum(np.minimum.accumulate(overflow), 0))[::-1]
    return np.asarray(amounts + np.append(carried[1:], 0.0) - carried)


def slot_free_s(started_s: Floats, ended_s: Floats, slots: int | None) -> Floats:
    """When each one's slot is free: the k-th to start takes that of the (k - slots)-th to end."""
    free_s = np.full(len(started_s), -np.inf)
    if slots and slots < len(started_s):
        free_s[np.argsort(started_s, kind="stable")[slots:]] = np.sort(ended_s)[:-slots]
    return free_s


def weighted_quantile(values: Floats, weights: Floats, quantile: float) -> float:
    order = np.argsort(values)
    reached = np.cumsum(weights[order])
    return float(values[order][np.searchsorted(reached, quantile * reached[-1])])


def groups(keys: NDArray[Any]) -> dict[Any, Ints]:
    """The positions of each key, in their order."""
    unique, position, counts = np.unique(keys, return_inverse=True, return_counts=True)
    members = np.split(np.argsort(position, kind="stable"), np.cumsum(counts)[:-1])
    return dict(zip(unique.tolist(), members, strict=False))


def true_runs(flags: Flags) -> Ints:
    """The start and the end of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def next_time_s(marks_s: Floats, times_s: Floats) -> Floats:
    """The first of the sorted `marks_s` at or after each time, or infinity."""
    return np.append(marks_s, np.inf)[np.searchsorted(marks_s, times_s)]


def totals_by(names: NDArray[Any], amounts: Floats) -> list[tuple[str, int, float]]:
    """Each name with its count and its sum, the largest sum first."""
    totals = [(name, len(rows), float(amounts[rows].sum())) for name, rows in groups(names).items()]
    return sorted(totals, key=lambda total: -total[2])


def known(value: int) -> int | None:
    """Tables mark what was not read with a negative number."""
    return value if value >= 0 else None
