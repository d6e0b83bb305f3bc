"""How long each replica's steps take beside the others', at the same size of batch."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from stallscope.signals.series import Floats, groups
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State

# Two like replicas differ by this much on a host that is shared.
SLOWER = 1.3
# Batches within about 20% of each other count as one size.
SIZES_PER_DOUBLING = 4

_LEAST_STEPS = 10
_BUFFERED_SHARE = 0.02
_Replica = TypeVar("_Replica")


class Steps(NamedTuple):
    """Each size of batch that a replica ran often, its number of steps, and the time of one."""

    sizes: Floats
    counts: Floats
    step_s: Floats


def step_slowness(timelines: Sequence[RequestTimeline], elasticity: float) -> Floats:
    """Net of the known losses."""
    return compare_steps([_by_size(timeline) for timeline in timelines], elasticity)


def among_peers(
    compare: Callable[[Sequence[_Replica]], Floats], every: Sequence[_Replica], odd: Sequence[bool]
) -> Floats:
    """The `odd` ones are held against all, and the others only against each other."""
    slowness, usual = compare(every), ~np.array(odd)
    if usual.any() and not usual.all():
        slowness[usual] = compare(list(itertools.compress(every, usual)))
    return slowness


def compare_steps(measured: Sequence[Steps], elasticity: float) -> Floats:
    """At least so many times as long as the usual replica's. NaN for one with too few steps.

    A replica that is sent more has larger batches, and for that alone longer steps. So it is
    compared with the most that another could take for its batches: no less for a larger batch, and
    no more than in proportion to the batch's power of `elasticity`.
    """
    sizes = np.unique(np.concatenate([[1.0], *(own.sizes for own in measured)]))
    ceilings_s = [_ceiling_s(sizes, own, elasticity) for own in measured if len(own.sizes)]
    if len(ceilings_s) < 2:
        return np.full(len(measured), np.nan)
    usual_s = np.quantile(ceilings_s, 0.5, axis=0, method="lower")
    return np.array(
        [
            steps @ step_s / (steps @ usual_s[np.searchsorted(sizes, size)])
            if len(size)
            else np.nan
            for size, steps, step_s in measured
        ]
    )


def steps_by_size(classes: Mapping[int, tuple[float, float]]) -> Steps:
    """From the steps and the seconds of each class of batch."""
    rows = [
        (2 ** (key / SIZES_PER_DOUBLING), count, seconds / count)
        for key, (count, seconds) in sorted(classes.items())
        if count >= _LEAST_STEPS
    ]
    return Steps(*np.array(rows).reshape(-1, 3).T)


def _ceiling_s(sizes: Floats, own: Steps, elasticity: float) -> Floats:
    """Between two sizes that it ran, a step's time is near the line through theirs."""
    beyond = np.maximum(sizes / own.sizes[-1], 1) ** elasticity
    return np.asarray(np.interp(sizes, own.sizes, own.step_s) * beyond)


def _by_size(timeline: RequestTimeline) -> Steps:
    # Tokens that a proxy held do not time the steps.
    if timeline.share(State.BUFFERED) >= _BUFFERED_SHARE:
        return steps_by_size({})
    steps, batch = timeline.progress.per_slice(timeline.edges)
    batch += timeline.traffic.occupancy.others_at(timeline.edges[:-1])
    spent_s = timeline.seconds[State.DECODE] + timeline.seconds[State.UNEXPLAINED]
    plain = (steps > 0) & (timeline.prefill_work_s == 0)
    classes = np.rint(np.log2(batch.round().clip(min=1)) * SIZES_PER_DOUBLING)[plain]
    steps, spent_s = steps[plain], spent_s[plain]
    return steps_by_size(
        {k: (steps[m].sum(), spent_s[m].sum()) for k, m in groups(classes).items()}
    )
