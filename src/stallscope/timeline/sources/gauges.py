"""A watched engine's timeline without the probe: from its gauges, its counters and its host."""

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.run.manifest import Ending
from stallscope.run.probe_tables import Step
from stallscope.run.reader import Run
from stallscope.run.tables import TICK_S, CpuTime, Metric, Process
from stallscope.run.watch import SEGMENT_COMMAND
from stallscope.signals.gpus import GpuNeighbours
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import Floats, Intervals, around, ratio, run_seconds
from stallscope.signals.slicer import Slicer
from stallscope.timeline.gauges.batch_cost import scraped_cost
from stallscope.timeline.gauges.concurrency import Concurrency, gauged_concurrency
from stallscope.timeline.gauges.demand import engine_demand_s
from stallscope.timeline.gauges.pace import (
    find_pace,
    scraped_ticks,
    share_lost_while,
    stalled_streams,
)
from stallscope.timeline.gauges.requests import pooling_cost
from stallscope.timeline.gauges.timeline import Basis, GaugeTimeline, LongPrefills
from stallscope.timeline.gauges.waits import find_queues
from stallscope.timeline.host import Host, explain_host
from stallscope.timeline.state import State
from stallscope.timeline.steps.losses import pauses_in
from stallscope.timeline.thread_states import time_stopped
from stallscope.timeline.timeline import every_state

_MAX_SLICES = 6000
# Below this share of the requests' time, the process that was watched is not their engine.
_ENGINE_MIN_SHARE = 0.25
# Without a gauge, threads that want less than this share of a second only keep house.
_WORKING_SHARE = 0.2
_UNANSWERED_S = 2.0
# Processes that take turns on a GPU also lose time in each switch.
_SWITCHING = 1.3


def segment_edges(run: Run) -> Floats:
    end_s = _length_s(run)
    return np.linspace(0, end_s, int(np.clip(round(end_s / TICK_S), 1, _MAX_SLICES)) + 1)


def gauge_timeline(run: Run, metrics: Metrics, neighbours: GpuNeighbours) -> GaugeTimeline:
    edges = segment_edges(run)
    concurrency = gauged_concurrency(metrics, edges)
    basis = Basis.REQUESTS if concurrency else Basis.BUSY if run.manifest.server.url else Basis.JOB
    busy_s, host, lost = _on_host(run, edges, concurrency, basis)
    # Steps that cannot be used, as those of a pipeline, still come with their pauses.
    for state, paused_s in pauses_in(run, Intervals(edges[:-1], edges[1:])).items():
        lost[state] = np.minimum(paused_s, _left_s(busy_s, lost))
    ticks = scraped_ticks(metrics, concurrency.gauges) if concurrency else None
    if ticks and neighbours.busiest:
        shared = neighbours.busy_near((ticks.time_s[:-1] + ticks.time_s[1:]) / 2)
        taken = share_lost_while(ticks, edges, work_s := _left_s(busy_s, lost), shared)
        # Slower steps than taking turns can make have another cause.
        taken = min(taken, 1 - (1 - neighbours.share_of_busy) / _SWITCHING)
        lost[State.GPU_SHARED] = taken * work_s * neighbours.busy_near(edges[:-1])
    pace = find_pace(ticks, edges, _left_s(busy_s, lost)) if ticks else None
    stopped_s = pace.stopped_s if pace else np.zeros_like(busy_s)
    if concurrency and not host:
        stopped_s = np.maximum(stopped_s, _unanswered_s(metrics, edges, _left_s(busy_s, lost)))
    if host:
        lost |= host.with_stalls(Slicer(edges, busy_s), stopped_s)
    else:
        lost[State.UNEXPLAINED] = stopped_s
    running = concurrency.running if concurrency else np.ones_like(busy_s)
    step_cost = pooling_cost(run, host)
    if ticks and host and not (step_cost or host.uses_accelerator):
        step_cost = scraped_cost(ticks, edges, _left_s(busy_s, lost))
    long_prefills = None
    if pace:
        work_s = _left_s(busy_s, lost)
        lost[State.LONG_PREFILL] = prefill_s = np.minimum(pace.prefill_s, work_s)
        work_share = float(ratio(work_s.sum(), busy_s.sum()))
        stalled = stalled_streams(pace, metrics, running, prefill_s, work_share)
        long_prefills = LongPrefills(pace.long_tokens, stalled)
    return GaugeTimeline(
        basis=basis,
        edges=edges,
        busy_s=busy_s,
        seconds=every_state(lost | {State.DECODE: _left_s(busy_s, lost)}),
        host=host,
        running=running,
        waiting=concurrency.waiting if concurrency else np.zeros_like(busy_s),
        concurrency=concurrency,
        queues=find_queues(edges, running * (busy_s > 0), metrics, run.manifest.server.slots),
        long_prefills=long_prefills,
        step_cost=step_cost,
    )


def _length_s(run: Run) -> float:
    """A recorder that was killed left no length, and a server that died had no requests since."""
    manifest = run.manifest
    told = [stage.duration_s for stage in manifest.workload.stages if stage.duration_s]
    died_unseen = manifest.ending is Ending.SERVER_GONE and not len(run.tables[Process])
    if told and manifest.command == SEGMENT_COMMAND and not died_unseen:
        return float(np.clip(told[0], 1e-3, 1e6))
    columns = (Metric, "time_ns"), (CpuTime, "time_ns"), (Step, "end_ns")
    rows_s = (run_seconds(run, run.column(table, name)) for table, name in columns)
    return float(np.clip(max(times_s.max(initial=0) for times_s in rows_s), 1e-3, 1e6))


def _on_host(
    run: Run, edges: Floats, concurrency: Concurrency | None, basis: Basis
) -> tuple[Floats, Host | None, dict[State, Floats]]:
    """The busy time, and what the host took of it. Threads time it better than a gauge does."""
    busy_s, length_s = engine_demand_s(run, edges), np.diff(edges)
    certain = concurrency.certain if concurrency else np.zeros(len(busy_s), bool)
    if concurrency:
        busy_s = busy_s * concurrency.possible
        if not busy_s.sum() > _ENGINE_MIN_SHARE * concurrency.likely_s.sum():
            return concurrency.likely_s, None, {}
        busy_s = np.where(certain, concurrency.likely_s, busy_s)
    elif basis is Basis.BUSY:
        share = ratio(around(edges, busy_s, 0.5), around(edges, length_s, 0.5))
        busy_s = busy_s * (share >= _WORKING_SHARE)
    host = explain_host(run, edges, busy_s) if busy_s.any() else None
    if host and not host.uses_accelerator:
        # Where it may have had no request, a sleep without a name was no stall.
        asleep_s = (busy_s - host.run_s - host.wait_s).clip(min=0)
        busy_s = busy_s - np.minimum(asleep_s, host.loss[State.UNEXPLAINED]) * ~certain
        host = explain_host(run, edges, busy_s)
    if host:
        return busy_s, host, dict(host.loss)
    # Threads that are stopped throughout move no counter.
    stopped_s = time_stopped(run).per_slice(edges)
    busy_s = (
        concurrency.likely_s
        if concurrency
        else np.minimum(stopped_s, busy_s) * (basis is Basis.JOB)
    )
    return busy_s, None, {State.PAUSED: np.minimum(stopped_s, busy_s)}


def _unanswered_s(metrics: Metrics, edges: Floats, work_s: Floats) -> Floats:
    """The segment's end, if the engine had fallen silent by then."""
    gauge = metrics.series.get(Signal.RUNNING)
    if gauge is None or edges[-1] - gauge.time_s[-1] < _UNANSWERED_S:
        return np.zeros_like(work_s)
    return np.asarray(work_s * (edges[:-1] >= gauge.time_s[-1]))


def _left_s(busy_s: Floats, lost: dict[State, Floats]) -> Floats:
    return np.asarray(busy_s - sum(lost.values(), np.zeros_like(busy_s))).clip(min=0)
