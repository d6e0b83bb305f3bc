"""Finds the runs of slices in which a replica was slow, failed requests or was down."""

import math
from collections.abc import Iterator

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.run.history import DOWN_S, RESTARTED
from stallscope.signals.failures import FAILURES, counted_failures
from stallscope.signals.scrapes import Slices, Work
from stallscope.signals.series import Flags, Floats, ratio, true_runs
from stallscope.timeline.history.normal import LEAST_TOKENS, Normal
from stallscope.timeline.replicas.data_parallel import EngineTotals

SLOWDOWN = 1.5
# Steps that take longer only because of more traffic are an incident from this factor on.
BUSIER_SLOWDOWN = 2.0

_SLOW_SLICE, _SLOW_SLICE_NOISES = 1.35, 1.5
# The first token alone must take so many times as long, and so much longer.
_LATE_FACTOR, _LATE_S = 3.0, 0.5
_LEAST_LOSS_S = 5.0
# One scrape is an incident only if it is this slow.
_ALONE = 3.0
_LEAST_NOISE = 0.05
# However slow the worst slices are, those at the square root of this belong with them.
_HIGHEST, _MOST_CORES = 9.0, 200
_LONGEST_IDLE_S = 60
_LEAST_FAILURES, _FAILED_SHARE, _RISE = 3, 0.05, 3


def slow_periods(work: Work, normal: Normal | None, scrape_s: float) -> Iterator[slice]:
    """Without a `normal`, only a queue can be seen."""
    token_s = normal.token_s(work) if normal else ratio(work.decode_s, work.tokens)
    decode_s = token_s * work.tokens if normal else work.decode_s
    served_s = (work.first_s - work.queue_s).clip(min=0)
    first_s = np.minimum(normal.first_s(work), work.first_s) if normal else served_s
    # Where requests are not timed, the queue is known from a gauge alone, which may catch a burst.
    waited_s = np.where(work.requests > 0, work.first_s, served_s)
    waited_s = np.maximum(waited_s, first_s + work.sure_queue_s) + work.stuck_s
    amounts = np.array([work.decode_s, decode_s, waited_s, first_s, work.requests, work.tokens])
    usual_s = normal.usual.token_s if normal else np.inf
    judged = (work.tokens >= LEAST_TOKENS) | (work.decode_s + waited_s >= work.length_s / 2)
    slowness = np.log(_slowness(amounts, usual_s)) * judged
    noise = max(normal.noise if normal else 0, _LEAST_NOISE)
    # The more slices there are, the further the worst of them is from the rest by chance.
    least_score = noise * (1 + math.sqrt(2 * math.log(max(judged.sum(), 2))))
    least = max(math.log(_SLOW_SLICE), _SLOW_SLICE_NOISES * noise)
    for first, end in _runs(slowness >= least, ~judged, work.length_s):
        for period in _cores(slowness, judged, slice(first, end), least):
            sums = amounts[:, period].sum(axis=1)
            factor = float(_slowness(sums, usual_s))
            took_s, decode_s, waited_s, first_s, _, tokens = sums
            lost_s = took_s - min(decode_s, usual_s * max(tokens, 1)) + waited_s - first_s
            if (
                factor >= (SLOWDOWN if work.length_s[period].sum() > 1.5 * scrape_s else _ALONE)
                and math.log(factor) * math.sqrt(judged[period].sum()) >= least_score
                and lost_s >= _LEAST_LOSS_S
            ):
                yield period


def failing_periods(slices: Slices) -> Iterator[slice]:
    """Where a larger share failed than at other times, or all the time."""
    failed = np.sum([slices.gained(signal) for signal in FAILURES], axis=0)
    finished = slices.gained(f"{Signal.E2E_S}.count")
    asked = np.maximum(np.maximum(slices.gained(Signal.ANSWERS), finished), failed)
    if failed.sum() < _LEAST_FAILURES:
        return
    shares = ratio(failed, asked)
    usual = float(np.quantile(shares[asked > 0], 0.4))
    least = _FAILED_SHARE if usual >= 1 / _RISE else max(_FAILED_SHARE, _RISE * usual)
    for first, end in _runs(shares >= least, asked == 0, slices.work.length_s):
        if failed[first:end].sum() >= _LEAST_FAILURES:
            gains = {
                name.value: float(slices.gained(name)[first:end].sum())
                for name in (*FAILURES, Signal.ANSWERS)
            }
            if counted_failures(EngineTotals(gains), finished[first:end].sum()).failing:
                yield slice(first, end)


def outages(slices: Slices, step_s: float) -> Iterator[slice]:
    """Scrapes failed twice or more, until a restart or the end. Else the server may have worked."""
    ended = slices.restarted.copy()
    ended[-1] |= bool(np.isnan(slices.scrapes.column(RESTARTED)[-1]))
    for place in np.flatnonzero(ended & (slices.gained(DOWN_S) >= 2 * step_s)):
        yield slice(place, place + 1)


def _slowness(amounts: Floats, usual_token_s: float) -> Floats:
    """The worst of whole requests, of decode, and of the first token; at least 1."""
    took_s, decode_s, waited_s, first_s, requests, tokens = amounts
    # Requests that are stuck have no normal time to be divided by.
    whole = ratio(took_s + waited_s, np.maximum(decode_s + first_s, (took_s + waited_s) / 100))
    steps = ratio(took_s, decode_s) * (tokens >= LEAST_TOKENS)
    busier = ratio(took_s, np.maximum(tokens, LEAST_TOKENS)) / usual_token_s / BUSIER_SLOWDOWN
    late = np.minimum(
        ratio(waited_s, first_s) / _LATE_FACTOR, ratio(waited_s - first_s, requests) / _LATE_S
    )
    return np.asarray(
        np.max([1 + 0 * whole, whole, steps, SLOWDOWN * busier, SLOWDOWN * late], axis=0)
    )


def _cores(slowness: Floats, judged: Flags, run: slice, least: float) -> list[slice]:
    """Divides a run where its level changes, in the order of time. `slowness` is a logarithm.

    The worst part has the greatest sum above half its height. What is left on each side may be
    noise or another incident, and is divided in the same way.
    """
    cores, left = [], [run]
    while left:
        part = left.pop()
        own = slowness[part]
        if not (own >= least).any():
            continue
        height = min(float(np.sort(own[own >= least])[-3:].mean()), math.log(_HIGHEST))
        sums = np.append(0, np.cumsum((own - max(height / 2, least - 1e-9)) * judged[part]))
        end = int(np.argmax(sums - np.minimum.accumulate(sums)))
        first = end - int(np.argmin(sums[: end + 1][::-1]))
        cores.append(slice(part.start + first, part.start + end))
        if end > first and len(cores) < _MOST_CORES:
            left += [slice(part.start, part.start + first), slice(part.start + end, part.stop)]
    return sorted((one for one in cores if one.stop > one.start), key=lambda one: one.start)


def _runs(flags: Flags, idle: Flags, length_s: Floats) -> list[tuple[int, int]]:
    """A run goes on over one other slice, and over a minute without requests."""
    runs: list[tuple[int, int]] = []
    for first, end in true_runs(flags).tolist():
        between = slice(runs[-1][1] if runs else 0, first)
        if (
            runs
            and (~idle[between]).sum() <= 1
            and length_s[between][idle[between]].sum() <= _LONGEST_IDLE_S
        ):
            first = runs.pop()[0]
        runs.append((first, end))
    return runs
