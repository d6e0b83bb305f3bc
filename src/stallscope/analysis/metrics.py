"""The engine's own metrics, as time series and as changes over the run."""

from dataclasses import dataclass

import msgspec
import numpy as np

from stallscope.analysis.series import Floats, groups, run_seconds
from stallscope.run.reader import Run
from stallscope.run.tables import Metric


@dataclass(frozen=True)
class Scraped:
    """Each value was true at some moment between `asked_s` and `time_s`."""

    asked_s: Floats
    time_s: Floats
    values: Floats

    def increase(self) -> Floats:
        """A counter's growth since the first scrape. A fall means that it restarted from zero."""
        steps = np.diff(self.values, prepend=self.values[0])
        return np.cumsum(np.where(steps < 0, self.values, steps))


class Histogram(msgspec.Struct, frozen=True):
    """What a histogram gained during the run, from all clients. `buckets` are cumulative."""

    count: int
    mean: float | None
    buckets: dict[str, int]


class Metrics:
    def __init__(self, run: Run) -> None:
        asked_s = run_seconds(run, run.column(Metric, "asked_ns"))
        time_s = run_seconds(run, run.column(Metric, "time_ns"))
        values = np.nan_to_num(run.column(Metric, "value")).clip(0, 2**63)
        self.series: dict[str, Scraped] = {
            name: Scraped(asked_s[rows], time_s[rows], values[rows])
            for name, rows in groups(run.column(Metric, "name")).items()
        }

    def gained(self, name: str) -> float:
        """Zero for a series that is missing."""
        return float(self.series[name].increase()[-1]) if name in self.series else 0.0

    def mean(self, histogram: str) -> float | None:
        count = self.gained(f"{histogram}.count")
        return self.gained(f"{histogram}.sum") / count if count else None

    def histograms(self) -> dict[str, Histogram]:
        names = [name.removesuffix(".count") for name in self.series if name.endswith(".count")]
        return {name: self._histogram(name) for name in names}

    def _histogram(self, name: str) -> Histogram:
        prefix = f"{name}.le."
        buckets = {
            series.removeprefix(prefix): round(self.gained(series))
            for series in self.series
            if series.startswith(prefix)
        }
        return Histogram(
            count=round(self.gained(f"{name}.count")),
            mean=self.mean(name),
            buckets=dict(
                sorted(buckets.items(), key=lambda bucket: (bucket[1], _bound(bucket[0])))
            ),
        )


def _bound(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.inf
