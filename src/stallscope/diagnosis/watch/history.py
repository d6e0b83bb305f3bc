"""The whole watch in a fixed number of bins, which grow longer as it does."""

import math
from typing import Annotated

import msgspec
import numpy as np

from stallscope.signals.series import Floats, Total

MAX_BINS = 240
MAX_REPLICAS = 32


class History(msgspec.Struct):
    """Each series has its seconds in each bin. One that ends early has none after that.

    Of several `replicas`, the first few also have their own series of requests.
    """

    bin_s: Annotated[float, msgspec.Meta(ge=0.5, le=1e18)] = 0.5
    series: dict[str, list[float]] = {}
    replicas: dict[str, dict[str, list[float]]] = {}

    def add(self, edges: Floats, amounts: dict[str, Floats], replica: str = "") -> None:
        """`edges` are seconds since the watch began. With a `replica`, only its own series grow."""
        if replica and replica not in self.replicas and len(self.replicas) >= MAX_REPLICAS:
            return
        series = self.replicas.setdefault(replica, {}) if replica else self.series
        while edges[-1] > MAX_BINS * self.bin_s:
            self.bin_s *= 2
            for each in (self.series, *self.replicas.values()):
                each.update({name: _halved(values) for name, values in each.items()})
        bins = self.bin_s * np.arange(max(math.ceil(edges[-1] / self.bin_s), 0) + 1)
        for name, amounts_s in amounts.items():
            if amounts_s.any():
                old, new = series.get(name, []), Total.of_slices(edges, amounts_s)
                values = np.zeros(max(len(old), len(bins) - 1))
                values[: len(old)] += old
                values[: len(bins) - 1] += new.per_slice(bins)
                series[name] = values.round(4).tolist()


def _halved(values: list[float]) -> list[float]:
    return [round(sum(values[start : start + 2]), 4) for start in range(0, len(values), 2)]
