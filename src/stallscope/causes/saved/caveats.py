"""What saved files leave in doubt, and what they cannot show."""

from collections.abc import Iterator

from stallscope.analysis.budget import Phase
from stallscope.analysis.saved.phases import finished
from stallscope.analysis.saved.window import Span, Window
from stallscope.causes.findings import duration
from stallscope.causes.ranking import NOTICEABLE_SHARE
from stallscope.causes.saved.inquiry import Inquiry
from stallscope.engines.engine import Signal
from stallscope.run.saved import SavedManifest
from stallscope.run.startup import LogFacts

_WATCH = "run `stallscope watch URL` on the server's host"
DEFERRED = "deferred: they wait for a KV transfer, a grammar or a LoRA adapter, not for a slot"
_MANY_OPEN = 0.25
_OFTEN = 0.1
# Time outside includes the wait for the step under way, which a healthy server has too.
_MUCH_OUTSIDE = 0.25


def window_warnings(window: Window) -> Iterator[str]:
    last = window.pages[-1]
    if window.span is Span.SINCE_START:
        yield (
            "With one page, the figures are totals since the server started, warm-up included. "
            "Save a page before and one after the slow period to look at that alone."
        )
    elif window.span is Span.SINCE_RESTART:
        yield (
            "The server was restarted between the pages, or they are of two replicas. The figures "
            f"are the totals of {last.file} alone, since its server started."
        )
    elif window.span is Span.REVERSED:
        yield (
            f"{last.file} has the higher counters, and was taken as the later page. If the server "
            "was restarted between the two, give the later one alone."
        )
    if window.dropped:
        yield (
            "One page is cut short or filtered. These are not in both, in whole or part, and were "
            f"left out: {', '.join(window.dropped)}."
        )
    if len(last.models) > 1:
        yield "The page has several models, and their figures were added up."
    running, waiting = window.levels(Signal.RUNNING), window.levels(Signal.WAITING)
    if (open_requests := sum(running + waiting)) > _MANY_OPEN * finished(window) > 0:
        yield (
            f"{open_requests:,.0f} request(s) were under way when a page was saved, and only "
            f"{finished(window):,.0f} finished, so the figures are rough. Save them further apart."
        )
    if any(waiting) and window.mean(Signal.QUEUE_S) is None:
        most, beside = max(zip(waiting, running, strict=True))
        yield (
            f"{most:,.0f} request(s) were waiting, with {beside:,.0f} running, when a page was "
            f"saved. The pages do not say for how long; {_WATCH} to see what that costs."
        )


def log_warnings(log: LogFacts) -> Iterator[str]:
    """Signs of trouble with no time attached, which are therefore no findings."""
    for engine, reports in log.every_reports().items():
        of = f" of engine {engine}" if engine else ""
        if reports.queued >= max(_OFTEN * reports.busy, 1):
            yield (
                f"In {reports.queued:,} of the log's {reports.busy:,} reports{of} under load, up "
                f"to {reports.waiting.max:,.0f} request(s) were waiting; in "
                f"{reports.queued_on_full_kv:,} of those the KV cache was 90% full or more."
            )
        if reports.deferred.mean >= max(_OFTEN * reports.running.mean, 1e-9):
            yield (
                f"In the log's reports{of}, up to {reports.deferred.max:,.0f} request(s) were "
                f"{DEFERRED}."
            )
    if log.preemptions:
        yield f"The log shows {log.preemptions:,} preemption(s) for lack of KV cache."
    if log.compiles_while_serving:
        yield (
            f"The log shows {log.compiles_while_serving:,} kernel compile(s) after the start, but "
            "not what they cost."
        )


def nameless_losses(inquiry: Inquiry) -> Iterator[str]:
    gaps, total_s = inquiry.gaps, inquiry.total_s
    if gaps and not gaps.prompts and inquiry.stalled_s >= NOTICEABLE_SHARE * total_s:
        yield (
            f"{inquiry.stalled_s / total_s:.0%} of request time went to gaps between tokens of "
            f"{duration(gaps.long_s)} or more, for no reason that the pages show."
        )
    if (outside := inquiry.phases.get(Phase.OUTSIDE, 0) / total_s) >= _MUCH_OUTSIDE:
        yield (
            f"{outside:.0%} of request time passed before the engine queued the requests: in the "
            "API front end, or waiting for the step under way."
        )


def not_seen(manifest: SavedManifest, inquiry: Inquiry | None) -> Iterator[str]:
    if not manifest.pages:
        yield "queue and stalls: a log does not time them; add two saved /metrics pages"
    if inquiry and Phase.QUEUE not in inquiry.phases:
        yield f"queue: the pages do not time it, so the budget leaves it out; {_WATCH}"
    if inquiry and not inquiry.gaps:
        yield f"stalls: the pages have no histogram of the gaps between tokens; {_WATCH}"
    if inquiry:
        yield (
            "caches: the pages show neither whether prompts could share a prefix, nor what "
            "speculation costs; run `stallscope diagnose URL --dataset FILE`"
        )
    yield (
        "host and GPU: what slows every step alike, such as a CPU quota, a busy neighbour or heavy "
        f"sampling, counts as computing; {_WATCH}"
    )
    yield "client, network and proxy: the engine does not time them; run `stallscope diagnose URL`"
    if manifest.log is None:
        yield "start-up and settings: no log was given; add the server's log"
