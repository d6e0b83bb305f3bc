"""An engine that hands over a step's tokens only when the next step has ended.

One that schedules ahead does so where launching a step takes all of its time, as on a CPU.
"""

from dataclasses import replace

import numpy as np

from stallscope.signals.chunks import Gaps
from stallscope.signals.requests import Requests
from stallscope.signals.series import Flags, Floats, Ints

# Tokens that are within this share of a usual gap were handed over together.
_TOGETHER = 0.15
_MOST_TOGETHER_ELSEWHERE = 0.02
_LONG_GAP = 1.5


def hands_over_late(requests: Requests, gaps: Gaps) -> bool:
    """Then the last two tokens before a pause come together, as no others do."""
    near_s = _near_s(gaps)
    pauses_s = np.intersect1d(requests.last_s[_before_a_pause(requests, near_s)], gaps.end_s)
    others = gaps.length_s[~np.isin(gaps.end_s, requests.last_s)]
    if not (len(pauses_s) and len(others)) or (others < near_s).mean() > _MOST_TOGETHER_ELSEWHERE:
        return False
    # The last steps have the smallest batch, so each is also compared with the one before it.
    last = gaps.where(np.isin(gaps.request, gaps.request[np.isin(gaps.end_s, pauses_s)]))
    last = last.where(np.lexsort((last.start_s, last.end_s, last.request)))
    most_s = (_TOGETHER * last.length_s[:-1]).clip(max=near_s)
    together = (np.diff(last.request) == 0) & (last.length_s[1:] < most_s)
    return bool(np.isin(pauses_s, last.end_s[1:][together]).mean() > 0.5)


def as_made(requests: Requests, gaps: Gaps) -> tuple[Requests, Gaps]:
    """With each token at the end of its own step, when those before it were handed over."""
    near_s = _near_s(gaps)
    every_s = np.sort(np.concatenate([requests.first_s, gaps.end_s]))
    handed_s = every_s[np.diff(every_s, prepend=-np.inf) > near_s]
    late_s = np.diff(handed_s, prepend=-np.inf)

    def place(time_s: Floats) -> Ints:
        return np.searchsorted(handed_s, time_s, "right") - 1

    # A prefill may follow a pause or a chunk without a token, and a decode step follows it.
    following_s = np.append(late_s, [np.inf, np.inf])
    decode_s = np.minimum(following_s[1:-1], following_s[2:])
    decode_s = decode_s.clip(max=_LONG_GAP * np.median(gaps.length_s))
    stays = place(gaps.start_s) == place(gaps.end_s)
    prefill = ~np.isin(np.arange(len(handed_s)), place(gaps.end_s[~stays]))
    late_s = np.where(prefill & (late_s > _LONG_GAP * decode_s), decode_s, late_s)

    def made_s(time_s: Floats, at_once: Flags | bool = False) -> Floats:
        return time_s - np.where(at_once, 0, late_s[place(time_s)])

    only = (requests.first_s == requests.last_s) & _before_a_pause(requests, near_s)
    first_s = np.maximum(made_s(requests.first_s, only), requests.sent_s + near_s)
    last_s = made_s(requests.last_s, only | np.isin(requests.last_s, gaps.end_s[stays]))
    return (
        replace(requests, first_s=first_s, last_s=np.maximum(last_s, first_s)),
        replace(gaps, start_s=made_s(gaps.start_s), end_s=made_s(gaps.end_s, stays)),
    )


def _near_s(gaps: Gaps) -> float:
    return _TOGETHER * float(np.median(gaps.length_s)) if len(gaps) else 0.0


def _before_a_pause(requests: Requests, near_s: float) -> Flags:
    """No request that had come by its end went on."""
    came = np.searchsorted(np.sort(requests.sent_s), requests.last_s - near_s)
    return came <= np.searchsorted(np.sort(requests.last_s), requests.last_s, "right")
