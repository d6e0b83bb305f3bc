"""Spreads slices of time over lanes, so that none hides another when they are drawn."""

import heapq

import numpy as np

from stallscope.signals.series import Floats, Ints


class Lanes:
    """No two slices of a lane overlap. Later calls go on where the last one ended."""

    def __init__(self) -> None:
        self._busy: list[tuple[float, int]] = []
        self._free: list[int] = []

    def place(self, starts: Ints | Floats, ends: Ints | Floats) -> Ints:
        """Each slice's lane: the lowest that it fits."""
        order, lanes = np.lexsort((-ends, starts)), np.empty(len(starts), np.int64)
        pairs = zip(starts[order].tolist(), ends[order].tolist(), strict=True)
        lanes[order] = np.fromiter((self._take(*pair) for pair in pairs), np.int64, len(order))
        return lanes

    def _take(self, start: float, end: float) -> int:
        while self._busy and self._busy[0][0] <= start:
            heapq.heappush(self._free, heapq.heappop(self._busy)[1])
        lane = heapq.heappop(self._free) if self._free else len(self._busy)
        heapq.heappush(self._busy, (end, lane))
        return lane


class NestingLanes(Lanes):
    """A slice may also lie wholly inside another, as a call lies inside its caller."""

    def __init__(self) -> None:
        self._open_ends: list[list[float]] = []

    def _take(self, start: float, end: float) -> int:
        for lane, ends in enumerate(self._open_ends):
            while ends and ends[-1] <= start:
                ends.pop()
            if not ends or end <= ends[-1]:
                ends.append(end)
                return lane
        self._open_ends.append([end])
        return len(self._open_ends) - 1
