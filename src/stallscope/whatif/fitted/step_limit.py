"""The most tokens that an engine puts in a step, from a stream's pauses during a long prefill."""

import math
from collections.abc import Iterable

import numpy as np

from stallscope.signals.series import Floats, Intervals

_LONG_GAP = 2.5
# A prompt with more of its time in one pause may have been one chunk, and a slow step beside it.
_MOST_IN_A_CHUNK = 0.75


def prefill_pauses_s(gaps: Intervals, sent_s: float, first_s: float) -> Floats:
    """Among one stream's gaps, if they are most of the time to another request's first token.

    However slow they were, the step under way when it was sent and the step after its first token
    had none of its prompt."""
    during = (gaps.start_s > sent_s) & (gaps.start_s + gaps.length_s / 2 < first_s)
    long = gaps.length_s > _LONG_GAP * np.quantile(gaps.length_s, 0.25)
    pauses_s = gaps.length_s[during & long]
    return pauses_s if pauses_s.sum() > (first_s - sent_s) / 2 else np.zeros(0)


def tokens_per_step(prompts: Iterable[tuple[float, Floats]], *, overlaps: bool) -> int | None:
    """From each prompt's tokens and pauses. None unless some were split, and no longer one not."""
    found, most = [], 0.0
    for tokens, pauses_s in (prompt for prompt in prompts if len(prompt[1])):
        shares = pauses_s / pauses_s.sum()
        most = max(most, tokens * shares.max())
        if overlaps:
            # An engine that schedules ahead also pauses while it launches the first chunk.
            shares = np.append(shares[:2].sum(), shares[2:])
        if shares.max() <= _MOST_IN_A_CHUNK:
            found.append(tokens * np.median(shares[:-1]))
    size = 2 ** round(math.log2(np.median(found))) if found else 0
    return size if most < 1.5 * size else None
