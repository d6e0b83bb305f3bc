"""What a replica's work takes in its normal periods, at each level of traffic.

Traffic is measured in tokens a second. The batch would not do, since a slow engine has a larger
batch for the same traffic.
"""

from dataclasses import dataclass

import numpy as np

from stallscope.signals.scrapes import Period, Work, over
from stallscope.signals.series import Flags, Floats, Ints, ratio

# A slice with fewer tokens says little of the engine's speed.
LEAST_TOKENS = 8
# A replica that was slow for more of the time than the rest of this share is taken for normal.
_FASTEST_SHARE = 0.15
_NEAR_FASTEST, _NEAR_NORMAL = 1.6, 1.35
_QUEUED_SHARE = 0.25
_BEYOND_PROPORTION = 1.25
_LEAST_SLICES, _SLICES_IN_A_LEVEL, _MOST_LEVELS = 3, 60, 8
# A sequence in a decode step costs at most so many tokens of a prompt, unless contexts are long.
_SEQUENCE_AS_TOKENS = 4


@dataclass(frozen=True)
class Normal:
    """`levels` are the normal periods by their traffic, which `bounds` divide.

    `sequence_s` is the most that one more sequence is likely to add to a step, and `noise` the
    deviation of a normal slice's time for a token, as a logarithm.
    """

    usual: Period
    levels: tuple[Period, ...]
    bounds: Floats
    sequence_s: float
    noise: float

    def like(self, period: Period) -> Period:
        return self.levels[int(np.searchsorted(self.bounds, period.per_s(period.tokens)))]

    def token_s(self, work: Work) -> Floats:
        """For each slice, at its own level of traffic."""
        each_s = np.array([level.token_s for level in self.levels])
        return each_s[np.searchsorted(self.bounds, ratio(work.tokens, work.length_s))]

    def first_s(self, work: Work | Period) -> Floats:
        """What the first tokens should take: longer for longer prompts, and with no queue."""
        usual = self.usual
        served_s = max(usual.first_s - usual.queue_s, min(usual.prefill_s, usual.first_s))
        count = ratio(work.requests, usual.requests)
        if not usual.requests:
            count = ratio(work.tokens, usual.tokens)
        return served_s * np.maximum(count, ratio(work.prompt_tokens, usual.prompt_tokens))


def find_normal(work: Work) -> tuple[Normal, Flags] | None:
    """With the slices that are normal. None if too few had tokens."""
    busy = np.flatnonzero((work.tokens >= LEAST_TOKENS) & (work.decode_s > 0))
    if len(busy) < _LEAST_SLICES:
        return None
    own = work.where(busy)
    rates, token_s = own.tokens / own.length_s, own.decode_s / own.tokens
    count = min(max(len(busy) // _SLICES_IN_A_LEVEL, 1), _MOST_LEVELS)
    bounds = np.unique(np.quantile(rates, np.arange(1, count) / count))
    level = np.searchsorted(bounds, rates)
    calm = own.queue_s <= _QUEUED_SHARE * (own.first_s + own.decode_s)
    calm |= calm.sum() < _LEAST_SLICES
    fastest_s = _by_level(token_s[calm], level[calm], len(bounds) + 1, _FASTEST_SHARE)
    calm &= level < _levels_in_proportion(fastest_s, _by_level(rates, level, len(bounds) + 1, 0.5))
    near = calm & (token_s <= _NEAR_FASTEST * fastest_s[level])
    normal_s = _by_level(token_s[near], level[near], len(bounds) + 1, 0.5)
    normal = calm & (token_s <= _NEAR_NORMAL * normal_s[level])
    # A level without normal slices of its own is joined to the next.
    present = np.unique(level[normal])
    levels = tuple(own.where(normal & (level == one)).summed() for one in present)
    low, high = np.quantile(rates[normal], (0.1, 0.9), method="nearest")
    usual = own.where(normal & (rates >= low) & (rates <= high)).summed()
    errors = np.log(token_s / normal_s[level])[near]
    noise = 1.48 * float(np.median(abs(errors)))
    found = Normal(usual, levels, bounds[present[:-1]], _sequence_s(own.where(near), usual), noise)
    return found, np.isin(np.arange(len(work)), busy[normal])


def _by_level(token_s: Floats, level: Ints, count: int, share: float) -> Floats:
    """Less traffic never makes a step longer."""
    each = [
        np.quantile(own, share) if len(own := token_s[level == one]) else np.inf
        for one in range(count)
    ]
    least_s = np.minimum.accumulate(each[::-1])[::-1]
    return np.asarray(np.where(np.isfinite(least_s), least_s, least_s[np.isfinite(least_s)].max()))


def _levels_in_proportion(token_s: Floats, rates: Floats) -> int:
    """Traffic that only a slowed engine ever had must not make its steps the normal ones. So the
    levels end where a step grows by much more than the traffic."""
    each_s = token_s / rates
    return int(np.argmax(np.append(each_s[1:] > _BEYOND_PROPORTION * each_s[:-1], True))) + 1


def _sequence_s(work: Work, usual: Period) -> float:
    """From the slices with more traffic and with less, and from what a prompt's token costs."""
    by_rate = np.argsort(work.tokens / work.length_s)
    third = max(len(work) // 3, 1)
    light, heavy = work.where(by_rate[:third]).summed(), work.where(by_rate[-third:]).summed()
    slope_s = over(heavy.token_s - light.token_s, heavy.batch - light.batch)
    if heavy.batch >= 2 * light.batch and third >= _SLICES_IN_A_LEVEL:
        return 1.5 * max(slope_s, 0)
    if not (usual.prefill_s and usual.computed_tokens):
        return np.inf
    prefill_s = usual.prefill_s * (_SEQUENCE_AS_TOKENS / usual.computed_tokens + 1 / usual.tokens)
    return max(prefill_s, slope_s)
