"""What a verdict on saved files is made of.

They cannot check the engine's speed, so it is never `healthy`.
"""

from collections.abc import Sequence

from stallscope.diagnosis.rank import Ranking
from stallscope.diagnosis.startup.results import Startup
from stallscope.diagnosis.verdict import (
    SLOW_SHARE,
    Assessment,
    Speed,
    Timing,
    UnexplainedLoss,
    say_failed,
)
from stallscope.engines.engine import Signal
from stallscope.engines.labels import engine_title
from stallscope.run.startup import LogFacts
from stallscope.signals.failures import counted_failures, log_failures
from stallscope.signals.pages.pairing import Span
from stallscope.signals.pages.window import Window
from stallscope.timeline.budget import Phase
from stallscope.timeline.counters.phases import finished
from stallscope.timeline.sources.counters import CounterTimeline
from stallscope.units import duration

_ENOUGH_REPORTS = 5


def failures(window: Window | None, log: LogFacts | None) -> tuple[list[str], bool]:
    """With whether the server is failing. A log and pages cover different times, so their counts
    stay apart."""
    said, failing = [], bool(log and log.crashed)
    if failing:
        said.append("The log shows that the engine died of an error.")
    paged = counted_failures(window, finished(window)) if window else None
    if paged and paged.kinds:
        said.append(f"{say_failed(paged.kinds, paged.requests)}.")
        failing |= paged.failing
    logged = log_failures(log) if log else None
    if logged and logged.kinds:
        if not (paged and paged.kinds) or logged.failing > paged.failing:
            said.append(f"In the log, {say_failed(logged.kinds, logged.requests)}.")
        failing |= logged.failing
    return said, failing


def of_requests(
    timelines: Sequence[CounterTimeline], ranking: Ranking, losses: Sequence[UnexplainedLoss]
) -> Timing:
    total_s = sum(timeline.total_s for timeline in timelines)
    if count := sum(finished(timeline.window) for timeline in timelines):
        opening = f"{count:,.0f} request(s) took {duration(total_s / count)} on average"
    else:
        tokens = max(sum(i.window.gained(Signal.OUTPUT_TOKENS) for i in timelines), 1)
        decode_s = sum(timeline.split.phases[Phase.DECODE] for timeline in timelines)
        opening = (
            f"Requests took {duration(total_s)} in all in the engine, and each of their "
            f"{tokens:,.0f} output tokens {duration(decode_s / tokens)}"
        )
    unchecked = Speed(Assessment.UNKNOWN, "saved pages cannot show a slow host or GPU")
    return Timing(opening, ranking, losses, unchecked)


def of_no_request(window: Window) -> str:
    if window.span in (Span.SINCE_START, Span.SINCE_RESTART):
        return "The page times no finished request."
    if any(window.gains.values()):
        return "The pages time no request that finished between them. Save them further apart."
    if all(page.values.get(Signal.RUNNING) for page in window.pages):
        return (
            "No counter moved between the pages, though requests were running: they were saved at "
            "the same moment, or the engine is stuck."
        )
    return (
        "No counter moved between the pages: they are the same, or the server was idle. Give "
        "one alone for the totals since the server started."
    )


def of_log(log: LogFacts) -> Timing | str:
    if timings := log.timings:
        mean_s = (timings.prefill_s + timings.decode_s) / max(timings.requests, 1)
        opening = (
            f"The log's {timings.requests:,} request(s) took {duration(mean_s)} on average "
            "in the engine"
        )
        return Timing(
            opening, Ranking(), (), Speed(Assessment.UNKNOWN, "a log alone does not show why")
        )
    shares = {
        label: waiting / (waiting + reports.running.mean)
        for label, reports in log.every_reports().items()
        if reports.busy >= _ENOUGH_REPORTS
        and (waiting := reports.waiting.mean + reports.deferred.mean) > 0
    }
    label = max(shares, key=lambda label: shares[label], default="")
    if (share := shares.get(label, 0)) < SLOW_SHARE:
        return (
            "A log alone does not show where the time of requests went, nor whether their "
            "speed is normal."
        )
    waiting_in = UnexplainedLoss(
        f"in the log's reports, {share:.0%} of the requests in "
        f"{engine_title(label) if label else 'the engine'} were waiting, not running.",
        share,
        share,
    )
    return Timing(
        "A log alone times no request", Ranking(), [waiting_in], Speed(Assessment.UNKNOWN, "")
    )


def of_the_start(startup: Startup | None, log: LogFacts | None) -> str:
    """Empty unless the log has the whole of it."""
    if not (startup and startup.total_s and log and log.starts and log.answering_after_s):
        return ""
    opening = f" The start took {duration(startup.total_s)}"
    if not startup.findings:
        return f"{opening}."
    first = startup.findings[0]
    return f"{opening}, and {first.lost_share:.0%} of that went to {first.cause}."
