"""From a watch's totals to its result."""

from collections.abc import Mapping, Sequence
from functools import partial

import msgspec

from stallscope.diagnosis.findings import Limit
from stallscope.diagnosis.fleet.totals import list_engines
from stallscope.diagnosis.limit import saturated
from stallscope.diagnosis.rank import Ranking, rank
from stallscope.diagnosis.results import findings_of
from stallscope.diagnosis.verdict import (
    Assessment,
    Speed,
    Timing,
    UnexplainedLoss,
    conclude,
    say_failed,
    unexplained_losses,
)
from stallscope.diagnosis.watch import caveats, replicas
from stallscope.diagnosis.watch.model import WatchModel
from stallscope.diagnosis.watch.results import Coverage, Incident, WatchDiagnosis
from stallscope.diagnosis.watch.totals import WatchTotals
from stallscope.engines.engine import Signal
from stallscope.run.clock import NS_PER_S
from stallscope.run.manifest import Ending
from stallscope.run.watch import WatchManifest
from stallscope.signals.cache import counted_cache
from stallscope.signals.engine_latency import phase_seconds, watched_stage
from stallscope.signals.failures import counted_failures
from stallscope.timeline.budget import BudgetLine, Phase, add_lines
from stallscope.timeline.gauges.concurrency import SILENCE_S
from stallscope.timeline.gauges.timeline import Basis
from stallscope.timeline.state import State
from stallscope.units import clock_time, counted, long_duration

# A few readings of a gauge say nothing. The probe times each request, so their seconds count.
LEAST_BUSY_S = 2.0


def judge_watch(
    manifest: WatchManifest, totals: WatchTotals, name: str, kept: Mapping[int, str]
) -> WatchDiagnosis:
    """`kept` has the name of each segment that is still on disk."""
    server, totals = manifest.server, replicas.closed(totals)
    basis = totals.basis or (Basis.REQUESTS if server.url else Basis.JOB)
    coverage = _coverage(manifest, totals, len(kept))
    warnings = tuple(caveats.warnings(manifest, totals, coverage))
    if caveats.has_mixed_replicas(totals):
        # Every figure comes from the counters.
        kept_fields = ("watched_s", "resets", "restarts", "saw_host", "not_seen")
        totals = WatchTotals(**{name: getattr(totals, name) for name in kept_fields})
    timed_s = max(totals.busy_s, totals.total_s * bool(totals.steps))
    budget, ranking, losses = watch_budget(totals), Ranking(), []
    if judged := timed_s >= LEAST_BUSY_S and totals.total_s > 0:
        model = WatchModel(totals, basis, partial(_date, manifest))
        ranking, losses = rank(model.candidates, model), unexplained_losses(budget, basis)
        losses += map(UnexplainedLoss, caveats.untimed(totals, ranking))
    incidents = tuple(
        msgspec.structs.replace(
            i,
            time=_date(manifest, i.start_s),
            detail=kept.get(i.segment),
            evidence=_evidence(i, basis),
        )
        for i in totals.incidents
    )
    finished = totals.gains.get(f"{Signal.E2E_S}.count", totals.finished)
    stage = watched_stage(totals, finished, totals.watched_s)
    failures, failing = _failures(manifest, totals, finished)
    timing = _timing(totals, basis, ranking, losses) if judged else _not_judged(totals, basis)
    assessment, verdict = conclude(timing, failures, failing=failing)
    result = WatchDiagnosis(
        run=name,
        url=server.url,
        engine=server.engine,
        model=next(iter(server.models), ""),
        ending=manifest.ending,
        cut_short=manifest.ending is not Ending.COMPLETE or bool(totals.damaged),
        error="the server stopped answering, and had not come back when the watch ended"
        if manifest.ending is Ending.SERVER_GONE
        else None,
        stages=(stage,) if server.url else (),
        slo=None,
        prefix_cache=counted_cache("as the server's own traffic left it", totals),
        timestamps="engine",
        engine_histograms=totals.histograms(),
        warnings=(*warnings, *(loss.sentence for loss in losses)),
        verdict=verdict + _of_incidents(totals, incidents),
        assessment=assessment,
        replicas=tuple(list_engines(totals.engines)),
        budget=budget,
        findings=findings_of(ranking),
        ruled_out=ranking.ruled_out,
        limit=watch_limit(totals) if judged and not (ranking.ranked or losses) else None,
        not_seen=tuple(caveats.not_seen(manifest, totals, basis)),
        unexplained_share=totals.in_state(State.UNEXPLAINED) / totals.total_s if judged else None,
        joint_speedup=ranking.joint_speedup if judged else None,
        steps=totals.steps,
        basis=basis,
        coverage=coverage,
        incidents=incidents,
        history=totals.history,
    )
    return replicas.located(result, totals) if totals.replicas else result


def _failures(
    manifest: WatchManifest, totals: WatchTotals, finished: float
) -> tuple[list[str], bool]:
    """The sentences, and whether they make the server a failing one."""
    gone = manifest.ending is Ending.SERVER_GONE
    sentences = ["The server stopped answering."] * gone
    if totals.restarts:
        sentences.append(f"The server went away {counted(totals.restarts, 'time')}.")
    sentences += (outages := list(replicas.outages(totals)))
    failed = counted_failures(totals, finished)
    if failed.kinds:
        sentences.append(f"{say_failed(failed.kinds, failed.requests)}.")
    return sentences, failed.failing or gone or bool(totals.restarts or outages)


def _coverage(manifest: WatchManifest, totals: WatchTotals, kept: int) -> Coverage:
    unreachable_s = totals.unreachable_s
    if totals.gone and manifest.ended_ns:
        ended_s = (manifest.ended_ns - manifest.started_ns) / NS_PER_S
        unreachable_s += max(ended_s - totals.until_s, 0.0)
    return Coverage(
        started=_date(manifest, 0),
        watched_s=totals.watched_s,
        busy_s=totals.busy_s,
        unreachable_s=unreachable_s,
        restarts=totals.restarts,
        counter_resets=totals.resets,
        segments=totals.segments,
        segments_kept=kept,
        incidents=totals.incident_count,
        started_unix_s=_started_s(manifest),
    )


def _started_s(manifest: WatchManifest) -> float:
    return (manifest.started_ns + manifest.wall_clock.offset_ns) / NS_PER_S


def _date(manifest: WatchManifest, at_s: float) -> str:
    return clock_time(_started_s(manifest) + at_s)


def _evidence(incident: Incident, basis: Basis) -> str:
    """A cause's own words are of a whole segment, which may hold several incidents."""
    if incident.failed_requests:
        return incident.evidence
    lost = []
    if engine_s := min(incident.engine_lost_s, incident.duration_s):
        lost.append(f"the {'job' if basis is Basis.JOB else 'engine'} lost {engine_s:,.1f} s")
    if basis is Basis.REQUESTS or not lost:
        lost.append(f"its requests together lost {incident.lost_seconds:,.1f} s")
    own = f"In these {long_duration(incident.duration_s)}, {' and '.join(lost)}."
    return f"{own} (In all of its segment: {incident.evidence})"


def watch_budget(totals: WatchTotals) -> tuple[BudgetLine, ...]:
    """No gauge tells prefill from decode, so the engine's totals share out every state."""
    lines = [(Phase.OUTSIDE, *line) for line in totals.outside.items()]
    lines += [(Phase.QUEUE, *line) for line in totals.queue.items()]
    prefill_s, decode_s = phase_seconds(totals)
    if not (prefill_s and decode_s):
        return add_lines([*lines, *((Phase.RUNNING, *line) for line in totals.running.items())])
    running = dict(totals.running)
    stalled_s = running.pop(State.OTHER_PREFILL, 0.0)
    share = prefill_s / max(prefill_s + decode_s - stalled_s, prefill_s)
    for phase, part in (Phase.PREFILL, share), (Phase.DECODE, 1 - share):
        lines += [(phase, state, seconds * part) for state, seconds in running.items()]
    return add_lines([*lines, (Phase.DECODE, State.OTHER_PREFILL, stalled_s)])


def watch_limit(totals: WatchTotals) -> Limit | None:
    busy_s = totals.host_busy_s + totals.in_state(State.ASLEEP)
    if not busy_s or totals.host_busy_s < totals.busy_s / 2:
        return None
    on_gpu = None if totals.on_gpu_s is None else totals.on_gpu_s / busy_s
    return saturated(totals.on_cpu_s / busy_s, on_gpu, accelerated=totals.accelerated)


def _opening(totals: WatchTotals, basis: Basis) -> str:
    return f"In {long_duration(totals.watched_s)} the {'job' if basis is Basis.JOB else 'server'}"


def _timing(
    totals: WatchTotals, basis: Basis, ranking: Ranking, losses: Sequence[UnexplainedLoss]
) -> Timing:
    busy = totals.busy_s / max(totals.watched_s, totals.busy_s)
    why = "a watch has nothing to hold it against"
    if totals.host_busy_s < totals.busy_s / 2:
        why = "the engine's host was not seen"
    opening = f"{_opening(totals, basis)} was busy {busy:.0%} of the time"
    return Timing(opening, ranking, losses, Speed(Assessment.UNKNOWN, why), basis=basis)


def _not_judged(totals: WatchTotals, basis: Basis) -> str:
    watched = f"In {long_duration(totals.watched_s)}"
    if caveats.has_mixed_replicas(totals):
        return f"{watched} the counters kept falling, so they cannot be judged."
    if basis is Basis.BUSY and not totals.saw_host:
        return f"{watched} neither the server's metrics nor its host could be seen."
    if totals.silent_s > SILENCE_S:
        return (
            f"{_opening(totals, basis)} was idle, or silent: it left /metrics "
            "unanswered for a while."
        )
    return f"{_opening(totals, basis)} was idle, or busy too briefly to judge."


def _of_incidents(totals: WatchTotals, incidents: tuple[Incident, ...]) -> str:
    if not (stalls := [one for one in incidents if not one.failed_requests]):
        return ""
    worst = max(stalls, key=lambda incident: incident.lost_seconds)
    how = "once" if totals.stall_count == 1 else f"{totals.stall_count:,} times, at worst"
    return f" It stalled {how} for {long_duration(worst.duration_s)} ({worst.cause})."
