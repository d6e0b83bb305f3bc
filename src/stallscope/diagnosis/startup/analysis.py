"""From a log's facts to the waterfall of a start and its findings."""

from collections.abc import Iterator

from msgspec.structs import replace

from stallscope.diagnosis.findings import RuledOut, duration
from stallscope.diagnosis.startup import suspects
from stallscope.diagnosis.startup.results import PhaseTime, Startup, StartupFinding
from stallscope.diagnosis.startup.suspects import Suspect
from stallscope.engines.catalogue import engine_named
from stallscope.run.manifest import Server
from stallscope.run.startup import LogFacts, Phase, Setting

_CAUSES = (suspects.weight_download, suspects.slow_weight_load, suspects.cold_compile)
_NOTICEABLE_SHARE = 0.10
_NOTICEABLE_S = 2.0


def judge_startup(log: LogFacts | None, server: Server | None = None) -> Startup | None:
    """`server` adds what was seen of the live one. None if there is nothing to say."""
    live = server.in_effect if server else ()
    if log is None:
        return Startup(settings=_settings(live)) if live else None
    if server and server.weight_bytes and not log.weight_bytes:
        log = replace(log, weight_bytes=server.weight_bytes)
    phases_s = _from_launch(log, server.ready_after_s if server else None)
    total_s, advice = sum(phases_s.values()), engine_named(log.engine).advice
    outcomes = [cause(log, advice) for cause in _CAUSES]
    judged = [_judge(o, total_s) if isinstance(o, Suspect) else o for o in outcomes]
    findings = [outcome for outcome in judged if isinstance(outcome, StartupFinding)]
    alibis = {o.cause: o for o in judged if isinstance(o, RuledOut)}
    return Startup(
        total_s=total_s or None,
        phases=tuple(PhaseTime(phase, seconds) for phase, seconds in phases_s.items() if total_s),
        findings=tuple(sorted(findings, key=lambda finding: -finding.lost_seconds)),
        ruled_out=tuple(o for o in alibis.values() if all(f.cause != o.cause for f in findings)),
        settings=_settings((*log.settings, *live)),
        notes=(*_notes(log, server), *(o for o in judged if isinstance(o, str))),
    )


def _from_launch(log: LogFacts, ready_after_s: float | None) -> dict[Phase, float]:
    """A Python engine imports for a while before its first line, which no log can show."""
    phases_s = dict(log.phases_s)
    if phases_s and ready_after_s and log.starts == 1:
        before = Phase.IMPORTS if Phase.IMPORTS in phases_s else Phase.OTHER
        unlogged_s = ready_after_s - max(sum(phases_s.values()), log.answering_after_s or 0)
        # An engine may list its models before it has loaded them.
        phases_s[before] = phases_s.get(before, 0) + max(unlogged_s, 0)
    return {phase: phases_s[phase] for phase in Phase if phase in phases_s}


def _judge(suspect: Suspect, total_s: float) -> StartupFinding | RuledOut:
    most_s, lost_s, least_s = (min(saved_s, total_s) for saved_s in suspect.saved_s)
    if lost_s < max(_NOTICEABLE_S, _NOTICEABLE_SHARE * total_s):
        bar = f"{_NOTICEABLE_S:g} s" if lost_s < _NOTICEABLE_S else f"{_NOTICEABLE_SHARE:.0%}"
        return RuledOut(suspect.cause, f"it cost {duration(lost_s)}, under {bar} of the start")
    return StartupFinding(
        cause=suspect.cause,
        lost_share=lost_s / total_s,
        lost_seconds=lost_s,
        evidence=suspect.evidence,
        advice=suspect.advice,
        predicted_s=total_s - lost_s,
        predicted_s_low=total_s - most_s,
        predicted_s_high=total_s - least_s,
    )


def _settings(every: tuple[Setting, ...]) -> tuple[Setting, ...]:
    """Of two with one name the later counts, unless the first knew of a fallback to that value."""
    named: dict[str, Setting] = {}
    for setting in every:
        first = named.get(setting.name)
        if not (first and first.fell_back and first.in_effect == setting.in_effect):
            named[setting.name] = setting
    return tuple(sorted(named.values(), key=lambda s: (not s.fell_back, not s.may_slow)))


def _notes(log: LogFacts, server: Server | None) -> Iterator[str]:
    if log.starts > 1:
        yield f"The log holds {log.starts} starts; this is the last."
    if log.earlier_crashes:
        yield f"In {log.earlier_crashes:,} earlier start(s) the engine died of an error."
    if not log.starts:
        yield "The log lacks the beginning of the start, so phases or settings may be missing."
    elif not log.phases_s:
        yield "The log times no phase of the start."
    elif Phase.OTHER not in log.phases_s:
        yield "The log's lines have no times, so only phases that state their own length are shown."
    elif server and server.ready_after_s:
        return
    elif log.answering_after_s is None:
        yield "The log ends before the server answers."
    elif Phase.IMPORTS in log.phases_s:
        yield "The imports before the log's first line are not counted."
