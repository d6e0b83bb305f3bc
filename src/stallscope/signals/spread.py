"""A distribution in a few figures, with what its number of samples can support."""

import math

import msgspec
import numpy as np
from numpy.typing import NDArray

_PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99}
# With fewer samples, there is over a 5% chance that even the largest is below the true percentile.
LEAST_SAMPLES = {name: math.log(0.05) / math.log(p / 100) for name, p in _PERCENTILES.items()}


class Spread(msgspec.Struct, frozen=True):
    """The figures are None when there is no sample. `too_few_for` names percentiles."""

    count: int
    mean: float | None = None
    min: float | None = None
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None
    too_few_for: tuple[str, ...] = tuple(_PERCENTILES)


def spread_of(values: NDArray[np.floating]) -> Spread:
    """NaN is no sample."""
    values = values[~np.isnan(values)]
    if not len(values):
        return Spread(0)
    mean = float(values.mean(dtype=float))
    levels = [0, *_PERCENTILES.values(), 100]
    least, p50, p90, p95, p99, most = np.percentile(values, levels, overwrite_input=True).tolist()
    too_few_for = tuple(name for name, needed in LEAST_SAMPLES.items() if len(values) < needed)
    return Spread(
        len(values), min(max(mean, least), most), least, p50, p90, p95, p99, most, too_few_for
    )
