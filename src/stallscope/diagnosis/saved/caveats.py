"""What saved files leave in doubt, and what they cannot show."""

from collections.abc import Iterator, Sequence

import numpy as np

from stallscope.causes.base.candidate import NOTICEABLE_SHARE
from stallscope.diagnosis.saved.parts import Part
from stallscope.diagnosis.saved.servers import SavedServer
from stallscope.diagnosis.verdict import UnexplainedLoss
from stallscope.engines.catalogue import engine_named
from stallscope.engines.engine import Signal
from stallscope.signals.pages.pairing import Span, have_start_times
from stallscope.signals.pages.window import Window, shows_a_queue
from stallscope.timeline.budget import Phase
from stallscope.timeline.counters.phases import finished
from stallscope.timeline.sources.counters import CounterTimeline
from stallscope.timeline.sources.logs import LogTimeline
from stallscope.timeline.state import State
from stallscope.units import counted, duration

_WATCH = "run `stallscope watch URL` on the server's host"
_DEFERRED = "for a KV transfer, a grammar or a LoRA adapter, not for a slot"
_MANY_OPEN = 0.25
# Time outside includes the wait for the step under way, which a healthy server has too.
_MUCH_OUTSIDE = 0.25


def warnings_of(server: SavedServer) -> Iterator[str]:
    if server.window:
        yield from window_warnings(server.window)
    if not (log := server.log):
        return
    if log.facts.every_reports() and not log.reports:
        yield "This run has only the sums of its log's reports; explain the log again for findings."
    if log.facts.preemptions and not log.reports:
        yield f"The log shows {counted(log.facts.preemptions, 'preemption')} for lack of KV cache."
    if compiles := log.facts.compiles_while_serving:
        yield (
            f"The log shows {counted(compiles, 'kernel compile')} after the start, but not what "
            "that cost."
        )
    if log.deployment.host_share and server.window and not (log.requests.rows or log.reports):
        yield (
            f"{log.deployment.host_share:.0%} of the weights are not on the GPU, but the log times "
            "no request. Add the lines of a slow one."
        )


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
    # Those on the pages between ended within the window.
    pages = len(running) / max(len(window.engines), 1)
    open_requests = sum(running + waiting) * min(2 / pages, 1)
    if open_requests > _MANY_OPEN * finished(window) > 0:
        yield (
            f"A page was saved with {counted(open_requests, 'request')} under way, and only "
            f"{finished(window):,.0f} finished, so the figures are rough. Save them further apart."
        )
    most, beside = max(zip(waiting, running, strict=True))
    seen = f"A page was saved with {counted(most, 'request')} waiting and {beside:,.0f} running."
    if (queue_s := window.mean(Signal.QUEUE_S)) is None:
        if most:
            yield f"{seen} The pages do not say for how long; {_WATCH} to see what that costs."
    elif shows_a_queue(window) and queue_s < NOTICEABLE_SHARE * (window.mean(Signal.E2E_S) or 0):
        yield f"{seen} The figures do not hold their wait yet; save another page later."


def unexplained_losses(parts: Sequence[Part]) -> list[UnexplainedLoss]:
    """The largest first."""
    total_s, losses = sum(part.timeline.total_s for part in parts), list[UnexplainedLoss]()
    for part in parts:
        if isinstance(part.timeline, CounterTimeline):
            losses += _losses(part.timeline, total_s)
        else:
            losses += _logged_losses(part.timeline, part.title, total_s)
    return sorted(losses, key=lambda loss: -loss.share)


def _logged_losses(
    timeline: LogTimeline, title: str | None, total_s: float
) -> Iterator[UnexplainedLoss]:
    stuck = timeline.ledger.lines.get((Phase.RUNNING, State.UNEXPLAINED), 0)
    lost_s = float(timeline.lost_s(State.UNEXPLAINED).sum())
    if lost_s >= NOTICEABLE_SHARE * timeline.total_s:
        what = f"was a wait with slots and KV cache free, as one {_DEFERRED}"
        if np.any(stuck):
            what = "passed while requests were running and the engine made no token"
        share, on = lost_s / total_s, f" on {title}" if title else ""
        sentence = f"{lost_s / timeline.total_s:.0%} of request time{on} {what}."
        yield UnexplainedLoss(sentence, share, share)


def _losses(timeline: CounterTimeline, total_s: float) -> Iterator[UnexplainedLoss]:
    gaps, split = timeline.gaps, timeline.split

    def loss(
        seconds: float, least_share: float, what: str, *, waited: bool
    ) -> Iterator[UnexplainedLoss]:
        if (share := seconds / timeline.total_s) >= least_share:
            yield UnexplainedLoss(
                f"{share:.0%} of request time{timeline.on_engine} {what}.",
                seconds / total_s,
                seconds / total_s * waited,
            )

    if gaps and not gaps.prompts:
        what = (
            f"went to gaps between tokens of {duration(gaps.long_s)} or more, for no reason that "
            "the pages show"
        )
        yield from loss(timeline.stalled_s, NOTICEABLE_SHARE, what, waited=True)
    what = f"seems to have been a wait {_DEFERRED}, by those that waited when a page was saved"
    yield from loss(split.deferred_s, NOTICEABLE_SHARE, what, waited=True)
    what = "is timed by no series of the pages, and may be a queue or work"
    yield from loss(sum(split.unexplained.values()), _MUCH_OUTSIDE, what, waited=False)
    if Phase.OUTSIDE not in split.unexplained:
        what = (
            "passed before the engine queued the requests: in the API front end, or waiting for "
            "the step under way"
        )
        yield from loss(split.phases.get(Phase.OUTSIDE, 0), _MUCH_OUTSIDE, what, waited=False)


def not_seen(servers: Sequence[SavedServer], parts: Sequence[Part]) -> Iterator[str]:
    windows, logs = [s.window for s in servers if s.window], [s.log for s in servers if s.log]
    timelines = [part.timeline for part in parts if isinstance(part.timeline, CounterTimeline)]
    if not windows and any(engine_named(one.engine).metrics for one in servers):
        yield "short waits and stalls: only /metrics pages time each of them; add two saved pages"
    if any(len(one.pages) > 1 and not have_start_times(*one.pages) for one in windows):
        yield (
            "restarts: the pages do not say when their server started, so a restart or another "
            "replica shows only if a counter fell; save both from one server, past any gateway"
        )
    if any(log.facts.reports_disabled for log in logs) and not windows:
        yield "running and waiting requests: with several API servers the engine logs no reports"
    if any(Phase.QUEUE not in timeline.split.phases for timeline in timelines):
        yield f"queue: the pages do not time it, so the budget leaves it out; {_WATCH}"
    elif not all(timeline.split.queue_is_timed for timeline in timelines):
        yield f"queue: the pages do not time it, and show it only at their own moments; {_WATCH}"
    if not all(timeline.gaps for timeline in timelines):
        yield f"stalls: the pages have no histogram of the gaps between tokens; {_WATCH}"
    if timelines:
        yield (
            "caches: the pages show neither whether prompts could share a prefix, nor what "
            "speculation costs; run `stallscope diagnose URL --dataset FILE`"
        )
    yield (
        "host and GPU: what slows every step alike, such as a CPU quota, a busy neighbour or heavy "
        f"sampling, is not named, and unless it is large counts as computing; {_WATCH}"
    )
    yield "client, network and proxy: the engine does not time them; run `stallscope diagnose URL`"
    if not logs:
        yield "start-up and settings: no log was given; add the server's log"
