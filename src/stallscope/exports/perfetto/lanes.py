"""Spreads a track's slices over lanes. Perfetto drops a slice that half overlaps another."""

import heapq

import numpy as np

from stallscope.analysis.series import Ints


class Lanes:
    """No two slices of a lane overlap. Later calls go on where the last one ended."""

    def __init__(self) -> None:
        self._busy: list[tuple[int, int]] = []
        self._free: list[int] = []

    def place(self, start_ns: Ints, end_ns: Ints) -> Ints:
        """Each slice's lane: the lowest that it fits."""
        order, lanes = np.lexsort((-end_ns, start_ns)), np.empty(len(start_ns), np.int64)
        pairs = zip(map(int, start_ns[order]), map(int, end_ns[order]), strict=True)
        lanes[order] = np.fromiter((self._take(*pair) for pair in pairs), np.int64, len(order))
        return lanes

    def _take(self, start_ns: int, end_ns: int) -> int:
        while self._busy and self._busy[0][0] <= start_ns:
            heapq.heappush(self._free, heapq.heappop(self._busy)[1])
        lane = heapq.heappop(self._free) if self._free else len(self._busy)
        heapq.heappush(self._busy, (end_ns, lane))
        return lane


class NestingLanes(Lanes):
    """A slice may also lie wholly inside another, as a call lies inside its caller."""

    def __init__(self) -> None:
        self._open_ends: list[list[int]] = []

    def _take(self, start_ns: int, end_ns: int) -> int:
        for lane, ends in enumerate(self._open_ends):
            while ends and ends[-1] <= start_ns:
                ends.pop()
            if not ends or end_ns <= ends[-1]:
                ends.append(end_ns)
                return lane
        self._open_ends.append([end_ns])
        return len(self._open_ends) - 1
