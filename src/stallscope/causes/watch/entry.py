"""Enters one segment in the ledger. After that, the segment itself may be deleted."""

import msgspec
import numpy as np

from stallscope.analysis.activity import Activity
from stallscope.analysis.budget import State
from stallscope.analysis.gpus import find_gpu_neighbours, held_back
from stallscope.analysis.metrics import Metrics
from stallscope.analysis.watch.census import silent_slices
from stallscope.analysis.watch.figures import count_resets, counters
from stallscope.analysis.watch.stretch import Basis, Stretch, read_stretch
from stallscope.analysis.watch.waits import find_waits
from stallscope.causes.watch.accounts import post_accounts
from stallscope.causes.watch.incidents import Names, find_incidents, note_incident
from stallscope.causes.watch.ledger import MAX_NAMES, Ledger, add_to
from stallscope.causes.watch.suspects import Sitting, crowdings, engine_charges
from stallscope.engines.catalogue import engine_named
from stallscope.run.clock import NS_PER_S
from stallscope.run.manifest import Blindspot, Ending
from stallscope.run.probe_tables import ProbeNotice, Step
from stallscope.run.reader import Run
from stallscope.run.tables import Process

ASLEEP = "asleep"
# In the history, beside the states.
RUNNING, WAITING, WATCHED = "running", "waiting", "watched"


def enter_segment(ledger: Ledger, run: Run, watch_started_ns: int) -> float:
    """Returns what its stalls cost, in request-seconds."""
    metrics, server = Metrics(run), run.manifest.server
    stretch = read_stretch(run, metrics)
    waits = find_waits(stretch, metrics, server.slots)
    sitting = Sitting(run, metrics, stretch, waits, engine_named(server.engine).advice)
    charges, crowded = engine_charges(sitting), list(crowdings(sitting))
    names: Names = {charge.activity: (charge.cause, charge.evidence) for charge in charges}
    for crowding in crowded:
        if not crowding.is_queue:
            names[Activity.LONG_PREFILL] = crowding.cause, crowding.evidence
    incidents = list(find_incidents(sitting, names, ledger.last_segment))

    at_s = max((run.manifest.started_ns - watch_started_ns) / NS_PER_S, 0.0)
    _enter_coverage(ledger, sitting, at_s)
    ledger.ungauged += stretch.basis is Basis.BUSY
    if ledger.basis is not Basis.REQUESTS:
        ledger.basis = stretch.basis
    post_accounts(ledger, stretch, charges, crowded, at_s)
    _enter_budget(ledger, sitting, at_s)
    _enter_engine(ledger, run, stretch)
    for incident in incidents:
        note_incident(ledger, msgspec.structs.replace(incident, start_s=at_s + incident.start_s))
    unbusy_s = (np.diff(stretch.edges) - stretch.busy_s).clip(min=0)
    silent_s = float(unbusy_s[silent_slices(metrics, stretch.edges)].sum())
    ledger.silent_s += silent_s
    # What led up to a server's death is worth as much as a stall of all that time.
    dying_s = float(stretch.edges[-1]) * ledger.gone
    return sum(incident.lost_seconds for incident in incidents) + silent_s + dying_s


def _enter_coverage(ledger: Ledger, sitting: Sitting, at_s: float) -> None:
    run, stretch = sitting.run, sitting.stretch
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
    ledger.resets += count_resets(sitting.metrics)
    ledger.steps += len(run.tables[Step])
    ledger.finished += float(np.ptp(stretch.presence.census.left)) if stretch.presence else 0.0
    for name in counters(sitting.metrics):
        add_to(ledger.gains, name, sitting.metrics.gained(name))
    notices = (
        Blindspot(f"the probe's {notice.part}", notice.reason, "see the server's log")
        for notice in run.rows(ProbeNotice)
    )
    for spot in (*run.manifest.missing, *notices):
        if len(ledger.not_seen) < MAX_NAMES:
            ledger.not_seen[spot.signal] = f"{spot.reason}; {spot.unlock}"


def _enter_budget(ledger: Ledger, sitting: Sitting, at_s: float) -> None:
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
    series = {state.value: seconds for state, seconds in states.items()}
    series[WATCHED] = np.diff(stretch.edges)
    if stretch.presence:
        series[RUNNING] = stretch.running * stretch.busy_s
        series[WAITING] = stretch.waiting * stretch.busy_s
    ledger.history.add(at_s + stretch.edges, series)


def _enter_engine(ledger: Ledger, run: Run, stretch: Stretch) -> None:
    busy_s = float(stretch.busy_s.sum())
    ledger.busy_s += busy_s
    neighbours = find_gpu_neighbours(run, 0, stretch.edges[-1])
    if neighbours.busiest:
        ledger.gpu_shared_s += float(stretch.busy_s[neighbours.busy_near(stretch.edges[1:])].sum())
        ledger.gpu_neighbour = neighbours.busiest[0][0]
    if len(lowered := held_back(run)):
        ledger.gpu_slowed_s += busy_s * float((lowered > 0).mean())
    if host := stretch.host:
        ledger.host_busy_s += busy_s
        ledger.on_cpu_s += max(float(host.run_s.sum()), 0.0)
        ledger.accelerated |= host.uses_accelerator
        if host.gpu_busy_s is not None:
            ledger.on_gpu_s = (ledger.on_gpu_s or 0.0) + float(host.gpu_busy_s.sum())
