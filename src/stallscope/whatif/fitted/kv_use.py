"""What a request holds of the KV cache, by the model's layers or fitted to the engine's gauge.

An engine states its cache in tokens of the longest request. With layers that keep only a window of
the context, or a recurrent state, a short request holds several times more or less than its tokens.
"""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from scipy.optimize import least_squares

from stallscope.run.model import ModelShape
from stallscope.signals.metrics import Scraped
from stallscope.signals.requests import Requests, prompt_sizes
from stallscope.signals.series import Floats, ratio
from stallscope.whatif.jobs import KvUse

_WINDOWS = tuple(128 * 2**power for power in range(7))
_LEAST_SCRAPES, _MOST_SCRAPES = 5, 300
_NOISE, _USUAL_STATE_TOKENS = 0.03, 1000
# The stated size stands unless it is this far off, and the fit a third as far at most.
_CLEARLY_OFF = 0.1


@dataclass(frozen=True)
class Reading:
    """The cache's use, in its stated tokens, while requests of these `lengths` were decoding."""

    used: float
    lengths: Floats


def kv_use_by_shape(shape: ModelShape | None, stated_share: float, block: int) -> KvUse:
    """`stated_share` is the cache's stated tokens over those of its blocks, or 0 if not known."""
    groups = dict(shape.window_groups) if shape and stated_share else {}
    if not ((whole := groups.pop(None, 0) * stated_share) and groups):
        return KvUse(fixed=block // 2)
    window = max(filter(None, groups)) + block
    return KvUse(whole, sum(groups.values()) * stated_share, window, whole * block / 2)


def fit_kv_use(readings: list[Reading], shape: ModelShape | None, block: int) -> KvUse | None:
    """None if a request holds its tokens in whole blocks, as in a model of full attention."""
    windows = sorted({layers.window_tokens or 0 for layers in shape.attention}) if shape else None
    if len(readings) < _LEAST_SCRAPES or (shape and windows == [0] and not shape.state_bytes):
        return None
    block = max(block, 1)
    readings = [Reading(one.used, np.ceil(one.lengths / block) * block) for one in readings]
    fixed_sd = block / 2 if shape and not shape.state_bytes else _USUAL_STATE_TOKENS
    fits = (_fit(readings, window + block, fixed_sd) for window in windows or _WINDOWS)
    fitted = min(fits, key=lambda one: _error(readings, one))
    if _error(readings, KvUse()) < max(_CLEARLY_OFF, 3 * _error(readings, fitted)):
        return None
    return replace(fitted, fixed=fitted.fixed + fitted.token * block / 2)


def kv_readings(requests: Requests, usage: Scraped, running: Scraped, size: float) -> list[Reading]:
    """Of the scrapes at which all that ran were our own requests, past their prefill.

    A prefill holds more for a moment, and requests with a common prefix hold it once."""
    readings, prompts = [], prompt_sizes(requests)
    plain = (np.nan_to_num(requests.cached_tokens) < prompts / 10) & (requests.choices == 1)
    counts, busy = running.at(usage.time_s), np.flatnonzero(usage.values > 0)
    for at in busy[:: len(busy) // _MOST_SCRAPES + 1]:
        sent = (requests.sent_s < usage.time_s[at]) & (requests.last_s > usage.asked_s[at])
        own = requests.where(sent)
        decoding = (own.first_s < usage.asked_s[at]) & (own.last_s > usage.time_s[at])
        if 0 < counts[at] == len(own) and (decoding & plain[sent]).all():
            done = ratio(usage.time_s[at] - own.first_s, own.last_s - own.first_s)
            readings.append(Reading(usage.values[at] * size, prompts[sent] + own.tokens * done))
    return readings


def _fit(readings: list[Reading], window: int, fixed_sd: float) -> KvUse:
    """Where the lengths were all alike, the prior divides the use among the three terms."""
    amounts = np.array([_amounts(one.lengths, window) / one.used for one in readings])
    prior, sd = np.array([1.0, 0, 0]), np.array([0.3, 3, fixed_sd])

    def residuals(terms: Floats) -> Floats:
        return np.append((amounts @ terms - 1) / _NOISE, (terms - prior) / sd)

    # A length that is estimated across the end of a block makes a reading far off.
    bounds = [0.01, 0, 0], [1, np.inf, np.inf]
    found = least_squares(residuals, [0.9, 0.1, 1], bounds=bounds, loss="soft_l1", x_scale=sd)
    token, windowed, fixed = found.x
    return KvUse(float(token), float(windowed), window, float(fixed))


def _amounts(lengths: Floats, window: int) -> Floats:
    return np.array([lengths.sum(), lengths.clip(max=window).sum(), len(lengths)])


def _error(readings: list[Reading], use: KvUse) -> float:
    held = [use.held(one.lengths).sum() / one.used for one in readings]
    return float(np.sqrt(np.mean(np.log(held) ** 2)))
