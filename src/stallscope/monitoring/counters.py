"""From a series' samples to a column at a replica's own times."""

import numpy as np

from stallscope.monitoring.samples import Samples
from stallscope.signals.series import Flags, Floats, Ints, Total, ratio

# A smaller fall is no reset: it comes where a deduplicating server changes to another copy.
_RESET_BELOW = 7 / 8
# A counter of the host is not drawn across a gap of so many of its usual intervals.
_LONG_GAP = 4


def at_times(series: Samples, time_s: Floats) -> Floats:
    """NaN where it has no sample of exactly that time."""
    place = np.searchsorted(series.time_s, time_s).clip(max=len(series.time_s) - 1)
    return np.where(series.time_s[place] == time_s, series.values[place], np.nan)


def resets(values: Floats) -> Flags:
    """Where a counter is back at the start, since the last value that is not NaN."""
    return np.asarray(values < _RESET_BELOW * _before(values)[0])


def gains(values: Floats, restarted: Flags, *, from_zero: bool = False) -> Floats:
    """Since the value before. A series that appears late gains its first value `from_zero`."""
    before, place = _before(values)
    starts = np.cumsum(restarted)
    anew = resets(values) | (starts > starts[place.clip(min=0)])
    anew |= np.isnan(before) & from_zero & (np.arange(len(values)) > 0)
    rise = np.nan_to_num(np.where(anew, values, values - before))
    # What a small fall took is not gained a second time.
    return np.diff(np.maximum.accumulate(np.cumsum(rise).clip(min=0)), prepend=0)


def rates(series: Samples, time_s: Floats) -> Floats:
    """A counter's rise per second up to each time from the one before, or NaN if not known."""
    rise = gains(series.values, np.zeros(len(series.values), bool))
    # cAdvisor samples at its own pace, so a step may repeat the last, and the next gain double.
    rose = np.append(True, rise[1:] > 0)
    kept = rose | ~(np.append(False, rose[:-1]) & np.append(rose[1:], False))
    return _means(series.time_s[kept], rise[kept][1:], time_s)


def levels(series: Samples, time_s: Floats) -> Floats:
    """A gauge's mean up to each time from the one before, or NaN if not known."""
    return _means(series.time_s, series.values[1:] * np.diff(series.time_s), time_s)


def _means(edges: Floats, amounts: Floats, time_s: Floats) -> Floats:
    if len(edges) < 2:
        return np.full(len(time_s), np.nan)
    lengths_s = np.diff(edges)
    kept = lengths_s <= _LONG_GAP * np.median(lengths_s)
    amount, seen_s = (
        Total.of_slices(edges, one * kept).per_slice(time_s) for one in (amounts, lengths_s)
    )
    return np.append(np.nan, np.where(seen_s > np.diff(time_s) / 4, ratio(amount, seen_s), np.nan))


def _before(values: Floats) -> tuple[Floats, Ints]:
    """The last value before each that is not NaN, and its place, which is -1 if there is none."""
    known = np.where(np.isnan(values), -1, np.arange(len(values)))
    place = np.append(-1, np.maximum.accumulate(known)[:-1])
    return np.where(place >= 0, values[place], np.nan), place
