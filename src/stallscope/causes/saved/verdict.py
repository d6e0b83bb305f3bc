"""From the numbers of saved files to a result."""

from dataclasses import dataclass

import msgspec

from stallscope.analysis.budget import BudgetLine, Phase, State
from stallscope.analysis.cache import PrefixCache
from stallscope.analysis.saved.buckets import histograms
from stallscope.analysis.saved.phases import finished, phase_seconds
from stallscope.analysis.saved.window import Span, Window, open_window
from stallscope.causes.findings import RuledOut, duration
from stallscope.causes.ranking import NOTICEABLE_SHARE
from stallscope.causes.results import Diagnosis, Finding
from stallscope.causes.saved import caveats, suspects
from stallscope.causes.saved.inquiry import Inquiry, draw_up, open_inquiry
from stallscope.causes.startup.results import Startup
from stallscope.causes.startup.verdict import judge_startup
from stallscope.engines.catalogue import engine_named
from stallscope.engines.engine import Signal
from stallscope.errors import InputError
from stallscope.run.manifest import Ending
from stallscope.run.saved import SavedManifest
from stallscope.run.startup import Timings

_CAUSES = (suspects.kv_preemption, suspects.prefill_interference, suspects.queueing)
# A queue that is not this many times as long as the engine's stalls may be their symptom.
_BEYOND_STALLS = 2
_LOG_ALONE = "A log alone does not show where the time of requests went."


@dataclass(frozen=True)
class _Ranking:
    findings: tuple[Finding, ...]
    ruled_out: tuple[RuledOut, ...]
    undecided: tuple[str, ...]


def judge_saved(manifest: SavedManifest, name: str) -> Diagnosis:
    """`name` is what the result calls the run."""
    window = open_window(manifest.pages) if manifest.pages else None
    engines = [part.engine for part in (*manifest.pages, manifest.log) if part]
    if len(set(engines)) != 1:
        raise InputError(
            f"the files are of different servers: {' and '.join(dict.fromkeys(engines))}"
            if engines
            else f"{name} has neither a page nor a log"
        )
    phases = phase_seconds(window) if window else {}
    advice = engine_named(engines[0]).advice
    inquiry = open_inquiry(window, phases, advice) if window and phases else None
    startup = judge_startup(manifest.log)
    result = Diagnosis(
        run=name,
        url="",
        engine=engines[0],
        model=", ".join(window.pages[-1].models) if window else "",
        ending=Ending.COMPLETE,
        cut_short=False,
        error=None,
        stages=(),
        slo=None,
        prefix_cache=_prefix_cache(window),
        timestamps="engine",
        engine_histograms=histograms(window) if window else {},
        warnings=(
            *(caveats.window_warnings(window) if window else ()),
            *(caveats.log_warnings(manifest.log) if manifest.log else ()),
        ),
        verdict=_without_requests(window) if window else _LOG_ALONE,
        not_seen=tuple(caveats.not_seen(manifest, inquiry)),
        startup=startup,
    )
    if inquiry:
        result = _with_requests(result, inquiry)
    elif not window and manifest.log and manifest.log.timings:
        result = _with_logged_requests(result, manifest.log.timings)
    return msgspec.structs.replace(result, verdict=result.verdict + _of_the_start(startup))


def _of_the_start(startup: Startup | None) -> str:
    if startup is None or startup.total_s is None:
        return ""
    opening = f" The start took {duration(startup.total_s)}"
    if not startup.findings:
        return f"{opening}."
    first = startup.findings[0]
    return f"{opening}, and {first.lost_share:.0%} of that went to {first.cause}."


def _with_requests(result: Diagnosis, inquiry: Inquiry) -> Diagnosis:
    budget, ranking = draw_up(inquiry), _rank(inquiry)
    nameless = list(caveats.nameless_losses(inquiry))
    unexplained_s = sum(line.seconds for line in budget if line.state is State.UNEXPLAINED)
    savings = [1 - 1 / finding.predicted_speedup for finding in ranking.findings]
    joint_speedup = suspects.speedup_without(1, sum(savings))
    findings = tuple(
        msgspec.structs.replace(finding, speedup_after_other_fixes=1 + saving * joint_speedup)
        for finding, saving in zip(ranking.findings, savings, strict=True)
    )
    return msgspec.structs.replace(
        result,
        verdict=_sentence(inquiry, ranking.findings, nameless),
        budget=budget,
        findings=findings,
        ruled_out=ranking.ruled_out,
        warnings=(*result.warnings, *nameless),
        not_seen=(*ranking.undecided, *result.not_seen),
        unexplained_share=unexplained_s / inquiry.total_s,
        joint_speedup=joint_speedup,
    )


def _with_logged_requests(result: Diagnosis, timings: Timings) -> Diagnosis:
    phases = {Phase.PREFILL: timings.prefill_s, Phase.DECODE: timings.decode_s}
    mean_s = sum(phases.values()) / max(timings.requests, 1)
    return msgspec.structs.replace(
        result,
        verdict=f"The log's {timings.requests:,} request(s) took {duration(mean_s)} on average in "
        "the engine. A log alone does not show why.",
        budget=tuple(BudgetLine(phase, State.COMPUTING, s) for phase, s in phases.items() if s > 0),
    )


def _rank(inquiry: Inquiry) -> _Ranking:
    findings, ruled_out, undecided = [], [], []
    for found in filter(None, (cause(inquiry) for cause in _CAUSES)):
        if found.lost_share >= NOTICEABLE_SHARE:
            if found.cause == "queueing" and inquiry.queue_s < _BEYOND_STALLS * inquiry.stalled_s:
                undecided.append(
                    f"queueing: the queue took {found.lost_share:.0%} of request time, but may be "
                    "a symptom of the long gaps between tokens; look again once those are gone"
                )
            else:
                findings.append(found)
        elif alibi := _alibi(inquiry, found):
            ruled_out.append(RuledOut(found.cause, alibi))
    findings.sort(key=lambda finding: -finding.predicted_speedup)
    return _Ranking(tuple(findings), tuple(ruled_out), tuple(undecided))


def _alibi(inquiry: Inquiry, found: Finding) -> str | None:
    little_queue = inquiry.queue_s < NOTICEABLE_SHARE * inquiry.total_s
    if found.cause == "queueing":
        return f"the queue took {found.lost_share:.0%} of request time"
    if found.cause == "kv-preemption" and little_queue:
        return None if inquiry.window.gained(Signal.PREEMPTIONS) else "no request was preempted"
    return None


def _prefix_cache(window: Window | None) -> PrefixCache:
    if window and (queried := window.gained(Signal.CACHE_QUERY_TOKENS)):
        hit_share = min(window.gained(Signal.CACHE_HIT_TOKENS) / queried, 1)
        return PrefixCache("unknown", hit_share, "metrics", None)
    return PrefixCache("unknown", None, None, None)


def _without_requests(window: Window) -> str:
    if window.span in (Span.SINCE_START, Span.SINCE_RESTART):
        return "The page times no finished request."
    if any(window.gains.values()):
        return "The pages time no request that finished between them. Save them further apart."
    if all(window.levels(Signal.RUNNING)):
        return (
            "No counter moved between the pages, though requests were running: they were saved at "
            "the same moment, or the engine is stuck."
        )
    return (
        "No counter moved between the pages: they are the same, or the server was idle. Give one "
        "alone for the totals since the server started."
    )


def _sentence(inquiry: Inquiry, findings: tuple[Finding, ...], nameless: list[str]) -> str:
    if count := finished(inquiry.window):
        opening = f"{count:,.0f} request(s) took {duration(inquiry.total_s / count)} on average"
    else:
        tokens = max(inquiry.window.gained(Signal.OUTPUT_TOKENS), 1)
        opening = (
            f"Requests took {duration(inquiry.total_s)} in all in the engine, and each of their "
            f"{tokens:,.0f} output tokens {duration(inquiry.phases[Phase.DECODE] / tokens)}"
        )
    if findings:
        return f"{opening}, and {findings[0].lost_share:.0%} of that went to {findings[0].cause}."
    if nameless:
        return f"{opening}. No known cause was found, but {nameless[0]}"
    return f"{opening}. The pages prove no cause, but cannot show a slow host or GPU."
