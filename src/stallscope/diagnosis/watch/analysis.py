"""From a watch's ledger to its result."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

import msgspec

from stallscope.diagnosis.findings import Limit, duration
from stallscope.diagnosis.fleet.totals import list_engines
from stallscope.diagnosis.verdict import SLOW_SHARE, Assessment, say_failed
from stallscope.diagnosis.watch import caveats
from stallscope.diagnosis.watch.ranking import Ranking, rank_accounts
from stallscope.diagnosis.watch.results import Coverage, Incident, WatchDiagnosis, WatchLine
from stallscope.diagnosis.watch.segment import ASLEEP, RUNNING
from stallscope.diagnosis.watch.totals import Ledger
from stallscope.engines.engine import Signal
from stallscope.run.clock import NS_PER_S
from stallscope.run.manifest import Ending
from stallscope.run.watch import WatchManifest
from stallscope.signals.cache import PrefixCache
from stallscope.signals.counted import histograms, phase_seconds, watched_stage
from stallscope.signals.failures import counted_failures
from stallscope.timeline.budget import Phase, State
from stallscope.timeline.gauges.concurrency import SILENCE_S
from stallscope.timeline.sources.gauges import Basis

# A few readings of a gauge say nothing.
_LEAST_BUSY_S = 2.0
_SATURATED = 0.7
_LAST_DATE_S = 250e9


def conclude(
    manifest: WatchManifest, ledger: Ledger, name: str, kept: Mapping[int, str]
) -> WatchDiagnosis:
    """`kept` has the name of each segment that is still on disk."""
    server = manifest.server
    basis = ledger.basis or (Basis.REQUESTS if server.url else Basis.JOB)
    coverage = _coverage(manifest, ledger, len(kept))
    warnings = tuple(caveats.warnings(manifest, ledger, coverage))
    if caveats.has_mixed_replicas(ledger):
        # Every figure comes from the counters.
        kept_fields = ("watched_s", "resets", "restarts", "saw_host", "not_seen")
        ledger = Ledger(**{name: getattr(ledger, name) for name in kept_fields})
    judged = ledger.busy_s >= _LEAST_BUSY_S and ledger.total_s > 0
    ranking = Ranking()
    if judged:
        ranking = rank_accounts(ledger, basis, lambda at_s: _date(manifest, at_s))
    nameless = caveats.nameless_losses(ledger, basis) if judged else []
    doubts = [*nameless, *caveats.unpriced(ledger)] if judged else []
    incidents = tuple(
        msgspec.structs.replace(i, time=_date(manifest, i.start_s), detail=kept.get(i.segment))
        for i in ledger.incidents
    )
    finished = ledger.gains.get(f"{Signal.E2E_S}.count", ledger.finished)
    stage = watched_stage(ledger.gains, finished, ledger.watched_s)
    failures, failing = _failures(manifest, ledger, finished)
    stalled = judged and caveats.nameless_share(ledger) >= SLOW_SHARE
    assessment = Assessment.SLOW if ranking.findings or stalled else Assessment.UNKNOWN
    assessment = Assessment.FAILING if failing else assessment
    return WatchDiagnosis(
        run=name,
        url=server.url,
        engine=server.engine,
        model=next(iter(server.models), ""),
        ending=manifest.ending,
        cut_short=manifest.ending is not Ending.COMPLETE or bool(ledger.damaged),
        error="the server stopped answering, and had not come back when the watch ended"
        if manifest.ending is Ending.SERVER_GONE
        else None,
        stages=(stage,) if server.url else (),
        slo=None,
        prefix_cache=_prefix_cache(ledger),
        timestamps="engine",
        engine_histograms=histograms(ledger.gains),
        warnings=(*warnings, *doubts),
        verdict=" ".join([*failures, _sentence(ledger, basis, ranking, doubts, judged)])
        + _of_incidents(ledger, incidents),
        assessment=assessment,
        replicas=tuple(list_engines(ledger.engines)),
        budget=watch_budget(ledger),
        findings=ranking.findings,
        ruled_out=ranking.ruled_out,
        limit=_limit(ledger) if judged and not (ranking.findings or doubts) else None,
        not_seen=tuple(caveats.not_seen(manifest, ledger, basis)),
        unexplained_share=ledger.in_state(State.UNEXPLAINED) / ledger.total_s if judged else None,
        joint_speedup=ranking.joint_speedup if judged else None,
        steps=ledger.steps,
        basis=basis,
        coverage=coverage,
        incidents=incidents,
        history=ledger.history,
    )


def _failures(manifest: WatchManifest, ledger: Ledger, finished: float) -> tuple[list[str], bool]:
    """The sentences, and whether they make the server a failing one."""
    gone = manifest.ending is Ending.SERVER_GONE
    sentences = ["The server stopped answering."] * gone
    sentences += [f"The server went away {ledger.restarts} time(s)."] * bool(ledger.restarts)
    counted = counted_failures(ledger.gains, finished)
    if counted.kinds:
        sentences.append(f"{say_failed(counted.kinds, counted.requests)}.")
    return sentences, counted.failing or gone or bool(ledger.restarts)


def _coverage(manifest: WatchManifest, ledger: Ledger, kept: int) -> Coverage:
    unreachable_s = ledger.unreachable_s
    if ledger.gone and manifest.ended_ns:
        ended_s = (manifest.ended_ns - manifest.started_ns) / NS_PER_S
        unreachable_s += max(ended_s - ledger.until_s, 0.0)
    return Coverage(
        started=_date(manifest, 0),
        watched_s=ledger.watched_s,
        busy_s=ledger.busy_s,
        unreachable_s=unreachable_s,
        restarts=ledger.restarts,
        counter_resets=ledger.resets,
        segments=ledger.segments,
        segments_kept=kept,
        incidents=ledger.incident_count,
    )


def _date(manifest: WatchManifest, at_s: float) -> str:
    unix_s = (manifest.started_ns + manifest.wall_clock.offset_ns) / NS_PER_S + at_s
    return f"{datetime.fromtimestamp(min(max(unix_s, 0), _LAST_DATE_S), UTC):%Y-%m-%dT%H:%M:%SZ}"


def watch_budget(ledger: Ledger) -> tuple[WatchLine, ...]:
    return tuple(line for line in _budget(ledger) if line.seconds > 1e-6)


def _budget(ledger: Ledger) -> Iterator[WatchLine]:
    """No gauge tells prefill from decode, so the engine's totals share out every state."""
    yield from (WatchLine(Phase.QUEUE, state, seconds) for state, seconds in ledger.queue.items())
    prefill_s, decode_s = phase_seconds(ledger.gains)
    if not (prefill_s and decode_s):
        yield from (WatchLine(RUNNING, state, s) for state, s in ledger.running.items())
        return
    streams_s = ledger.running.get(State.OTHER_PREFILL, 0.0)
    share = prefill_s / max(prefill_s + decode_s - streams_s, prefill_s)
    for phase, part in (Phase.PREFILL, share), (Phase.DECODE, 1 - share):
        for state, seconds in ledger.running.items():
            if state != State.OTHER_PREFILL:
                yield WatchLine(phase, state, seconds * part)
    yield WatchLine(Phase.DECODE, State.OTHER_PREFILL, streams_s)


def _prefix_cache(ledger: Ledger) -> PrefixCache:
    state = "as the server's own traffic left it"
    if queried := ledger.gains.get(Signal.CACHE_QUERY_TOKENS):
        hits = ledger.gains.get(Signal.CACHE_HIT_TOKENS, 0.0)
        return PrefixCache(state, min(hits / queried, 1.0), "metrics", None)
    return PrefixCache(state, None, None, None)


def _limit(ledger: Ledger) -> Limit | None:
    busy_s = ledger.host_busy_s + ledger.in_state(ASLEEP)
    if not busy_s or ledger.host_busy_s < ledger.busy_s / 2:
        return None
    on_cpu, of_time = ledger.on_cpu_s / busy_s, "of the time that there was work"
    if ledger.on_gpu_s is not None:
        on_gpu = ledger.on_gpu_s / busy_s
        if on_gpu >= _SATURATED:
            return Limit("gpu", f"kernels ran {on_gpu:.0%} {of_time}")
        if on_cpu >= _SATURATED:
            evidence = f"a thread ran {on_cpu:.0%} {of_time}, kernels only {on_gpu:.0%}"
            return Limit("host-work", evidence)
    elif on_cpu >= _SATURATED and not ledger.accelerated:
        return Limit("cpu", f"it computed {on_cpu:.0%} {of_time}")
    return None


def _sentence(
    ledger: Ledger, basis: Basis, ranking: Ranking, doubts: list[str], judged: bool
) -> str:
    watched = f"In {span(ledger.watched_s)}"
    if caveats.has_mixed_replicas(ledger):
        return f"{watched} the counters kept falling, so they cannot be judged."
    if basis is Basis.BUSY and not ledger.saw_host:
        return f"{watched} neither the server's metrics nor its host could be seen."
    who = "the job" if basis is Basis.JOB else "the server"
    if not judged and ledger.silent_s > SILENCE_S:
        return f"{watched} {who} was idle, or silent: it left /metrics unanswered for a while."
    if not judged:
        return f"{watched} {who} was idle, or busy too briefly to judge."
    busy = ledger.busy_s / max(ledger.watched_s, ledger.busy_s)
    opening = f"{watched} {who} was busy {busy:.0%} of the time"
    if ranking.findings:
        best = ranking.findings[0]
        return f"{opening}, and {best.lost_share:.0%} of {basis} went to {best.cause}."
    if doubts:
        return f"{opening}. No cause was proved. {doubts[0]}"
    if ledger.host_busy_s < ledger.busy_s / 2:
        return f"{opening}. No known cause was found, but the engine's host was not seen."
    return f"{opening}. No known cause was found, but a watch cannot tell if its speed is normal."


def _of_incidents(ledger: Ledger, incidents: tuple[Incident, ...]) -> str:
    if not incidents:
        return ""
    worst = max(incidents, key=lambda incident: incident.lost_seconds)
    return (
        f" It stalled {ledger.incident_count} time(s), at worst for {span(worst.duration_s)} "
        f"({worst.cause})."
    )


def span(seconds: float) -> str:
    for unit_s, name in (86400, "days"), (3600, "hours"), (60, "minutes"):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:.1f} {name}"
    return f"{seconds:.1f} s" if seconds >= 1 else duration(seconds)
