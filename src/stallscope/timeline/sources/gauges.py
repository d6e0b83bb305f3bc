"""The engine's timeline through one segment, and the requests that it held meanwhile."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.run.manifest import Ending
from stallscope.run.probe_tables import PauseKind
from stallscope.run.reader import Run
from stallscope.run.tables import TICK_S, CpuTime, Metric, Process
from stallscope.run.watch import SEGMENT_COMMAND
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import Floats, around, ratio, run_seconds
from stallscope.signals.slicer import Slicer
from stallscope.timeline.gauges.concurrency import Presence, gauged_presence, timed_presence
from stallscope.timeline.gauges.demand import wanted_s
from stallscope.timeline.gauges.pace import Pace, Ticks, find_pace, probed_ticks, scraped_ticks
from stallscope.timeline.host import Host, explain_host
from stallscope.timeline.sources.sequences import read_probed
from stallscope.timeline.state import Activity
from stallscope.timeline.steps.pauses import engine_pids, paused_s, read_pauses
from stallscope.timeline.thread_states import time_stopped

_MAX_SLICES = 6000
# Below this share of the requests' time, the process that was watched is not their engine.
_ENGINE_MIN_SHARE = 0.25
# Without a gauge, threads that want less than this share of a second only keep house.
_WORKING_SHARE = 0.2
_UNANSWERED_S = 2.0
_PROBED_PAUSES = {PauseKind.GC: Activity.GC, PauseKind.COMPILE: Activity.COMPILING}


class Basis(StrEnum):
    """The time that a watch divides up."""

    REQUESTS = "request time"
    # Of a server that does not say how many requests it holds.
    BUSY = "the busy time"
    JOB = "the job's time"


@dataclass(frozen=True)
class Stretch:
    """`lost` has the seconds of `busy_s` that were no ordinary work. None is in two activities.

    Without a `presence`, one request is taken to run whenever the engine is busy.
    """

    basis: Basis
    edges: Floats
    busy_s: Floats
    running: Floats
    waiting: Floats
    lost: dict[Activity, Floats]
    presence: Presence | None
    host: Host | None
    pace: Pace | None

    @property
    def work_s(self) -> Floats:
        return _left_s(self.busy_s, self.lost)

    @property
    def held(self) -> Floats:
        return self.running + self.waiting

    @property
    def asleep_s(self) -> float:
        """A job that waits for input takes that time too. A server without requests does not."""
        return float((np.diff(self.edges) - self.busy_s).sum()) if self.basis is Basis.JOB else 0.0


def read_stretch(run: Run, metrics: Metrics) -> Stretch:
    end_s = _length_s(run)
    edges = np.linspace(0, end_s, int(np.clip(round(end_s / TICK_S), 1, _MAX_SLICES)) + 1)
    presence, ticks = _requests(run, metrics, edges)
    basis = Basis.REQUESTS if presence else Basis.BUSY if run.manifest.server.url else Basis.JOB
    busy_s, host, lost = _on_host(run, edges, presence, basis)
    lost |= _probed_pauses(run, edges, _left_s(busy_s, lost))
    pace = find_pace(ticks, edges, _left_s(busy_s, lost)) if ticks else None
    frozen_s = pace.frozen_s if pace else np.zeros_like(busy_s)
    if presence and not host:
        frozen_s = np.maximum(frozen_s, _unanswered_s(metrics, edges, _left_s(busy_s, lost)))
    if host:
        lost |= host.with_stalls(Slicer(edges, busy_s), frozen_s)
    else:
        lost[Activity.UNEXPLAINED] = frozen_s
    if pace:
        lost[Activity.LONG_PREFILL] = np.minimum(pace.reading_s, _left_s(busy_s, lost))
    running, waiting = (presence.running, presence.waiting) if presence else (1.0, 0.0)
    ones = np.ones_like(busy_s)
    return Stretch(basis, edges, busy_s, running * ones, waiting * ones, lost, presence, host, pace)


def _length_s(run: Run) -> float:
    """A recorder that was killed left no length, and a server that died had no requests since."""
    manifest = run.manifest
    told = [stage.duration_s for stage in manifest.workload.stages if stage.duration_s]
    died_unseen = manifest.ending is Ending.SERVER_GONE and not len(run.tables[Process])
    if told and manifest.command == SEGMENT_COMMAND and not died_unseen:
        return float(np.clip(told[0], 1e-3, 1e6))
    rows_s = (run_seconds(run, run.column(table, "time_ns")) for table in (Metric, CpuTime))
    return float(np.clip(max(times_s.max(initial=0) for times_s in rows_s), 1e-3, 1e6))


def _requests(run: Run, metrics: Metrics, edges: Floats) -> tuple[Presence | None, Ticks | None]:
    gauged = gauged_presence(metrics, edges)
    still_busy = bool(gauged and gauged.census.running[-1] > 0)
    if probed := read_probed(run, edges[-1], still_busy):
        times_s = probed.arrived_s, probed.started_s, probed.left_s
        return timed_presence(*times_s, probed.queue, edges), probed_ticks(probed)
    return gauged, scraped_ticks(metrics, gauged.census) if gauged else None


def _on_host(
    run: Run, edges: Floats, presence: Presence | None, basis: Basis
) -> tuple[Floats, Host | None, dict[Activity, Floats]]:
    """The busy time, and what the host took of it. Threads time it better than a gauge does."""
    busy_s, length_s = wanted_s(run, edges), np.diff(edges)
    certain = presence.certain if presence else np.zeros(len(busy_s), bool)
    if presence:
        busy_s = busy_s * presence.possible
        if not busy_s.sum() > _ENGINE_MIN_SHARE * presence.likely_s.sum():
            return presence.likely_s, None, {}
        busy_s = np.where(certain, presence.likely_s, busy_s)
    elif basis is Basis.BUSY:
        share = ratio(around(edges, busy_s, 0.5), around(edges, length_s, 0.5))
        busy_s = busy_s * (share >= _WORKING_SHARE)
    host = explain_host(run, edges, busy_s) if busy_s.any() else None
    if host and not host.uses_accelerator:
        # Where it may have had no request, a sleep without a name was no stall.
        asleep_s = (busy_s - host.run_s - host.wait_s).clip(min=0)
        busy_s = busy_s - np.minimum(asleep_s, host.loss[Activity.UNEXPLAINED]) * ~certain
        host = explain_host(run, edges, busy_s)
    if host:
        return busy_s, host, dict(host.loss)
    # Threads that are stopped throughout move no counter.
    stopped_s = time_stopped(run).per_slice(edges)
    busy_s = presence.likely_s if presence else np.minimum(stopped_s, busy_s) * (basis is Basis.JOB)
    return busy_s, None, {Activity.PAUSED: np.minimum(stopped_s, busy_s)}


def _probed_pauses(run: Run, edges: Floats, work_s: Floats) -> dict[Activity, Floats]:
    lost = {}
    for kind, activity in _PROBED_PAUSES.items():
        if pauses := read_pauses(run, engine_pids(run), kind):
            lost[activity] = np.minimum(paused_s(run, pauses).per_slice(edges), work_s)
            work_s = work_s - lost[activity]
    return lost


def _unanswered_s(metrics: Metrics, edges: Floats, work_s: Floats) -> Floats:
    """The segment's end, if the engine had fallen silent by then."""
    gauge = metrics.series.get(Signal.RUNNING)
    if gauge is None or edges[-1] - gauge.time_s[-1] < _UNANSWERED_S:
        return np.zeros_like(work_s)
    return np.asarray(work_s * (edges[:-1] >= gauge.time_s[-1]))


def _left_s(busy_s: Floats, lost: dict[Activity, Floats]) -> Floats:
    return np.asarray(busy_s - sum(lost.values(), np.zeros_like(busy_s))).clip(min=0)
