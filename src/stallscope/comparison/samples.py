"""What a comparison keeps of a run."""

from dataclasses import dataclass, field, fields

import numpy as np

from stallscope.comparison.conditions import Conditions, conditions_of
from stallscope.comparison.intervals import Observation
from stallscope.comparison.metrics import Served
from stallscope.comparison.parts import Parts, Setup, parts_of
from stallscope.comparison.stacks import Stacks, stacks_of
from stallscope.comparison.summary import Summary
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.diagnosis.results import Diagnosis
from stallscope.engines.engine import Signal
from stallscope.run.clock import NS_PER_S
from stallscope.run.manifest import Ending, Server, Stage
from stallscope.run.reader import Run
from stallscope.run.tables import Gpu
from stallscope.signals.cache import counted_cache
from stallscope.signals.failures import find_failures
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.signals.series import run_seconds
from stallscope.signals.settings import reported_settings
from stallscope.timeline.replicas.data_parallel import EngineTotals

MEMORY = ("gpu_memory_bytes", "host_memory_bytes", "kv_usage")


@dataclass(frozen=True)
class StageSample(Observation):
    """`memory` has those of `MEMORY` that were read. `within_slo` is None without an SLO.

    `failed_s` is what all its failed requests waited. `served` may hold fewer than are `ok`.
    Unless both sides are loads of ours, the figures are those of the `summary`.
    """

    stage: Stage
    ok: int
    failed: int
    unfinished: int
    failure_kinds: dict[str, int]
    failed_s: float
    server_gone: bool
    within_slo: float | None
    memory: dict[str, float]
    summary: Summary | None = None

    @property
    def level(self) -> tuple[float | None, ...]:
        stage = self.stage
        return stage.concurrency, stage.rate_per_s, stage.ramp_to_per_s, stage.trace_speed


@dataclass(frozen=True)
class RunSample:
    diagnosis: Diagnosis
    stages: tuple[StageSample, ...]
    conditions: Conditions
    reported: dict[str, str]
    parts: Parts
    stacks: Stacks = field(default_factory=dict)


def sample_run(run: Run, name: str) -> RunSample:
    analysis, manifest = Analysis(run, name), run.manifest
    diagnosis, sent, metrics = analysis.diagnose(), analysis.sent, analysis.metrics
    run = analysis.run
    load = sent.load()
    gone_in = int(load.stage.max(initial=0)) if manifest.ending is Ending.SERVER_GONE else None
    started_s = (manifest.started_ns + manifest.wall_clock.offset_ns) / NS_PER_S
    stages = []
    for number, (stage, result) in enumerate(
        zip(manifest.workload.stages, diagnosis.stages, strict=False)
    ):
        own = load.where(load.stage == number)
        ok, failures = own.where(own.ok), find_failures(run, own)
        stages.append(
            StageSample(
                served=Served.of(ok, stage.closed_loop),
                at_s=started_s + (float(np.mean(ok.span_s)) if len(ok) else 0.0),
                width=(stage.concurrency or 1) if stage.closed_loop else 1,
                stage=stage,
                ok=len(ok),
                failed=failures.count,
                unfinished=len(own) - len(ok) - failures.count,
                failure_kinds=failures.kinds,
                failed_s=failures.count * failures.waited_s,
                server_gone=number == gone_in,
                within_slo=result.goodput.share if result.goodput else None,
                memory=_memory(run, ok, metrics, diagnosis) if len(ok) else {},
            )
        )
    conditions, parts = conditions_of(run, diagnosis, analysis.seen), parts_of(analysis, diagnosis)
    reported, stacks = reported_settings(run), stacks_of(analysis)
    return RunSample(diagnosis, tuple(stages), conditions, reported, parts, stacks)


def summary_stage(summary: Summary, stage: Stage, failures: dict[str, int]) -> StageSample:
    return StageSample(
        served=Served(*(np.zeros(0) for _ in fields(Served))),
        at_s=0.0,
        width=1,
        stage=stage,
        ok=summary.requests,
        failed=sum(failures.values()),
        unfinished=0,
        failure_kinds={kind: count for kind, count in failures.items() if count},
        failed_s=0.0,
        server_gone=False,
        within_slo=None,
        memory={},
        summary=summary,
    )


def sample_summary(
    found: Diagnosis,
    stage: StageSample,
    conditions: Conditions,
    setup: Setup | None = None,
    on_gpu: bool = False,
) -> RunSample:
    parts = Parts(0.0, {}, (), setup or Setup(Server("", found.engine)), on_gpu)
    return RunSample(found, (stage,), conditions, {}, parts)


def undiagnosed(name: str, warnings: tuple[str, ...] = ()) -> Diagnosis:
    """For an input that says nothing of a server's requests, or of where their time went."""
    return Diagnosis(
        run=name,
        url="",
        engine="other",
        model="",
        ending=Ending.COMPLETE,
        cut_short=False,
        error=None,
        stages=(),
        slo=None,
        prefix_cache=counted_cache("unknown", EngineTotals()),
        timestamps="",
        engine_histograms={},
        warnings=warnings,
        verdict="",
    )


def _memory(run: Run, ok: Requests, metrics: Metrics, diagnosis: Diagnosis) -> dict[str, float]:
    """Peaks during the stage. The host's memory is read once, after the last."""
    from_s, until_s = ok.span_s
    times_s = run_seconds(run, run.column(Gpu, "time_ns"))
    gpus, used = run.column(Gpu, "gpu"), run.column(Gpu, "memory_used_bytes")
    during = (times_s >= from_s) & (times_s <= until_s)
    on_gpus = sum(used[during & (gpus == gpu)].max(initial=0) for gpu in np.unique(gpus))
    on_host = sum(
        size or 0
        for process in diagnosis.host_memory
        for size in (process.anonymous_bytes, process.file_bytes, process.shared_bytes)
    )
    kv = metrics.series.get(Signal.KV_USAGE)
    in_kv = kv.values[(kv.time_s >= from_s) & (kv.time_s <= until_s)].max(initial=0) if kv else 0
    readings = zip(MEMORY, (on_gpus, on_host, in_kv), strict=True)
    return {name: float(value) for name, value in readings if value > 0}
