"""Preemptions as they show from outside: one stream stands still while the others go on."""

from dataclasses import fields

import numpy as np

from stallscope.analysis.chunks import Gaps
from stallscope.analysis.metrics import Metrics
from stallscope.analysis.progress import track_progress
from stallscope.analysis.series import Flags, Floats, Level
from stallscope.engines.engine import Signal

KV_FULL = 0.9

_LONG_GAP_FACTOR = 3
_MISSED_STEPS = 2.5


def split_off_preempted(gaps: Gaps, metrics: Metrics) -> tuple[Gaps, Gaps]:
    """The gaps in which a stream ran, and those that it sat out: as many as counted, at most."""
    counted = round(metrics.gained(Signal.PREEMPTIONS))
    sat_out = np.zeros(len(gaps.end_s), bool)
    if not (counted and len(sat_out)):
        return gaps, _where(gaps, sat_out)
    length_s = gaps.end_s - gaps.start_s
    long = length_s > _LONG_GAP_FACTOR * np.median(length_s)
    steps = track_progress(_where(gaps, ~long)).steps.between(gaps.start_s, gaps.end_s)
    missed = np.where(long, steps - gaps.tokens, 0)
    sat_out[np.argsort(-missed)[: min(counted, (missed >= _MISSED_STEPS).sum())]] = True
    return _where(gaps, ~sat_out), _where(gaps, sat_out)


def waited_for_kv(metrics: Metrics, starts_s: Floats, ends_s: Floats) -> Flags:
    """Whether a scrape in each interval shows requests waiting, if the cache ever ran out."""
    usage, waiting = metrics.series.get(Signal.KV_USAGE), metrics.series.get(Signal.WAITING)
    if not (usage and waiting and cache_ran_out(metrics)):
        return np.zeros(len(starts_s), bool)
    seen_s = usage.time_s[Level(waiting.time_s, waiting.values).at(usage.time_s) > 0]
    return np.asarray(np.searchsorted(seen_s, ends_s) > np.searchsorted(seen_s, starts_s))


def cache_ran_out(metrics: Metrics) -> bool:
    usage = metrics.series.get(Signal.KV_USAGE)
    return bool(metrics.gained(Signal.PREEMPTIONS) or (usage and usage.values.max() >= KV_FULL))


def _where(gaps: Gaps, chosen: Flags) -> Gaps:
    return Gaps(*(getattr(gaps, field.name)[chosen] for field in fields(gaps)))
