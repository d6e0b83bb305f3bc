"""The `startup` of a diagnosis. The field names are the keys of `--json`."""

import msgspec

from stallscope.diagnosis.findings import BaseFinding, RuledOut
from stallscope.run.startup import Phase, Setting


class PhaseTime(msgspec.Struct, frozen=True):
    phase: Phase
    seconds: float


class StartupFinding(BaseFinding, frozen=True, kw_only=True):
    """Shares are of the start's time. `predicted_s` is that time with this cause removed."""

    lost_seconds: float
    predicted_s: float
    predicted_s_low: float
    predicted_s_high: float


class Startup(msgspec.Struct, frozen=True, kw_only=True):
    """`phases` add up to `total_s`, which is None if no phase was timed."""

    total_s: float | None = None
    phases: tuple[PhaseTime, ...] = ()
    findings: tuple[StartupFinding, ...] = ()
    ruled_out: tuple[RuledOut, ...] = ()
    settings: tuple[Setting, ...] = ()
    notes: tuple[str, ...] = ()
