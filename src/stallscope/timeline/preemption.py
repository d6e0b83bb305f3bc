"""Preemptions as they show from outside: one stream stalls while the others go on."""

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.signals.chunks import Gaps
from stallscope.signals.metrics import Metrics, Scraped
from stallscope.signals.series import Flags, Floats, Level
from stallscope.timeline.progress import track_progress

KV_FULL = 0.9

_LONG_GAP_FACTOR = 3
_MISSED_STEPS = 2.5


def split_off_preempted(gaps: Gaps, metrics: Metrics) -> tuple[Gaps, Gaps]:
    """The gaps in which a stream ran, and those in which it was preempted: at most as counted."""
    counted = round(metrics.gained(Signal.PREEMPTIONS))
    preempted = np.zeros(len(gaps), bool)
    if not (counted and len(preempted)):
        return gaps, gaps.where(preempted)
    long = gaps.length_s > _LONG_GAP_FACTOR * np.median(gaps.length_s)
    steps = track_progress(gaps.where(~long)).steps.between(gaps.start_s, gaps.end_s)
    missed = np.where(long, steps - gaps.tokens, 0)
    preempted[np.argsort(-missed)[: min(counted, (missed >= _MISSED_STEPS).sum())]] = True
    return gaps.where(~preempted), gaps.where(preempted)


def waited_for_kv(metrics: Metrics, starts_s: Floats, ends_s: Floats) -> Flags:
    """Whether a scrape in each interval shows requests waiting, if the cache ever ran out."""
    usage, waiting = metrics.series.get(Signal.KV_USAGE), metrics.series.get(Signal.WAITING)
    if not (usage and waiting and cache_ran_out(metrics)):
        return np.zeros(len(starts_s), bool)
    seen_s = usage.time_s[waiting.at(usage.time_s) > 0]
    return np.asarray(np.searchsorted(seen_s, ends_s) > np.searchsorted(seen_s, starts_s))


def cache_ran_out(metrics: Metrics) -> bool:
    return bool(metrics.gained(Signal.PREEMPTIONS) or cache_full(metrics).levels.any())


def cache_full(metrics: Metrics) -> Level:
    """1 from each scrape at which the KV cache had no room for another request."""
    if not (usage := metrics.series.get(Signal.KV_USAGE)):
        return Level(np.zeros(0), np.zeros(0))
    full = usage.values >= KV_FULL
    if {Signal.RUNNING, Signal.WAITING} <= metrics.series.keys() and not metrics.engines:
        blocked = _blocked_on_kv(metrics, usage)
        # Twice in a row, since a request also waits for a moment when a step is under way.
        full[1:] |= blocked[1:] & blocked[:-1]
    return Level(usage.time_s, full.astype(float))


def _blocked_on_kv(metrics: Metrics, usage: Scraped) -> Flags:
    """A cache of a few large requests is full long before its gauge says so. An engine may also
    reserve room for tokens still to come: it then only decodes, with slots free."""
    series, times_s = metrics.series, usage.time_s
    running, waiting = series[Signal.RUNNING].at(times_s), series[Signal.WAITING].at(times_s)
    no_blocks = (running > 0) & (usage.values * (running + 1) >= running)
    if metrics.slots and {Signal.STEPS, Signal.DECODE_STEPS} <= series.keys():
        decoded = series[Signal.DECODE_STEPS].growth_at(times_s)
        no_blocks |= (decoded > 0) & (series[Signal.STEPS].growth_at(times_s) == decoded)
    return no_blocks & (waiting > 0) & (running < (metrics.slots or np.inf))
