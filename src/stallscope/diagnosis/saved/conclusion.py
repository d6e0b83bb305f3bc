"""What a verdict on saved files is made of."""

from collections.abc import Sequence

from stallscope.diagnosis.findings import FloorDistance
from stallscope.diagnosis.rank import Ranking
from stallscope.diagnosis.saved.parts import Part
from stallscope.diagnosis.saved.servers import SavedServer
from stallscope.diagnosis.startup.results import Startup
from stallscope.diagnosis.verdict import (
    Assessment,
    Speed,
    Timing,
    UnexplainedLoss,
    say_failed,
)
from stallscope.engines.engine import Signal
from stallscope.run.served import Benchmark
from stallscope.run.startup import LogFacts
from stallscope.signals.failures import FailureCounts, counted_failures, log_failures
from stallscope.signals.pages.pairing import Span
from stallscope.timeline.budget import Phase
from stallscope.timeline.counters.phases import finished
from stallscope.timeline.logged.work import Kind
from stallscope.timeline.sources.counters import CounterTimeline
from stallscope.timeline.sources.logs import LogTimeline
from stallscope.units import counted, duration, long_duration, size

# The steps' speed stands for the server's only if they are most of the time.
_MOSTLY_DECODE = 2 / 3
# The part of its bandwidth that a device still reaches when its speed is normal.
_STILL_NORMAL = 0.5
_SOURCES = {Kind.BENCHMARK: "the benchmark", Kind.PAGES: "the pages"}


def failures(server: SavedServer, results: Sequence[Benchmark]) -> tuple[list[str], bool]:
    """With whether the server is failing. A log and pages cover different times, so their counts
    stay apart."""
    window, log = server.window, server.log.facts if server.log else None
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
    if lost := sum(one.failed for one in results):
        sent = FailureCounts(lost + sum(one.requests for one in results), {}, {"failed": lost})
        said.append(f"In the benchmark, {lost:,.0f} of {sent.requests:,.0f} requests failed.")
        failing |= sent.failing
    return said, failing


def source_of(part: Part) -> str:
    kind = part.timeline.work.kind if isinstance(part.timeline, LogTimeline) else Kind.PAGES
    return _SOURCES.get(kind, "the log")


def of_parts(
    parts: Sequence[Part],
    unused: Sequence[Part],
    ranking: Ranking,
    losses: Sequence[UnexplainedLoss],
) -> Timing:
    paged = [part.timeline for part in parts if isinstance(part.timeline, CounterTimeline)]
    logged = [part.timeline for part in parts if isinstance(part.timeline, LogTimeline)]
    opening = _of_requests(paged) if paged else _of_logged(logged)
    checked = parts if logged else [p for p in unused if isinstance(p.timeline, LogTimeline)]
    speeds = [(part.replica, _speed(part)) for part in checked or parts]
    whose, speed = next((s for s in speeds if s[1].assessment is not Assessment.HEALTHY), speeds[0])
    unchecked = {part.replica for part in parts} - {whose for whose, _ in speeds}
    undecided = any(part.ranking.undecided for part in parts)
    if speed.assessment is Assessment.HEALTHY and (unchecked or undecided):
        speed = Speed(Assessment.UNKNOWN, "only a part of the time could be checked")
    elif whose:
        speed = Speed(speed.assessment, f"on {whose}, {speed.reason}")
    return Timing(opening, ranking, losses, speed, basis="that" if paged else "request time")


def floor_distance(parts: Sequence[Part]) -> FloorDistance | None:
    """Of the log that is farthest from its floor. With drafts, a token is not a step."""
    logs = [part.timeline for part in parts if isinstance(part.timeline, LogTimeline)]
    known = [
        FloorDistance(1000 * log.pace.token_s, 1000 * log.expected.floor_s)
        for log in logs
        if log.pace and log.expected and log.deployment.accepted_share is None
        if 0 < log.expected.floor_s <= log.pace.token_s
    ]
    return max(known, key=lambda one: one.step_ms / one.floor_ms, default=None)


def _speed(part: Part) -> Speed:
    if not isinstance(timeline := part.timeline, LogTimeline):
        return Speed(Assessment.UNKNOWN, "saved pages cannot show a slow host or GPU")
    pace, expected, own, work = timeline.pace, timeline.expected, timeline.deployment, timeline.work
    if not pace:
        return Speed(Assessment.UNKNOWN, f"{source_of(part)} times no steady decoding")
    batch = f" in a batch of {pace.batch:,.0f}" * (pace.batch >= 2)
    took = f"a token takes {duration(pace.token_s)}{batch}"
    if own.platform == "cpu":
        return Speed(Assessment.UNKNOWN, f"{took}, but no log says how fast its CPU is")
    if not (expected and own.weight_bytes) or own.weights_estimated:
        wanted = "the device" if own.weight_bytes and not expected else "the weights' size"
        return Speed(
            Assessment.UNKNOWN, f"{took}, but no line gives {wanted}, as a full start does"
        )
    weights, bytes_per_s = size(own.weight_bytes), own.weight_bytes / pace.token_s
    read = f"{took}, which reads its {weights} of weights at {bytes_per_s / 1e9:,.0f} GB/s"
    if own.has_experts is not False or own.accepted_share is not None:
        read = f"{took}, for {weights} of weights that it may not all read"
    elif not expected.device:
        most = bytes_per_s / _STILL_NORMAL / 1e9
        read += f". That is normal on a device of up to {most:,.0f} GB/s"
    if not expected.device:
        return Speed(Assessment.UNKNOWN, f"{read}; name the device with --device")
    read += f", on {expected.device} with {expected.bytes_per_s / 1e9:,.0f} GB/s"
    if not pace.is_normal:
        return Speed(Assessment.UNKNOWN, f"{read}; `stallscope diagnose` can judge that closely")
    if (work.tokens * pace.token_s).sum() < _MOSTLY_DECODE * timeline.total_s:
        return Speed(Assessment.UNKNOWN, f"{read}. That is normal, but the prefills are not judged")
    return Speed(Assessment.HEALTHY, read)


def _of_logged(timelines: Sequence[LogTimeline]) -> str:
    works, total_s = [one.work for one in timelines], sum(one.total_s for one in timelines)
    if count := sum(one.benchmark.requests for one in timelines if one.benchmark):
        took = f"{counted(count, 'request')} took {duration(total_s / count)}"
        return f"The benchmark's {took} on average"
    if all(work.kind is Kind.REQUESTS for work in works):
        count = sum(len(work.seconds) * work.weight for work in works)
        return f"The log's {counted(count, 'request')} took {duration(total_s / count)} on average"
    seconds = max(1e-9, *(float(work.seconds.sum()) for work in works))
    tokens = sum(work.tokens.sum() for work in works)
    running, waiting = (
        sum(getattr(work, name).sum() for work in works) / seconds
        for name in ("running_s", "queue_s")
    )
    return (
        f"Over {long_duration(seconds)}, {running:,.1f} requests ran and {waiting:,.1f} waited on "
        f"average, for {tokens / seconds:,.1f} output tokens/s"
    )


def _of_requests(timelines: Sequence[CounterTimeline]) -> str:
    total_s = sum(timeline.total_s for timeline in timelines)
    if count := sum(finished(timeline.window) for timeline in timelines):
        opening = f"{counted(count, 'request')} took {duration(total_s / count)} on average"
    else:
        tokens = max(sum(i.window.gained(Signal.OUTPUT_TOKENS) for i in timelines), 1)
        decode_s = sum(timeline.split.phases[Phase.DECODE] for timeline in timelines)
        opening = (
            f"Requests took {duration(total_s)} in all in the engine, and each of their "
            f"{tokens:,.0f} output tokens {duration(decode_s / tokens)}"
        )
    return opening


def of_no_time(server: SavedServer) -> str:
    if not (window := server.window):
        if server.log and (share := server.log.deployment.host_share):
            return (
                f"{share:.0%} of the weights are not on the GPU, which slows every token. The log "
                "times no request, so add the lines of one to see what that costs."
            )
        return "The log times no request." if server.log else "The benchmark times no request."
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


def of_the_start(startup: Startup | None, log: LogFacts | None) -> str:
    """Empty unless the log has the whole of it."""
    if not (startup and startup.total_s and log and log.starts and log.answering_after_s):
        return ""
    opening = f" The start took {duration(startup.total_s)}"
    if not startup.findings:
        return f"{opening}."
    first = startup.findings[0]
    return f"{opening}, and {first.lost_share:.0%} of that went to {first.cause}."
