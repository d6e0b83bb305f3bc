"""What a comparison keeps of a run."""

from dataclasses import dataclass

import numpy as np

from stallscope.comparison.conditions import Conditions, conditions_of
from stallscope.comparison.intervals import Observation
from stallscope.comparison.metrics import Served
from stallscope.comparison.parts import Parts, parts_of
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.diagnosis.results import Diagnosis
from stallscope.engines.engine import Signal
from stallscope.run.clock import NS_PER_S
from stallscope.run.manifest import Ending, Stage
from stallscope.run.reader import Run
from stallscope.run.tables import Gpu
from stallscope.signals.failures import find_failures
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.signals.series import run_seconds
from stallscope.signals.settings import reported_settings

MEMORY = ("gpu_memory_bytes", "host_memory_bytes", "kv_usage")


@dataclass(frozen=True)
class StageSample(Observation):
    """`memory` has those of `MEMORY` that were read. `within_slo` is None without an SLO.

    `failed_s` is what all its failed requests waited. `served` may hold fewer than are `ok`.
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
    return RunSample(diagnosis, tuple(stages), conditions, reported_settings(run), parts)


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
