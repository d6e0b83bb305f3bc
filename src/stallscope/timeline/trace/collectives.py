"""Matches each collective across ranks, and splits its time into waiting and transfer.

A collective ends at about one moment everywhere, so the rank that spent least time in it arrived
last. That needs no common clock. Sends and receives do.
"""

from dataclasses import dataclass

import numpy as np

from stallscope.signals.series import Floats, Intervals, Ints, groups
from stallscope.timeline.trace.comm_ops import CommOps, Pattern
from stallscope.timeline.trace.events import Codes

_MOST_SHIFT = 64
# The shares of two ranks' collectives that must end together, for each way of pairing them.
_IN_ORDER, _BY_CLOCK = 0.7, 0.4
# The ends of one collective agree within the first, and this share of its length.
_SAME_END_S = 50e-6
_SAME_END_ON_HOST_S = 2e-3
_SAME_END_SHARE = 0.2
# Beyond this, the files are of different moments, and not of hosts whose clocks differ.
_MOST_OFFSET_S = 1.0


@dataclass(frozen=True)
class MatchedCollectives(Intervals):
    """A row for each communication operation of each process. -1 stands for none.

    The ranks' parts of one collective share an `id`, and a send or receive has a `peer`.
    """

    process: Ints
    id: Ints
    peer: Ints
    waiting_s: Floats

    @property
    def moving_s(self) -> Floats:
        return self.length_s - self.waiting_s


def match_collectives(every: list[CommOps]) -> MatchedCollectives:
    process = np.repeat(np.arange(len(every)), [len(comm_ops) for comm_ops in every])
    ops = CommOps.concatenate(every)
    start_s, end_s, length_s = ops.start_s, ops.end_s, ops.length_s
    ids, collective = np.full(len(ops), -1), np.flatnonzero(ops.pattern <= Pattern.ROOTED)
    tolerance_s = np.where(ops.operation < 0, _SAME_END_ON_HOST_S, _SAME_END_S)
    tolerance_s += _SAME_END_SHARE * length_s
    for indices in (collective[rows] for rows in groups(ops.key[collective]).values()):
        ranks = [indices[rows] for rows in groups(process[indices]).values()]
        _match_ranks(ranks, end_s, tolerance_s, ids)
    shortest_s = np.full(len(process) + 1, np.inf)
    np.minimum.at(shortest_s, ids, length_s)
    waiting_s = np.where(ids >= 0, length_s - shortest_s[ids], 0.0)
    peer = _pair(process, ops.pattern, start_s, end_s)
    arrived_s = np.where((peer >= 0) & (start_s[peer] < end_s), start_s[peer], start_s)
    waiting_s += (arrived_s - start_s).clip(min=0)
    return MatchedCollectives(start_s, end_s, process, ids, peer, waiting_s)


def _match_ranks(ranks: list[Ints], end_s: Floats, tolerance_s: Floats, ids: Ints) -> None:
    """Ranks whose ends do not line up with the first's are in another group of the same name."""
    while len(ranks) > 1:
        first, *others = ranks
        ranks = []
        for other in others:
            ours, theirs = _aligned(first, other, end_s)
            apart_s = end_s[theirs] - end_s[ours]
            offset_s = np.median(apart_s)
            together = np.abs(apart_s - offset_s) <= tolerance_s[[ours, theirs]].max(axis=0)
            if together.mean() <= _IN_ORDER or abs(offset_s) > _MOST_OFFSET_S:
                # One trace has lost events. Only the clock can help then.
                ours, theirs = _nearest(first, other, end_s), other
                apart_s = np.abs(end_s[theirs] - end_s[ours])
                together = apart_s <= np.minimum(tolerance_s[theirs], _SAME_END_ON_HOST_S)
            if together.mean() >= _BY_CLOCK:
                ids[ours[together]] = ids[theirs[together]] = ours[together]
            else:
                ranks.append(other)


def _nearest(among: Ints, to: Ints, end_s: Floats) -> Ints:
    among = among[np.argsort(end_s[among])]
    return among[np.searchsorted((end_s[among[1:]] + end_s[among[:-1]]) / 2, end_s[to])]


def _aligned(first: Ints, other: Ints, end_s: Floats) -> tuple[Ints, Ints]:
    """Profilers start at different moments. The right shift leaves the ends evenly apart."""

    def shifted(by: int) -> tuple[Ints, Ints]:
        ours, theirs = first[max(by, 0) :], other[max(-by, 0) :]
        return ours[: len(theirs)], theirs[: len(ours)]

    def error_s(by: int) -> float:
        ours, theirs = (indices[:512] for indices in shifted(by))
        apart_s = end_s[theirs] - end_s[ours]
        offset_s = np.median(apart_s)
        spread_s = np.mean(np.abs(apart_s - offset_s)) * (min(len(first), 512) / len(ours)) ** 2
        # Equal counts most likely began together, whatever the clocks say.
        return float(spread_s + abs(offset_s) / 100 * (by != 0 or len(first) != len(other)))

    by_clock = np.searchsorted(end_s[first], end_s[other[0]])
    by_clock -= np.searchsorted(end_s[other], end_s[first[0]])
    reach = min(_MOST_SHIFT, min(len(first), len(other)) // 2)
    shifts = {0, *range(by_clock - reach, by_clock + reach + 1)}
    return shifted(min((by for by in shifts if -len(other) < by < len(first)), key=error_s))


def _pair(process: Ints, pattern: Codes, start_s: Floats, end_s: Floats) -> Ints:
    """Each receive with the send of another process that ended nearest to it."""
    peer, sends = np.full(len(process), -1), np.flatnonzero(pattern == Pattern.SEND)
    sends = sends[np.argsort(end_s[sends])]
    for own in np.unique(process[pattern == Pattern.RECEIVE]):
        receives = np.flatnonzero((process == own) & (pattern == Pattern.RECEIVE))
        if not len(theirs := sends[process[sends] != own]):
            continue
        after = np.searchsorted(end_s[theirs], end_s[receives])
        near = theirs[np.clip([after - 1, after], 0, len(theirs) - 1)]
        apart_s = np.abs(end_s[near] - end_s[receives])
        apart_s[start_s[near] > end_s[receives]] = np.inf
        found = np.isfinite(apart_s.min(axis=0))
        nearest = np.choose(apart_s.argmin(axis=0), near)[found]
        peer[receives[found]], peer[nearest] = nearest, receives[found]
    return peer
