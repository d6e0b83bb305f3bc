"""Steps and collectives as they were traced, in a few figures."""

import numpy as np

from stallscope.signals.series import groups
from stallscope.timeline.trace.assembly import Model, Rank
from stallscope.timeline.trace.lines import PhaseSteps, RankTime
from stallscope.timeline.trace.names import Family
from stallscope.timeline.trace.steps import Phase
from stallscope.whatif.graph.changes import replayed_steps


def summarise_steps(rank: Rank) -> tuple[PhaseSteps, ...]:
    steps, operations = rank.steps, rank.process.operations
    if steps.source is None:
        return ()
    if len(operations):
        end_s = np.full(len(steps) + 1, operations.start_s.min())
        np.maximum.at(end_s, steps.of_operation + 1, operations.end_s)
        edges_s = np.maximum.accumulate(end_s)
    else:
        edges_s = np.append(steps.start_s, rank.host.time_s[-1])
    work_s = np.where(operations.are(Family.COLLECTIVE), operations.length_s, rank.streams.work_s)
    length_s = np.diff(edges_s) - steps.idle.covered().per_slice(edges_s)
    busy_s = np.minimum(np.bincount(steps.of_operation + 1, work_s, len(edges_s))[1:], length_s)
    sizes, replayed = steps.sizes, replayed_steps(rank)
    return tuple(
        PhaseSteps(
            Phase(phase).label,
            len(chosen),
            float(np.median(length_s[chosen]) * 1000),
            float(np.median(busy_s[chosen]) * 1000),
            int(np.median(sizes[chosen])),
            int(replayed[chosen].sum()),
        )
        for phase, chosen in groups(steps.phase).items()
    )


def summarise_ranks(model: Model) -> tuple[RankTime, ...]:
    collectives = model.collectives
    split = (collectives.id >= 0) | (collectives.peer >= 0)
    last = (collectives.id >= 0) & (collectives.waiting_s == 0)
    return tuple(
        RankTime(
            model.ranks[number].process.rank,
            len(chosen),
            float(collectives.waiting_s[chosen].sum()),
            float((collectives.moving_s * split)[chosen].sum()),
            float((collectives.moving_s * ~split)[chosen].sum()),
            int(last[chosen].sum()),
        )
        for number, chosen in groups(collectives.process).items()
    )
