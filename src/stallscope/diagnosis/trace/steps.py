"""The mean step of each kind along the critical path, by class of kernel and reason for idling."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stallscope.signals.series import groups
from stallscope.timeline.steps.kernels import DecodeKernels
from stallscope.timeline.trace.graph import PathPart
from stallscope.timeline.trace.steps import Phase
from stallscope.whatif.graph.analysis import TraceAnalysis

_TERMS = {PathPart.COLLECTIVES.label: "communication"}


@dataclass(frozen=True)
class MeanStep:
    """`terms_ms` add up to it, without the profiler's cost. `kernels` has each class's longest.

    `tokens` and `context_tokens` are 0 unless the engine marked its steps with them.
    """

    phase: str
    count: int
    terms_ms: dict[str, float]
    kernels: dict[str, str]
    tokens: float
    context_tokens: float


def mean_steps(trace: TraceAnalysis) -> Iterator[MeanStep]:
    steps, first, budget = trace.ranks[0].steps, trace.ranks[0].first_step, trace.budget()
    for number, places in groups(steps.phase[first:]).items():
        phase, kernels = Phase(number).label, _critical_kernels(trace, number)
        lines = (line for line in budget if line.phase == phase)
        terms_s = {_TERMS.get(line.state, line.state): line.seconds for line in lines}
        classes, whole_s = kernels.by_class(), kernels.as_ran_s(kernels.took_s)
        kernels_s = terms_s.pop(PathPart.KERNELS.label, 0.0) if whole_s else 0.0
        for kind, names in classes.items():
            terms_s[kind] = terms_s.get(kind, 0.0) + kernels_s * kernels.as_ran_s(names) / whole_s
        batches = [steps.batches[first + place] for place in places] if steps.batches else []
        yield MeanStep(
            phase,
            len(places),
            {term: 1000 * s / len(places) for term, s in terms_s.items()},
            {kind: max(own, key=lambda n: kernels.as_ran_s([n])) for kind, own in classes.items()},
            sum(one.prefill_tokens + one.decode_tokens for one in batches) / len(places),
            sum(one.context_tokens / max(one.decode_tokens, 1) for one in batches) / len(places),
        )


def _critical_kernels(trace: TraceAnalysis, phase: int) -> DecodeKernels:
    took_s: dict[str, list[float]] = {}
    for rank in trace.ranks:
        operations, steps = rank.process.operations, rank.steps
        own = operations.is_kernel & (steps.phase[steps.of_operation.clip(min=0)] == phase)
        work_s = np.bincount(operations.name, trace.critical.work_s[rank.streams.node] * own)
        for code in np.flatnonzero(work_s > 0):
            took_s.setdefault(operations.names[code], []).append(work_s[code])
    return DecodeKernels(0, np.zeros(0, bool), 1, {n: np.array(s) for n, s in took_s.items()})
