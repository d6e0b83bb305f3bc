"""What `trace` returns. The field names are the keys of `--json`."""

import msgspec

from stallscope.diagnosis.findings import Limit, RuledOut, SpeedupFinding
from stallscope.diagnosis.verdict import Assessment
from stallscope.timeline.trace.lines import (
    CriticalLine,
    FusableRun,
    Gap,
    Idle,
    KernelLine,
    Layer,
    PhaseSteps,
    RankTime,
)


class TraceFinding(SpeedupFinding, frozen=True):
    """A speedup is the time of the steps now over that with the fix, both without the profiler."""


class WhatIf(msgspec.Struct, frozen=True):
    changes: tuple[str, ...]
    speedup: float


class Shift(msgspec.Struct, frozen=True):
    name: str
    before_us: float
    after_us: float


class Difference(msgspec.Struct, frozen=True):
    """From the trace in `files` to this one. A speedup is None unless both hold work."""

    files: tuple[str, ...]
    speedup: float | None
    traced_speedup: float | None
    states: tuple[Shift, ...]
    kernels: tuple[Shift, ...]
    causes_gone: tuple[str, ...]
    causes_new: tuple[str, ...]


class TraceDiagnosis(msgspec.Struct, frozen=True, kw_only=True):
    """The figures that are None here are so when the trace holds no work."""

    run: str
    files: tuple[str, ...]
    device: str | None
    cut_short: bool
    warnings: tuple[str, ...]
    verdict: str
    kernels: int
    gpu_busy_us: float
    top_kernels: tuple[KernelLine, ...]
    assessment: Assessment = Assessment.UNKNOWN
    findings: tuple[TraceFinding, ...] = ()
    ruled_out: tuple[RuledOut, ...] = ()
    limit: Limit | None = None
    not_seen: tuple[str, ...] = ()
    what_if: tuple[WhatIf, ...] = ()
    joint_speedup: float | None = None
    budget: tuple[CriticalLine, ...] = ()
    unexplained_share: float | None = None
    replay_error: float | None = None
    steps: int = 0
    steps_from: str | None = None
    step_ms: float | None = None
    traced_step_ms: float | None = None
    phases: tuple[PhaseSteps, ...] = ()
    idle: tuple[Idle, ...] = ()
    longest_gaps: tuple[Gap, ...] = ()
    ranks: tuple[RankTime, ...] = ()
    critical_kernels: tuple[KernelLine, ...] = ()
    layers: tuple[Layer, ...] = ()
    fusable_runs: tuple[FusableRun, ...] = ()
    diff: Difference | None = None
