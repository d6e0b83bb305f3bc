"""Runs of small kernels, and what fusing them would leave."""

from dataclasses import dataclass

import numpy as np

from stallscope.signals.series import Flags, Ints, ratio
from stallscope.timeline.assumptions import KERNELS_FUSED
from stallscope.timeline.trace.assembly import Rank
from stallscope.timeline.trace.lines import FusableRun
from stallscope.timeline.trace.names import Family, label_of
from stallscope.whatif.graph.replay import Change

_LIGHT_S = 25e-6
# A kernel of unknown kind that is this short is mostly its own start and end.
_TINY_S = 3e-6
_FEWEST = 3
_RUNS_LISTED = 5
_LONGEST_RUN_NAMED = 12
# A reduction or a change of shape ends a fused kernel, so about this many become one.
_FUSED_INTO_ONE = round(KERNELS_FUSED.value)


@dataclass(frozen=True)
class Runs:
    """`operations` holds one run after the other, each from its place in `firsts`."""

    operations: Ints
    firsts: Ints

    @property
    def sizes(self) -> Ints:
        return np.diff(self.firsts, append=len(self.operations))


def small_runs(rank: Rank) -> Runs:
    operations, length_s = rank.process.operations, rank.process.operations.length_s
    light = operations.are(Family.ELEMENTWISE, Family.REDUCTION, Family.GATHER)
    tiny = operations.are(Family.OTHER) & (length_s < _TINY_S)
    return runs_of(rank, light & (length_s < _LIGHT_S) | tiny, _FEWEST)


def runs_of(rank: Rank, chosen: Flags, fewest: int) -> Runs:
    joins = chosen & np.roll(chosen, 1) & ~rank.process.operations.opens_stream
    joins &= np.diff(rank.steps.of_operation, prepend=-2) == 0
    inside = np.flatnonzero(chosen)
    run = np.cumsum(~joins[inside])
    inside = inside[np.bincount(run)[run] >= fewest]
    return Runs(inside, np.flatnonzero(~joins[inside]))


def fused(rank: Rank, runs: Runs, into_one: int = _FUSED_INTO_ONE) -> Change:
    """A fused kernel takes as long as the mean of its parts, and no run less than its longest.

    The other kernels go, with their gaps and their launches.
    """
    streams, host, sizes = rank.streams, rank.host, runs.sizes
    run = np.repeat(np.arange(len(sizes)), sizes)
    by_length = runs.operations[np.lexsort((-streams.work_s[runs.operations], run))]
    place = np.arange(len(run)) - runs.firsts[run]
    left, work_s = np.ceil(sizes / into_one), streams.work_s[by_length]
    gone = by_length[place >= left[run]]
    whole_s = np.bincount(run, work_s, len(sizes))
    needed_s = np.maximum(whole_s * left / sizes, work_s[runs.firsts])
    saved_s = work_s * (1 - ratio(needed_s, whole_s))[run]
    call = rank.process.operations.call
    own_launch = gone[(call[gone] >= 0) & (np.bincount(call + 1)[call[gone] + 1] == 1)]
    launches = host.place(rank.issue_s[call[own_launch]])
    return Change(
        work=(
            (streams.node[by_length], saved_s),
            (host.node[launches], host.dispatch_s[launches]),
        ),
        lag=((streams.entry[gone], np.minimum(streams.lag_s[gone], streams.usual_gap_s)),),
    )


def fusable_runs(rank: Rank) -> tuple[FusableRun, ...]:
    operations, runs = rank.process.operations, small_runs(rank)
    if not len(runs.firsts):
        return ()
    names, sizes = operations.name[runs.operations], runs.sizes
    each_us = np.add.reduceat(operations.length_s[runs.operations], runs.firsts) * 1e6
    place = np.arange(len(names)) - np.repeat(runs.firsts, sizes)
    # Tells sequences apart without a Python object for each run.
    signature = np.add.reduceat(np.sin(names * 1.7 + 0.3) * np.cos(place * 2.3 + 0.1), runs.firsts)
    _, first, kind, counts = np.unique(signature, True, True, True)
    total_us, listed = np.bincount(kind, each_us), []
    for k in np.argsort(-total_us)[:_RUNS_LISTED]:
        start, length = runs.firsts[first[k]], int(sizes[first[k]])
        codes = names[start : start + min(length, _LONGEST_RUN_NAMED)]
        labels = tuple(label_of(operations.names[code]) for code in codes)
        listed.append(FusableRun(labels, length, int(counts[k]), float(total_us[k] / counts[k])))
    return tuple(listed)
