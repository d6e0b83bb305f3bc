"""How long each replica's steps take beside the others', at the same size of batch."""

from collections.abc import Sequence

import numpy as np

from stallscope.signals.series import Floats, groups
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import State

_LEAST_STEPS = 10
# Batches within about 20% of each other count as one size.
_SIZES_PER_DOUBLING = 4


def step_slowness(timelines: Sequence[RequestTimeline]) -> Floats:
    """At least so many times as long as the usual replica's. NaN for one with too few steps.

    A replica that is sent more has larger batches, and for that alone longer steps. So it is
    compared with the most that another could take for its batches: no less for a larger batch, and
    no more than in proportion.
    """
    measured = [_by_size(timeline) for timeline in timelines]
    sizes = np.unique(np.concatenate([[1.0], *(own[0] for own in measured)]))
    ceilings_s = [_ceiling_s(sizes, size, step_s) for size, _, step_s in measured if len(size)]
    if len(ceilings_s) < 2:
        return np.full(len(timelines), np.nan)
    usual_s = np.quantile(ceilings_s, 0.5, axis=0, method="lower")
    return np.array(
        [
            steps @ step_s / (steps @ usual_s[np.searchsorted(sizes, size)])
            if len(size)
            else np.nan
            for size, steps, step_s in measured
        ]
    )


def _ceiling_s(sizes: Floats, size: Floats, step_s: Floats) -> Floats:
    """Between two sizes that it ran, a step's time is near the line through theirs."""
    return np.asarray(np.interp(sizes, size, step_s) * np.maximum(sizes / size[-1], 1))


def _by_size(timeline: RequestTimeline) -> tuple[Floats, Floats, Floats]:
    """Each size of batch that it ran often, its steps, and a step's time net of known losses."""
    steps, batch = timeline.progress.per_slice(timeline.edges)
    batch += timeline.traffic.occupancy.others_at(timeline.edges[:-1])
    spent_s = timeline.seconds[State.DECODE] + timeline.seconds[State.UNEXPLAINED]
    plain = (steps > 0) & (timeline.prefill_work_s == 0)
    classes = np.rint(np.log2(batch.round().clip(min=1)) * _SIZES_PER_DOUBLING)[plain]
    rows = [
        (2 ** (key / _SIZES_PER_DOUBLING), count, spent_s[plain][members].sum() / count)
        for key, members in groups(classes).items()
        if (count := steps[plain][members].sum()) >= _LEAST_STEPS
    ]
    size, counts, step_s = np.array(rows).reshape(-1, 3).T
    return size, counts, step_s
