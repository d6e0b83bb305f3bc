"""Adds one segment to a watch's totals. After that, the segment itself may be deleted."""

from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from stallscope.causes.base.candidate import NOTICEABLE_SHARE, Candidate
from stallscope.causes.base.evidence import WatchEvidence
from stallscope.causes.base.registry import CAUSES, detect_all
from stallscope.diagnosis.accounts import Account
from stallscope.diagnosis.startup.analysis import judge_startup, slow_settings
from stallscope.diagnosis.watch.incidents import find_failures, find_incidents, note_incident
from stallscope.diagnosis.watch.replicas import enter_counts, enter_replicas, replica_runs
from stallscope.diagnosis.watch.results import Incident
from stallscope.diagnosis.watch.totals import MAX_NAMES, SEVERAL_RESETS, WatchTotals, add_to
from stallscope.engines.catalogue import advice_for
from stallscope.engines.engine import Signal
from stallscope.engines.labels import engine_title
from stallscope.engines.prometheus import MOST_ENGINES
from stallscope.run.clock import NS_PER_S
from stallscope.run.manifest import Ending, MissingSignal
from stallscope.run.probe_tables import ProbeNotice, Step
from stallscope.run.reader import Run
from stallscope.run.tables import Process
from stallscope.signals.gpus import find_gpu_neighbours, throttled_share
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import NOTHING, Level, around
from stallscope.timeline.gauges.concurrency import silent_slices
from stallscope.timeline.gauges.timeline import Basis, GaugeTimeline
from stallscope.timeline.replicas.data_parallel import EngineTotals, add_up, engine_runs
from stallscope.timeline.replicas.gateway import as_seen_by_client
from stallscope.timeline.sources.gauges import segment_edges
from stallscope.timeline.sources.watch import watch_timeline
from stallscope.timeline.state import State
from stallscope.timeline.waste.find import waste_in_traffic
from stallscope.whatif.gains import Savings
from stallscope.whatif.gauges import AMONG_REQUESTS, GaugeReplay

# In the history, beside the states.
RUNNING, WAITING, WATCHED = "running", "waiting", "watched"
_ACTIVE_REACH_S = 2.5
_ENGINE_LOSSES = frozenset(
    state
    for cause in CAUSES.values()
    if AMONG_REQUESTS.isdisjoint(cause.states)
    for state in cause.states
)


def enter_segment(totals: WatchTotals, run: Run, watch_started_ns: int) -> float:
    """Returns what its stalls cost, in request-seconds.

    Each replica and data-parallel engine is entered on its own. Their requests' seconds add up,
    and their own seconds are averaged.
    """
    at_s = max((run.manifest.started_ns - watch_started_ns) / NS_PER_S, 0.0)
    several = bool(run.manifest.parts)
    servers = replica_runs(run) if several else {"": run}
    if several:
        enter_replicas(totals, run, at_s)
    metrics: dict[str, Metrics] = {}
    for name, own in servers.items():
        metrics[name] = Metrics(own)
        changes = metrics[name].server_changes()
        totals.resets += changes * (not several)
        if changes >= SEVERAL_RESETS:
            servers[name] = as_seen_by_client(own)
            metrics[name] = Metrics(servers[name])
    length_s = max(float(segment_edges(own)[-1]) for own in servers.values() or [run])
    _enter_coverage(totals, run, at_s, length_s, seen=bool(servers))
    backlogs, totals.backlogs, weight = totals.backlogs, {}, 1 / max(len(servers), 1)
    entered = [
        _enter_server(totals, _Server(name, own, metrics[name], weight), backlogs, at_s)
        for name, own in servers.items()
    ]
    incidents = [incident for found, _ in entered for incident in found]
    for incident in sorted(incidents, key=lambda incident: incident.start_s):
        note_incident(totals, msgspec.structs.replace(incident, start_s=at_s + incident.start_s))
    silent_s = max((seconds for _, seconds in entered), default=0.0)
    totals.silent_s += silent_s
    if several:
        enter_counts(totals, run, metrics)
    # What led up to a server's death is worth as much as a stall of all that time.
    dying_s = length_s * any(one.manifest.ending is Ending.SERVER_GONE for one in servers.values())
    return sum(one.lost_seconds + one.failed_requests for one in incidents) + silent_s + dying_s


class _Server(NamedTuple):
    """`name` is empty for the only one. `weight` is its share in means over the replicas."""

    name: str
    run: Run
    metrics: Metrics
    weight: float


def _enter_server(
    totals: WatchTotals, server: _Server, backlogs: dict[str, int], at_s: float
) -> tuple[list[Incident], float]:
    """Returns its incidents, and for how long it was silent."""
    name, run, metrics, weight = server
    engines = engine_runs(run, metrics)
    every = {label: _evidence(totals, own, Metrics(own)) for label, own in engines.items()}
    every = every or {"": _evidence(totals, run, metrics)}
    timelines = [seen.timeline for seen in every.values()]
    _enter_signals(totals, run, metrics, timelines)
    totals.ungauged += timelines[0].basis is Basis.BUSY
    if totals.basis is not Basis.REQUESTS:
        totals.basis = timelines[0].basis
    incidents = list(find_failures(metrics, totals.last_segment))
    for label, seen in every.items():
        found = detect_all(seen)
        if who := " of ".join(filter(None, (label and engine_title(label), name))):
            found = [replace(one, evidence=f"On {who}: {one.evidence}") for one in found]
        if label and not name and (label in totals.engines or len(totals.engines) < MOST_ENGINES):
            totals.engines[label] = totals.engines.get(label, EngineTotals()) + add_up(seen.metrics)
        incidents += find_incidents(seen.timeline, found, totals.last_segment)
        replay = GaugeReplay(seen.timeline, _ENGINE_LOSSES, name + label, backlogs)
        _enter_accounts(totals, seen.timeline, replay, found, at_s, name)
        _enter_budget(totals, seen, at_s, weight / len(every), who)
        _enter_engine(totals, seen, weight / len(every))
    edges, busy_s = timelines[0].edges, np.max([one.busy_s for one in timelines], axis=0)
    silent_s = (np.diff(edges) - busy_s).clip(min=0)[silent_slices(metrics, edges)].sum()
    return [msgspec.structs.replace(i, replica=name or None) for i in incidents], float(silent_s)


def _evidence(totals: WatchTotals, run: Run, metrics: Metrics) -> WatchEvidence:
    server, neighbours = run.manifest.server, find_gpu_neighbours(run, 0, segment_edges(run)[-1])
    timeline, probed, unused = watch_timeline(run, metrics, neighbours)
    if unused:
        totals.not_seen["engine steps"] = f"counted from the metrics; of those recorded, {unused}"
    timeline, waste = waste_in_traffic(run, timeline, metrics, probed)
    settings = slow_settings(judge_startup(run.manifest.log, server))
    return WatchEvidence(
        timeline, advice_for(server), settings, run, metrics, neighbours, probed, waste
    )


def _enter_accounts(
    totals: WatchTotals,
    timeline: GaugeTimeline,
    replay: GaugeReplay,
    found: list[Candidate],
    at_s: float,
    replica: str,
) -> None:
    totals.undisturbed_s += replay.undisturbed_s
    near_s = around(timeline.edges, timeline.request_s, _ACTIVE_REACH_S)
    for one in found:
        account = totals.accounts.setdefault(one.cause, Account())
        if not one.lost_s > 0:
            account.add(one, Savings(NOTHING), at_s)
            continue
        account.add(one, savings := replay.savings(one.scenario.removed, one.uncertainty), at_s)
        if period := totals.period.get(replica):
            add_to(totals.replicas[replica].lost_s, one.cause, one.lost_s)
            add_to(period.queue_left_s, one.cause, savings.queue_left_s)
            period.explained_s += one.lost_s * bool(one.scenario.removed & _ENGINE_LOSSES)
        # A cause is active where it takes a noticeable share of the seconds around.
        lost_s = timeline.lost_to(one.scenario.removed).clip(min=0)
        active = around(timeline.edges, lost_s, _ACTIVE_REACH_S) > NOTICEABLE_SHARE * near_s
        account.active_s += float(timeline.request_s[active].sum())
        account.active_lost_s += float(lost_s[active].sum())
    if timeline.host and replica in totals.period:
        totals.period[replica].saw_host = True
    totals.backlogs |= replay.backlogs


def _enter_coverage(
    totals: WatchTotals, run: Run, at_s: float, length_s: float, *, seen: bool
) -> None:
    if totals.gone:
        totals.restarts += 1
        totals.unreachable_s += max(at_s - totals.until_s, 0.0)
        totals.backlogs = {}
    totals.gone = run.manifest.ending is Ending.SERVER_GONE
    totals.segments += 1
    totals.damaged += bool(run.damaged)
    totals.watched_s += length_s * seen
    totals.unreachable_s += length_s * (not seen)
    totals.until_s = at_s + length_s
    if run.manifest.parts:
        _enter_missing(totals, run)


def _enter_signals(
    totals: WatchTotals, run: Run, metrics: Metrics, timelines: list[GaugeTimeline]
) -> None:
    totals.saw_host |= bool(len(run.tables[Process]))
    totals.steps += len(run.tables[Step])
    totals.finished += sum(
        float(np.ptp(s.concurrency.gauges.left)) for s in timelines if s.concurrency
    )
    for name, gain in metrics.gains.items():
        add_to(totals.gains, name, gain)
    _enter_missing(totals, run)


def _enter_missing(totals: WatchTotals, run: Run) -> None:
    notices = (
        MissingSignal(f"the probe's {notice.part}", notice.reason, "see the server's log")
        for notice in run.rows(ProbeNotice)
    )
    for spot in (*run.manifest.missing, *notices):
        if len(totals.not_seen) < MAX_NAMES:
            totals.not_seen[spot.signal] = f"{spot.reason}; {spot.unlock}"


def _enter_budget(
    totals: WatchTotals, seen: WatchEvidence, at_s: float, weight: float, who: str
) -> None:
    """`who` names one of several engines."""
    timeline = seen.timeline
    states = {state: timeline.seconds[state] for state in timeline.losses}
    prefill_s = states.pop(State.LONG_PREFILL, 0 * timeline.busy_s)
    states |= {State.OTHER_PREFILL: prefill_s, State.COMPUTING: timeline.work_s}
    running = {state: float(timeline.running @ seconds) for state, seconds in states.items()}
    # To the request itself, its prefill is work.
    stalled_s = float(timeline.long_prefills.stalled @ prefill_s) if timeline.long_prefills else 0.0
    running[State.COMPUTING] += running[State.OTHER_PREFILL] - stalled_s
    running[State.OTHER_PREFILL] = stalled_s
    for state, seconds in states.items():
        add_to(totals.queue, state, float(timeline.waiting @ seconds))
        add_to(totals.running, state, running[state])
    for state, seconds in timeline.frontend_s.items():
        add_to(totals.outside, state, seconds.sum())
    add_to(totals.running, State.ASLEEP, timeline.asleep_s)
    if deferred := seen.metrics.series.get(Signal.DEFERRED):
        # They wait for a grammar, a KV transfer or an adapter, and the gauge does not say which.
        waited = Level(deferred.time_s, deferred.values).integral()
        add_to(totals.queue, State.UNEXPLAINED, waited.per_slice(timeline.edges).sum())
    series = {state.value: weight * seconds for state, seconds in states.items()}
    series[WATCHED] = weight * np.diff(timeline.edges)
    if timeline.concurrency:
        series[RUNNING] = timeline.running * timeline.busy_s
        series[WAITING] = timeline.waiting * timeline.busy_s
        if who:
            totals.history.add(
                at_s + timeline.edges, {n: series[n] for n in (RUNNING, WAITING)}, who
            )
    totals.history.add(at_s + timeline.edges, series)


def _enter_engine(totals: WatchTotals, seen: WatchEvidence, weight: float) -> None:
    timeline, neighbours = seen.timeline, seen.gpu_neighbours
    busy_s = weight * float(timeline.busy_s.sum())
    totals.busy_s += busy_s
    if not (seen.probed and seen.probed.device):
        if neighbours.busiest:
            shared = neighbours.busy_near(timeline.edges[1:])
            totals.gpu_shared_s += weight * float(timeline.busy_s[shared].sum())
            totals.gpu_neighbour = neighbours.busiest[0][0]
        if len(lowered := throttled_share(seen.run)):
            totals.gpu_slowed_s += busy_s * float((lowered > 0).mean())
    if host := timeline.host:
        totals.host_busy_s += busy_s
        totals.on_cpu_s += weight * max(float(host.run_s.sum()), 0.0)
        totals.accelerated |= host.uses_accelerator
        if host.gpu_busy_s is not None:
            totals.on_gpu_s = (totals.on_gpu_s or 0.0) + weight * float(host.gpu_busy_s.sum())
