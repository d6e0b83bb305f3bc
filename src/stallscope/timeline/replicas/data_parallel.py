"""Data-parallel engines behind one port, each as a run of its own."""

from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa

from stallscope.engines.catalogue import engine_named
from stallscope.engines.engine import Signal
from stallscope.engines.labels import engine_title, in_engine_order
from stallscope.run.clock_map import SAME_CLOCK
from stallscope.run.manifest import Part
from stallscope.run.probe_tables import PROBE_TABLES, EngineMember, Step
from stallscope.run.reader import EnginePart, Run
from stallscope.run.tables import (
    Gpu,
    GpuCounters,
    GpuLink,
    GpuProcess,
    Metric,
    Process,
    Role,
    Row,
    ThreadState,
)
from stallscope.signals.counters import Counters
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests
from stallscope.timeline.replicas.gateway import counts_all
from stallscope.timeline.replicas.ranks import processes_as
from stallscope.timeline.thread_states import paused_rows

_KEPT = ("_s.sum", "_s.count", Signal.PREEMPTIONS)


class EngineTotals(Counters, msgspec.Struct, frozen=True):
    """What one engine's own series gained, from all clients, and its gauges' peaks."""

    gains: dict[str, float] = {}
    peaks: dict[str, float] = {}

    def __add__(self, other: "EngineTotals") -> "EngineTotals":
        return EngineTotals(
            self.gains | {n: self.gained(n) + v for n, v in other.gains.items()},
            self.peaks | {n: max(self.peaks.get(n, 0.0), v) for n, v in other.peaks.items()},
        )


def add_up(metrics: Metrics) -> EngineTotals:
    peaks = {gauge.value: metrics.peak(gauge) for gauge in (Signal.KV_USAGE, Signal.WAITING)}
    return EngineTotals(
        {name: gain for name, gain in metrics.gains.items() if name.endswith(_KEPT)},
        {name: peak for name, peak in peaks.items() if peak is not None},
    )


def engine_runs(run: Run, metrics: Metrics) -> dict[str, Run]:
    """By the engine's label. Empty for a server that has one."""
    of_pid = {row.pid: row.engine for row in run.rows(Process) if row.engine}
    of_pid |= {row.pid: str(row.engine_rank) for row in run.rows(EngineMember)}
    probed = {of_pid[pid] for pid in np.unique(run.column(Step, "pid")).tolist() if pid in of_pid}
    labels = metrics.engines or in_engine_order(probed)
    if len(labels) < 2:
        return {}
    return {label: _engine_run(run, label, of_pid, len(labels)) for label in labels}


def as_replicas(run: Run, sent: Requests, engines: dict[str, Run]) -> Run | None:
    """With a part for each engine. None unless it is known which one served each request."""
    if len(run.tables[Step]) and not sent.load().engine.any():
        # The probe has each request's id.
        placed = True
    else:
        shares = {label: sent.where(sent.engine == label) for label in engines}
        # A gateway may drop the header that names the engine, and an older server ignores it.
        placed = bool(np.isin(sent.load().engine, list(engines)).all()) and all(
            counts_all(run, share, Metrics(engines[label]))
            for label, share in shares.items()
            if len(share.answered_load())
        )
    parts = (
        EnginePart(Part(0, engine_title(label)), own, SAME_CLOCK, label)
        for label, own in engines.items()
    )
    return replace(run, engines=tuple(parts)) if placed else None


def _engine_run(run: Run, label: str, of_pid: dict[int, str], count: int) -> Run:
    """The other engines' processes stay as helpers: they may take its CPUs, but not stop it."""
    others = [pid for pid, engine in of_pid.items() if engine != label]
    pids, roles = run.column(Process, "pid"), run.column(Process, "role")
    own_pids = [pid for pid, engine in of_pid.items() if engine == label]
    roles = np.where(np.isin(pids, others), Role.HELPER.value, roles)
    processes = processes_as(run, roles.tolist())
    tables: dict[type[Row], pa.Table] = run.tables | {
        # An engine on another host has no process here.
        Process: processes if own_pids else processes.slice(0, 0),
        ThreadState: run.tables[ThreadState].filter(
            ~(paused_rows(run) & np.isin(run.column(ThreadState, "pid"), others))
        ),
        Metric: _where(run.tables[Metric], "engine", [label]),
    }
    for kind in PROBE_TABLES:
        tables[kind] = _where(run.tables[kind], "pid", others, invert=True)
    hardware, server = run.manifest.hardware, run.manifest.server
    on_gpu = np.isin(run.column(GpuProcess, "pid"), own_pids)
    if gpus := np.unique(run.column(GpuProcess, "gpu")[on_gpu]).tolist():
        for of_gpu in (Gpu, GpuCounters, GpuLink, GpuProcess):
            tables[of_gpu] = _where(run.tables[of_gpu], "gpu", gpus)
        hardware = msgspec.structs.replace(hardware, gpus=hardware.gpus[: len(gpus)])
    if server.slots and engine_named(server.engine).slots_are_total:
        server = msgspec.structs.replace(server, slots=max(server.slots // count, 1))
    return Run(msgspec.structs.replace(run.manifest, hardware=hardware, server=server), tables)


def _where(
    table: pa.Table, column: str, values: list[int] | list[str], invert: bool = False
) -> pa.Table:
    return table.filter(np.isin(table[column].to_numpy(), values, invert=invert))
