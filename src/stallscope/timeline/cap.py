"""A limit on connections before the engine: requests enter only as others end."""

from collections.abc import Callable

import numpy as np

from stallscope.signals.requests import Requests
from stallscope.signals.series import Floats, Level, slot_free_s
from stallscope.timeline.traffic import Occupancy

_LEAST_WAIT_S = 0.02
_LEAST_SCRAPES = 2
# Behind a slow front end requests also enter in turn, but the engine is idle between them.
_FULL_SHARE = 0.7
# Clocks may show one more in the engine for a moment, as one ends and the next starts.
_MOMENT_SHARE = 0.02


def find_cap(
    requests: Requests, inside_by_s: Floats, occupancy: Occupancy, slots: int | None
) -> int | None:
    """Something must show that the engine did not queue them itself: its gauges, or idle slots."""
    present = occupancy.present
    if occupancy.lag and (present > occupancy.running).any():
        # What such a gauge has missed of a queue looks like a queue before the engine.
        return None
    cap = max(_most_at_once(inside_by_s, requests.last_s), round(present.max(initial=0)))
    if (waiting := _waiting(requests, inside_by_s, cap)) is None:
        return None
    quickest_s = (inside_by_s - requests.sent_s).min()
    full = _is_full(waiting, inside_by_s - quickest_s, requests.last_s, cap)
    if len(present):
        seen = present[waiting.at(occupancy.time_s) > 0]
        shown = len(seen) >= _LEAST_SCRAPES and (full or seen.mean() >= _FULL_SHARE * cap)
    else:
        shown = full and (slots or 0) > cap and not np.isnan(requests.server_prefill_s).all()
    return cap if shown else None


def cap_from_arrivals(
    requests: Requests, arrived_s: Floats, frontend_stuck_s: Callable[[Floats, Floats], Floats]
) -> int | None:
    """Where the engine says when it got each request."""
    cap = _most_at_once(arrived_s, requests.last_s)
    if (waiting := _waiting(requests, arrived_s, cap)) is None:
        return None
    stuck = (
        frontend_stuck_s(requests.sent_s, arrived_s).sum() > (arrived_s - requests.sent_s).sum() / 2
    )
    return cap if not stuck and _is_full(waiting, arrived_s, requests.last_s, cap) else None


def _most_at_once(starts_s: Floats, ends_s: Floats) -> int:
    level = Level.of_intervals(starts_s, np.maximum(ends_s, starts_s))
    held_s = np.bincount(level.levels[:-1].round().astype(int), np.diff(level.times), 2)
    at_least_s = np.cumsum(held_s[::-1])[::-1]
    return max(int(np.flatnonzero(at_least_s >= _MOMENT_SHARE * at_least_s[1]).max()), 1)


def _waiting(requests: Requests, inside_by_s: Floats, cap: int) -> Level | None:
    """1 while a request waits whose entry a cap of this size explains, if there are several."""
    free_s = slot_free_s(inside_by_s, requests.last_s, cap).clip(requests.sent_s, inside_by_s)
    held = free_s - requests.sent_s > np.maximum((inside_by_s - free_s) / 2, _LEAST_WAIT_S)
    if held.sum() < 2:
        return None
    return Level.of_intervals(requests.sent_s[held], free_s[held]).occupied()


def _is_full(waiting: Level, starts_s: Floats, ends_s: Floats, cap: int) -> bool:
    waited = waiting.integral()
    return bool(waited.between(starts_s, ends_s).sum() >= _FULL_SHARE * cap * waited.values[-1])
