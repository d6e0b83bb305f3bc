"""What bounds the traced program once its findings are fixed."""

import numpy as np

from stallscope.diagnosis.findings import Limit
from stallscope.diagnosis.limit import HOST_BOUND
from stallscope.floors.cost import step_floor
from stallscope.timeline.trace.floors import batch_cost, ranks_of
from stallscope.timeline.trace.graph import PathPart
from stallscope.timeline.trace.steps import Phase
from stallscope.units import duration
from stallscope.whatif.graph.analysis import TraceAnalysis
from stallscope.whatif.graph.replay import Change

_PARTS = {
    "gpu": ("kernels and copies", (PathPart.KERNELS, PathPart.KERNEL_GAPS, PathPart.COPIES)),
    HOST_BOUND: ("the host's work", (PathPart.LAUNCHING, PathPart.HOST_WORK, PathPart.INPUT)),
    "communication": ("collectives and messages", (PathPart.COLLECTIVES,)),
}
# From this share of the kernels' time on, the floor is what bounds them.
_NEAR = 0.5
_BUSY_SHARE = 0.75
_TOO_UNCLEAR = 0.25


def find_limit(trace: TraceAnalysis, fixed: Change) -> Limit | None:
    seconds = trace.seconds_by_state(trace.path(fixed) if fixed else trace.critical)
    shares = {kind: seconds[list(states)].sum() for kind, (_, states) in _PARTS.items()}
    kind = max(shares, key=lambda kind: shares[kind])
    if shares[kind] <= seconds[PathPart.UNEXPLAINED] or (
        kind == HOST_BOUND and trace.unexplained_idle_share > _TOO_UNCLEAR
    ):
        return None
    evidence = f"{shares[kind] / seconds.sum():.0%} of the critical path is {_PARTS[kind][0]}"
    rank = trace.ranks[0]
    busy = (
        rank.streams.work_s[rank.steps.of_operation >= rank.first_step].sum() / trace.unprofiled_s
    )
    if kind == HOST_BOUND and busy >= _BUSY_SHARE and not fixed:
        kind = "gpu"
        evidence = f"it works {min(busy, 1):.0%} of the time, and the host only just keeps up"
    evidence = "with the findings fixed, " * bool(fixed) + evidence
    if kind == HOST_BOUND and not trace.on_gpu:
        return Limit("cpu", evidence)
    bound, floor = _by_model(trace) or _by_kernels(trace) or (None, "")
    return Limit(bound if bound and kind == "gpu" else kind, evidence + floor)


def _by_model(trace: TraceAnalysis) -> tuple[str | None, str] | None:
    rank, model, peaks = trace.ranks[0], trace.run.manifest.question.model, trace.peaks
    if not (model and peaks and rank.steps.batches):
        return None
    steps = rank.steps
    phase = Phase.DECODE if (steps.phase == Phase.DECODE).any() else Phase.PREFILL
    chosen = np.flatnonzero(steps.phase == phase)
    usual = chosen[len(chosen) // 2]
    cost = batch_cost(model, steps.batches[usual], ranks_of(trace.run))
    floor = step_floor(cost, peaks.bytes_per_s, peaks.flops_for(model))
    busy_s = rank.streams.work_s[steps.of_operation == usual].sum()
    if floor.seconds > busy_s:
        return None
    return floor.bound if floor.seconds >= _NEAR * busy_s else None, (
        f". A {phase.label} step's kernels take {duration(busy_s)}, "
        f"{busy_s / floor.seconds:.1f}x the floor of {duration(floor.seconds)} that is estimated "
        f"for its {cost.traffic.total / 1e9:.3g} GB on {peaks.name}"
    )


def _by_kernels(trace: TraceAnalysis) -> tuple[str | None, str] | None:
    floors, busy_s = trace.floors[0], trace.ranks[0].streams.work_s.sum()
    if (
        not trace.peaks
        or not _NEAR * busy_s <= (floor_s := floors.seconds.sum()) <= busy_s
        or not floor_s
    ):
        return None
    memory_s = floors.moved_bytes.sum() / trace.peaks.bytes_per_s
    bound = "memory-bandwidth" if memory_s >= 0.9 * floor_s else "compute"
    return bound, f". The kernels take {busy_s / floor_s:.1f}x the sum of their known floors"
