"""From a log's facts to the waterfall of a start and its findings."""

import dataclasses
from collections.abc import Iterator

from msgspec.structs import replace

from stallscope.causes.base.candidate import NOTICEABLE_SHARE, Candidate
from stallscope.causes.base.evidence import StartupEvidence
from stallscope.causes.base.registry import detect_all
from stallscope.diagnosis.accounts import SumsModel
from stallscope.diagnosis.rank import Ranked, rank
from stallscope.diagnosis.startup.results import PhaseTime, Startup, StartupFinding
from stallscope.engines.catalogue import engine_named
from stallscope.run.manifest import Server
from stallscope.run.startup import LogFacts, Phase, Setting
from stallscope.signals.series import NOTHING, Range
from stallscope.units import counted, duration
from stallscope.whatif.gains import Savings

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
    candidates = detect_all(StartupEvidence(log, advice))
    ranking = rank([_weighed(one, total_s) for one in candidates], SumsModel(total_s or 1.0))
    return Startup(
        total_s=total_s or None,
        phases=tuple(PhaseTime(phase, seconds) for phase, seconds in phases_s.items() if total_s),
        findings=tuple(_finding(one, total_s) for one in ranking.ranked),
        ruled_out=ranking.ruled_out,
        settings=_settings((*log.settings, *live)),
        notes=(*_notes(log, server), *(one.undecided or "" for one in ranking.undecided)),
    )


def slow_settings(startup: Startup | None) -> tuple[Setting, ...]:
    return tuple(one for one in (startup.settings if startup else ()) if one.may_slow)


def _weighed(found: Candidate, total_s: float) -> Candidate:
    if not found.savings:
        return found
    saved_s = Range(*(min(seconds, total_s) for seconds in found.savings.alone_s))
    bar = f"{_NOTICEABLE_S:g} s" if saved_s.likely < _NOTICEABLE_S else f"{NOTICEABLE_SHARE:.0%}"
    return dataclasses.replace(
        found,
        ruled_out_reason=f"it cost {duration(saved_s.likely)}, under {bar} of the start",
        least_share=max(NOTICEABLE_SHARE, _NOTICEABLE_S / max(total_s, _NOTICEABLE_S / 2)),
        lost_s=saved_s.likely,
        savings=Savings(saved_s, saved_s.likely),
    )


def _finding(one: Ranked, total_s: float) -> StartupFinding:
    saved_s = one.candidate.savings.alone_s if one.candidate.savings else NOTHING
    return StartupFinding(
        **one.fields(),
        lost_seconds=saved_s.likely,
        predicted_s=total_s - saved_s.likely,
        predicted_s_low=total_s - saved_s.high,
        predicted_s_high=total_s - saved_s.low,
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
        yield f"In {counted(log.earlier_crashes, 'earlier start')} the engine died of an error."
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
