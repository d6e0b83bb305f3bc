"""Enters one segment in the ledger. After that, the segment itself may be deleted."""

from dataclasses import replace
from typing import TypeVar

import msgspec
import numpy as np

from stallscope.causes.host.scene import Charge
from stallscope.diagnosis.watch.accounts import post_accounts
from stallscope.diagnosis.watch.incidents import Names, find_incidents, note_incident
from stallscope.diagnosis.watch.results import Incident
from stallscope.diagnosis.watch.suspects import Crowding, Sitting, crowdings, engine_charges
from stallscope.diagnosis.watch.totals import MAX_NAMES, SEVERAL_RESETS, Ledger, add_to
from stallscope.engines.catalogue import advice_for
from stallscope.engines.engine import Signal
from stallscope.engines.labels import engine_title
from stallscope.engines.prometheus import MOST_ENGINES
from stallscope.run.clock import NS_PER_S
from stallscope.run.manifest import Ending, MissingSignal
from stallscope.run.probe_tables import ProbeNotice, Step
from stallscope.run.reader import Run
from stallscope.run.tables import Process
from stallscope.signals.counted import counters
from stallscope.signals.gpus import find_gpu_neighbours, held_back
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import Level
from stallscope.timeline.budget import State
from stallscope.timeline.gauges.concurrency import silent_slices
from stallscope.timeline.gauges.waits import find_waits
from stallscope.timeline.replicas.data_parallel import EngineTotals, add_up, engine_runs
from stallscope.timeline.replicas.gateway import as_seen_by_client
from stallscope.timeline.sources.gauges import Basis, Stretch, read_stretch
from stallscope.timeline.state import Activity

ASLEEP = "asleep"
# In the history, beside the states.
RUNNING, WAITING, WATCHED = "running", "waiting", "watched"

_Suspect = TypeVar("_Suspect", Charge, Crowding)


def enter_segment(ledger: Ledger, run: Run, watch_started_ns: int) -> float:
    """Returns what its stalls cost, in request-seconds.

    Each data-parallel engine is entered on its own. Their requests' seconds add up, and their
    own seconds are averaged.
    """
    metrics = Metrics(run)
    ledger.resets += (changes := metrics.server_changes())
    if changes >= SEVERAL_RESETS:
        run = as_seen_by_client(run)
        metrics = Metrics(run)
    engines = engine_runs(run, metrics)
    sittings = {label: _sit(own, Metrics(own)) for label, own in engines.items()}
    sittings = sittings or {"": _sit(run, metrics)}
    at_s = max((run.manifest.started_ns - watch_started_ns) / NS_PER_S, 0.0)
    stretches = [sitting.stretch for sitting in sittings.values()]
    _enter_coverage(ledger, run, metrics, stretches, at_s)
    ledger.ungauged += stretches[0].basis is Basis.BUSY
    if ledger.basis is not Basis.REQUESTS:
        ledger.basis = stretches[0].basis
    incidents: list[Incident] = []
    backlogs, ledger.backlogs = ledger.backlogs, {}
    for label, sitting in sittings.items():
        charges, crowded = engine_charges(sitting), list(crowdings(sitting))
        if label:
            charges, crowded = _on_engine(charges, label), _on_engine(crowded, label)
        if label and (label in ledger.engines or len(ledger.engines) < MOST_ENGINES):
            before = ledger.engines.get(label, EngineTotals())
            ledger.engines[label] = before + add_up(sitting.metrics)
        incidents += find_incidents(sitting, _names(charges, crowded), ledger.last_segment)
        post_accounts(ledger, sitting.stretch, charges, crowded, at_s, label, backlogs)
        _enter_budget(ledger, sitting, at_s, 1 / len(sittings))
        _enter_engine(ledger, sitting.run, sitting.stretch, 1 / len(sittings))
    for incident in sorted(incidents, key=lambda incident: incident.start_s):
        note_incident(ledger, msgspec.structs.replace(incident, start_s=at_s + incident.start_s))
    edges, busy_s = stretches[0].edges, np.max([one.busy_s for one in stretches], axis=0)
    silent_s = float((np.diff(edges) - busy_s).clip(min=0)[silent_slices(metrics, edges)].sum())
    ledger.silent_s += silent_s
    # What led up to a server's death is worth as much as a stall of all that time.
    dying_s = float(edges[-1]) * ledger.gone
    return sum(incident.lost_seconds for incident in incidents) + silent_s + dying_s


def _sit(run: Run, metrics: Metrics) -> Sitting:
    stretch, server = read_stretch(run, metrics), run.manifest.server
    waits = find_waits(stretch, metrics, server.slots)
    return Sitting(run, metrics, stretch, waits, advice_for(server))


def _on_engine(suspects: list[_Suspect], label: str) -> list[_Suspect]:
    return [replace(one, evidence=f"On {engine_title(label)}: {one.evidence}") for one in suspects]


def _names(charges: list[Charge], crowded: list[Crowding]) -> Names:
    names: Names = {charge.activity: (charge.cause, charge.evidence) for charge in charges}
    for crowding in crowded:
        if not crowding.is_queue:
            names[Activity.LONG_PREFILL] = crowding.cause, crowding.evidence
    return names


def _enter_coverage(
    ledger: Ledger, run: Run, metrics: Metrics, stretches: list[Stretch], at_s: float
) -> None:
    stretch = stretches[0]
    if ledger.gone:
        ledger.restarts += 1
        ledger.unreachable_s += max(at_s - ledger.until_s, 0.0)
        ledger.backlogs = {}
    ledger.gone = run.manifest.ending is Ending.SERVER_GONE
    ledger.saw_host |= bool(len(run.tables[Process]))
    ledger.segments += 1
    ledger.damaged += bool(run.damaged)
    ledger.watched_s += float(stretch.edges[-1])
    ledger.until_s = at_s + float(stretch.edges[-1])
    ledger.steps += len(run.tables[Step])
    ledger.finished += sum(float(np.ptp(s.presence.census.left)) for s in stretches if s.presence)
    for name in counters(metrics):
        add_to(ledger.gains, name, metrics.gained(name))
    notices = (
        MissingSignal(f"the probe's {notice.part}", notice.reason, "see the server's log")
        for notice in run.rows(ProbeNotice)
    )
    for spot in (*run.manifest.missing, *notices):
        if len(ledger.not_seen) < MAX_NAMES:
            ledger.not_seen[spot.signal] = f"{spot.reason}; {spot.unlock}"


def _enter_budget(ledger: Ledger, sitting: Sitting, at_s: float, weight: float) -> None:
    stretch, streams_s = sitting.stretch, sitting.waits.streams_s
    states = {
        State.OTHER_PREFILL if activity is Activity.LONG_PREFILL else State(activity): seconds
        for activity, seconds in stretch.lost.items()
    } | {State.COMPUTING: stretch.work_s}
    running = {state: (stretch.running * seconds).sum() for state, seconds in states.items()}
    if State.OTHER_PREFILL in running:
        running[State.COMPUTING] += running[State.OTHER_PREFILL] - streams_s.sum()
        running[State.OTHER_PREFILL] = streams_s.sum()
    for state, seconds in states.items():
        add_to(ledger.queue, state.value, (stretch.waiting * seconds).sum())
        add_to(ledger.running, state.value, running[state])
    add_to(ledger.running, ASLEEP, stretch.asleep_s)
    if deferred := sitting.metrics.series.get(Signal.DEFERRED):
        # They wait for a grammar, a KV transfer or an adapter, and the gauge does not say which.
        waited = Level(deferred.time_s, deferred.values).integral()
        add_to(ledger.queue, State.UNEXPLAINED.value, waited.per_slice(stretch.edges).sum())
    series = {state.value: weight * seconds for state, seconds in states.items()}
    series[WATCHED] = weight * np.diff(stretch.edges)
    if stretch.presence:
        series[RUNNING] = stretch.running * stretch.busy_s
        series[WAITING] = stretch.waiting * stretch.busy_s
    ledger.history.add(at_s + stretch.edges, series)


def _enter_engine(ledger: Ledger, run: Run, stretch: Stretch, weight: float) -> None:
    busy_s = weight * float(stretch.busy_s.sum())
    ledger.busy_s += busy_s
    neighbours = find_gpu_neighbours(run, 0, stretch.edges[-1])
    if neighbours.busiest:
        shared = neighbours.busy_near(stretch.edges[1:])
        ledger.gpu_shared_s += weight * float(stretch.busy_s[shared].sum())
        ledger.gpu_neighbour = neighbours.busiest[0][0]
    if len(lowered := held_back(run)):
        ledger.gpu_slowed_s += busy_s * float((lowered > 0).mean())
    if host := stretch.host:
        ledger.host_busy_s += busy_s
        ledger.on_cpu_s += weight * max(float(host.run_s.sum()), 0.0)
        ledger.accelerated |= host.uses_accelerator
        if host.gpu_busy_s is not None:
            ledger.on_gpu_s = (ledger.on_gpu_s or 0.0) + weight * float(host.gpu_busy_s.sum())
