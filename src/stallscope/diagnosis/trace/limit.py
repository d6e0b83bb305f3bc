"""What bounds the traced program once its findings are fixed."""

import numpy as np

from stallscope.diagnosis.findings import Limit, duration
from stallscope.floors.cost import step_floor
from stallscope.timeline.trace.floors import batch_cost, ranks_of
from stallscope.timeline.trace.graph import State
from stallscope.timeline.trace.steps import Phase
from stallscope.whatif.graph.analysis import Study
from stallscope.whatif.graph.replay import Change

_PARTS = {
    "gpu": ("kernels and copies", (State.KERNELS, State.KERNEL_GAPS, State.COPIES)),
    "host-work": ("the host's work", (State.LAUNCHING, State.HOST_WORK, State.INPUT)),
    "communication": ("collectives and messages", (State.COLLECTIVES,)),
}
# From this share of the kernels' time on, the floor is what bounds them.
_NEAR = 0.5
_BUSY_SHARE = 0.75
_TOO_UNCLEAR = 0.25


def find_limit(study: Study, fixed: Change) -> Limit | None:
    seconds = study.seconds_by_state(study.path(fixed) if fixed else study.critical)
    shares = {kind: seconds[list(states)].sum() for kind, (_, states) in _PARTS.items()}
    kind = max(shares, key=lambda kind: shares[kind])
    if shares[kind] <= seconds[State.UNEXPLAINED] or (
        kind == "host-work" and study.unexplained_idle_share > _TOO_UNCLEAR
    ):
        return None
    evidence = f"{shares[kind] / seconds.sum():.0%} of the critical path is {_PARTS[kind][0]}"
    rank = study.ranks[0]
    busy = rank.streams.work_s[rank.steps.of_operation >= rank.first_step].sum() / study.usual_s
    if kind == "host-work" and busy >= _BUSY_SHARE and not fixed:
        kind, evidence = (
            "gpu",
            f"it works {min(busy, 1):.0%} of the time, and the host only just keeps up",
        )
    evidence = "with the findings fixed, " * bool(fixed) + evidence
    if kind == "host-work" and not study.on_gpu:
        return Limit("cpu", evidence)
    bound, floor = _by_model(study) or _by_kernels(study) or (None, "")
    return Limit(bound if bound and kind == "gpu" else kind, evidence + floor)


def _by_model(study: Study) -> tuple[str | None, str] | None:
    rank, model, peaks = study.ranks[0], study.run.manifest.question.model, study.peaks
    if not (model and peaks and rank.steps.batches):
        return None
    steps = rank.steps
    phase = Phase.DECODE if (steps.phase == Phase.DECODE).any() else Phase.PREFILL
    chosen = np.flatnonzero(steps.phase == phase)
    usual = chosen[len(chosen) // 2]
    cost = batch_cost(model, steps.batches[usual], ranks_of(study.run))
    floor = step_floor(cost, peaks.bytes_per_s, peaks.flops_for(model))
    busy_s = rank.streams.work_s[steps.of_operation == usual].sum()
    if floor.seconds > busy_s:
        return None
    return floor.bound if floor.seconds >= _NEAR * busy_s else None, (
        f". A {phase.name.lower()} step's kernels take {duration(busy_s)}, "
        f"{busy_s / floor.seconds:.1f}x the floor of {duration(floor.seconds)} that is estimated "
        f"for its {cost.traffic.total / 1e9:.3g} GB on {peaks.name}"
    )


def _by_kernels(study: Study) -> tuple[str | None, str] | None:
    floors, busy_s = study.floors[0], study.ranks[0].streams.work_s.sum()
    if (
        not study.peaks
        or not _NEAR * busy_s <= (floor_s := floors.seconds.sum()) <= busy_s
        or not floor_s
    ):
        return None
    memory_s = floors.moved_bytes.sum() / study.peaks.bytes_per_s
    bound = "memory-bandwidth" if memory_s >= 0.9 * floor_s else "compute"
    return bound, f". The kernels take {busy_s / floor_s:.1f}x the sum of their known floors"
