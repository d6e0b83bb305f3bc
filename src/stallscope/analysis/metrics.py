"""The engine's own metrics, as time series and as changes over the run."""

from collections import defaultdict
from dataclasses import dataclass

import msgspec
import numpy as np

from stallscope.analysis.series import Floats, Level, groups, ratio, run_seconds
from stallscope.engines.catalogue import engine_named
from stallscope.engines.engine import Signal
from stallscope.engines.prometheus import engines_in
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
    """Of all the run's engines together. `engines` names them, if its pages had several."""

    def __init__(self, run: Run) -> None:
        asked_s = run_seconds(run, run.column(Metric, "asked_ns"))
        time_s = run_seconds(run, run.column(Metric, "time_ns"))
        values = np.nan_to_num(run.column(Metric, "value")).clip(0, 2**63)
        names, whose = run.column(Metric, "name"), run.column(Metric, "engine")
        self.gauges_lag = engine_named(run.manifest.server.engine).metrics.gauges_lag
        of_engines: dict[str, dict[str, Scraped]] = defaultdict(dict)
        for engine, rows in groups(whose).items():
            own = {
                name: Scraped(asked_s[rows[places]], time_s[rows[places]], values[rows[places]])
                for name, places in groups(names[rows]).items()
            }
            for name, series in (_refreshed(own) if self.gauges_lag else own).items():
                of_engines[name][engine] = series
        self.engines = engines_in(
            {engine: [Signal.RUNNING] for engine in of_engines.get(Signal.RUNNING, ())}
        )
        self.series = {name: _pooled(name, list(of.values())) for name, of in of_engines.items()}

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


def _pooled(name: str, each: list[Scraped]) -> Scraped:
    """The KV cache is the fullest engine's, since shares do not add up."""
    if len(each) == 1:
        return each[0]
    longest = max(each, key=lambda series: len(series.values))
    values = [Level(series.time_s, series.values).at(longest.time_s) for series in each]
    reduce = np.maximum if name == Signal.KV_USAGE else np.add
    return Scraped(longest.asked_s, longest.time_s, reduce.reduce(values))


def _refreshed(own: dict[str, Scraped]) -> dict[str, Scraped]:
    """For a gauge of running requests that lags. The steps since the last scrape show the batch;
    failing that, a value may be as old as its last change."""
    if (gauge := own.get(Signal.RUNNING)) is None:
        return own
    scrapes = np.arange(len(gauge.values))
    since = np.maximum.accumulate(scrapes * (np.diff(gauge.values, prepend=-1) != 0))
    values = gauge.values
    if {Signal.DECODE_STEPS, Signal.DECODED_SEQUENCES} <= own.keys():
        steps, sequences = (
            np.diff(Level(own[n].time_s, own[n].increase()).at(gauge.time_s), prepend=0)
            for n in (Signal.DECODE_STEPS, Signal.DECODED_SEQUENCES)
        )
        values = np.where(steps > 0, np.rint(ratio(sequences, steps)), values)
        since = np.where(steps > 0, scrapes, since)
    asked_s = gauge.asked_s[(since - 1).clip(min=0)]
    return own | {Signal.RUNNING.value: Scraped(asked_s, gauge.time_s, values)}


def _bound(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.inf
