"""How many requests the engine held, as its gauges tell it."""

from dataclasses import dataclass

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import Flags, Floats, Level, Total, ratio

# Any of these moves when the engine works, also on a request that no scrape saw.
_WORK = (Signal.STEPS, Signal.PROMPT_TOKENS, Signal.COMPUTED_PROMPT_TOKENS, Signal.OUTPUT_TOKENS)
_MAX_REQUESTS = 1e9

SILENCE_S = 1.5


@dataclass(frozen=True)
class RequestGauges:
    """The requests at each of `time_s`, and how many had `left` by then, at least."""

    time_s: Floats
    running: Floats
    waiting: Floats
    left: Floats


@dataclass(frozen=True)
class Concurrency:
    """For each slice. `running` and `waiting` are means over the time with a request.

    `likely_s` is that time by the readings alone. It is `certain` only where the engine cannot
    have emptied between two of them, and `possible` unless it surely had nothing to do.
    """

    gauges: RequestGauges
    running: Floats
    waiting: Floats
    likely_s: Floats
    certain: Flags
    possible: Flags


def counted(metrics: Metrics, time_s: Floats, *names: str) -> Floats:
    """The growth, by each moment, of the first of these counters that the engine has."""
    for name in names:
        if series := metrics.series.get(name):
            return Level(series.time_s, series.increase()).at(time_s)
    return np.zeros(len(time_s))


def read_gauges(metrics: Metrics) -> RequestGauges | None:
    gauge = metrics.series.get(Signal.RUNNING)
    if gauge is None:
        return None
    time_s, running = gauge.time_s, gauge.values.clip(max=_MAX_REQUESTS)
    queue = metrics.series.get(Signal.WAITING)
    waiting = Level(queue.time_s, queue.values).at(time_s) if queue else np.zeros(len(time_s))
    waiting = waiting.clip(max=_MAX_REQUESTS)
    fell = (-np.diff(running + waiting)).clip(min=0)
    if f"{Signal.E2E_S}.count" in metrics.series:
        ended = np.diff(counted(metrics, time_s, f"{Signal.E2E_S}.count"))
        if metrics.gauges_lag:
            # They show a request's end a scrape after it was counted.
            fell[1:] -= (ended - fell).clip(min=0)[:-1]
    else:
        # Without a count of requests, this one at least moves whenever one ends.
        ended = (np.diff(counted(metrics, time_s, Signal.DECODE_TOTAL_S)) > 0).astype(float)
    left = np.cumsum(np.maximum(ended, fell))
    return RequestGauges(time_s, running, waiting, np.concatenate([[0.0], left]))


def gauged_concurrency(metrics: Metrics, edges: Floats) -> Concurrency | None:
    if (gauges := read_gauges(metrics)) is None:
        return None
    held = gauges.running + gauges.waiting
    middles_s = (edges[:-1] + edges[1:]) / 2
    following = np.searchsorted(gauges.time_s, middles_s)
    before, after = (following - 1).clip(min=0), following.clip(max=len(held) - 1)
    # Requests that came during a silence are still in the socket when the scrape is answered.
    silent = gauges.time_s[after] - gauges.time_s[before] > SILENCE_S
    after = np.where(silent & (held[after] == 0), after + 1, after).clip(max=len(held) - 1)
    ends = (held[before] > 0).astype(float) + (held[after] > 0)
    work = np.sum([counted(metrics, gauges.time_s, name) for name in _WORK], axis=0)
    staying = np.minimum(held[before], held[after]) - (gauges.left[after] - gauges.left[before])
    running = ratio(gauges.running[before] + gauges.running[after], ends)
    waiting = ratio(gauges.waiting[before] + gauges.waiting[after], ends)
    unanswered = following == len(held)
    return Concurrency(
        gauges,
        running=np.where(ends > 0, running, 1.0),
        waiting=waiting,
        likely_s=np.diff(edges) * ends / 2,
        certain=(staying > 0) & ~unanswered,
        possible=(ends > 0) | (work[after] > work[before]),
    )


def silent_slices(metrics: Metrics, edges: Floats) -> Flags:
    """Those in which the engine had long left a scrape unanswered."""
    if (gauge := metrics.series.get(Signal.RUNNING)) is None:
        return np.zeros(len(edges) - 1, bool)
    time_s = np.append(gauge.time_s, max(edges[-1], gauge.time_s[-1]))
    return Level(time_s, np.append(np.diff(time_s), 0.0)).at(edges[:-1]) > SILENCE_S


def timed_concurrency(
    running: Level, waiting: Level, in_engine: Level, left_s: Floats, edges: Floats
) -> Concurrency:
    """From each request's own times."""
    busy_s = in_engine.integral().per_slice(edges)
    left = np.searchsorted(np.sort(left_s), edges, side="right").astype(float)
    return Concurrency(
        RequestGauges(edges, running.at(edges), waiting.at(edges), left),
        running=ratio(running.integral().per_slice(edges), busy_s),
        waiting=ratio(waiting.integral().per_slice(edges), busy_s),
        likely_s=busy_s,
        certain=busy_s > 0,
        possible=busy_s > 0,
    )


def spread_over(time_s: Floats, amounts: Floats, edges: Floats, weights: Floats) -> Floats:
    """Amounts between two of `time_s`, put onto the slices in proportion to `weights`."""
    weight = Total.of_slices(edges, weights)
    shares = ratio(amounts, weight.per_slice(time_s)).clip(max=1)
    return weights * Level(time_s, np.append(shares, 0.0)).at((edges[:-1] + edges[1:]) / 2)
