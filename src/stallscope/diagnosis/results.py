"""What the commands return. The field names are the keys of `--json`."""

import msgspec

from stallscope.diagnosis.engine.device_time import DeviceSecond
from stallscope.diagnosis.engine.stalls import Stall
from stallscope.diagnosis.engine.step_costs import ChangedSetting, StepTerm
from stallscope.diagnosis.findings import FloorDistance, Limit, Remedy, RuledOut, SpeedupFinding
from stallscope.diagnosis.rank import Ranking
from stallscope.diagnosis.replicas import HostResult, ReplicaResult
from stallscope.diagnosis.startup.results import Startup
from stallscope.diagnosis.trace.results import TraceDiagnosis
from stallscope.diagnosis.verdict import Assessment
from stallscope.run.manifest import Ending
from stallscope.signals.cache import PrefixCache
from stallscope.signals.counters import Histogram
from stallscope.signals.deep import Deep
from stallscope.signals.footprint import GpuUse, PhaseMemory, Window
from stallscope.signals.goodput import SloResult
from stallscope.signals.latency import StageResult
from stallscope.signals.links import Link
from stallscope.signals.memory import ProcessFootprint
from stallscope.timeline.budget import BudgetLine


class Finding(SpeedupFinding, frozen=True, kw_only=True):
    """A speedup is mean `e2e_ms` now over mean `e2e_ms` with this cause removed."""

    lost_seconds: float
    predicted_ttft_speedup: float
    # Of a trial of its remedy, or without its request fields, if `gain_source` is `measured`.
    measured_speedup: float | None = None
    # Of several replicas: where it costs most.
    replica: str | None = None
    host: str | None = None
    rank: int | None = None

    @property
    def where(self) -> str:
        if self.replica is None:
            return ""
        rank = "" if self.rank is None else f"rank {self.rank} of "
        if not self.host:
            return f"on {rank}{self.replica}"
        named = self.replica.startswith((f"{self.host}:", f"[{self.host}]:"))
        return f"on {rank}replica {self.replica}" + ("" if named else f" (host {self.host})")


class Measurement(msgspec.Struct, frozen=True, kw_only=True):
    """`error` says why there is no usable result: the server died, or every request failed.

    `timestamps` says who stamped the chunks: the `kernel` as they arrived, or the `client` later.
    """

    run: str
    url: str
    engine: str
    model: str
    ending: Ending
    cut_short: bool
    error: str | None
    stages: tuple[StageResult, ...]
    slo: SloResult | None
    prefix_cache: PrefixCache
    timestamps: str
    engine_histograms: dict[str, Histogram]
    warnings: tuple[str, ...]
    hosts: tuple[HostResult, ...] = ()


class Profile(msgspec.Struct, frozen=True):
    """The same few requests without the engine's profiler and with it, and what it recorded."""

    tpot_ms: float | None
    profiled_tpot_ms: float | None
    slowdown: float | None
    trace: TraceDiagnosis


class Diagnosis(Measurement, frozen=True, kw_only=True):
    """The figures that are None here are so when no request succeeded."""

    verdict: str
    assessment: Assessment = Assessment.UNKNOWN
    budget: tuple[BudgetLine, ...] = ()
    findings: tuple[Finding, ...] = ()
    remedies: tuple[Remedy, ...] = ()
    ruled_out: tuple[RuledOut, ...] = ()
    limit: Limit | None = None
    floor: FloorDistance | None = None
    not_seen: tuple[str, ...] = ()
    unexplained_share: float | None = None
    replay_error: float | None = None
    joint_speedup: float | None = None
    steps: int = 0
    step_costs: tuple[StepTerm, ...] = ()
    changed_settings: tuple[ChangedSetting, ...] = ()
    device_seconds: tuple[DeviceSecond, ...] = ()
    stalls: tuple[Stall, ...] = ()
    gpu: GpuUse | None = None
    gpu_links: tuple[Link, ...] = ()
    memory: tuple[PhaseMemory, ...] = ()
    host_memory: tuple[ProcessFootprint, ...] = ()
    kernel_windows: tuple[Window, ...] = ()
    deep: Deep | None = None
    profile: Profile | None = None
    startup: Startup | None = None
    replicas: tuple[ReplicaResult, ...] = ()
    # Whose `limit`, `stalls`, memory and GPU these are.
    detailed_replica: str | None = None


def findings_of(ranking: Ranking) -> tuple[Finding, ...]:
    return tuple(
        Finding(
            **one.fields(),
            **one.speedups(),
            lost_seconds=one.candidate.lost_s,
            measured_speedup=one.candidate.measured_speedup,
            predicted_ttft_speedup=one.gain.ttft_speedup,
        )
        for one in ranking.ranked
    )
