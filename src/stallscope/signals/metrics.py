"""The engine's own metrics, as time series and as changes over the run."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from stallscope.engines.catalogue import engine_named
from stallscope.engines.engine import GAUGES, Signal
from stallscope.engines.labels import several_engines
from stallscope.run.reader import Run
from stallscope.run.tables import Metric
from stallscope.signals.counters import Counters
from stallscope.signals.series import Floats, Level, groups, ratio, row_times_s


@dataclass(frozen=True)
class Scraped:
    """Each value was true at some moment between `asked_s` and `time_s`."""

    asked_s: Floats
    time_s: Floats
    values: Floats

    def at(self, times_s: Floats) -> Floats:
        return Level(self.time_s, self.values).at(times_s)

    def growth_at(self, times_s: Floats) -> Floats:
        """A counter's, by each of these moments since the one before it."""
        return np.diff(Level(self.time_s, self.increase()).at(times_s), prepend=0)

    def increase(self) -> Floats:
        """A counter's growth since the first scrape. A fall means that it restarted from zero."""
        steps = np.diff(self.values, prepend=self.values[0])
        return np.cumsum(np.where(steps < 0, self.values, steps))


class Metrics(Counters):
    """Of all the run's engines together. `engines` names them, if its pages had several."""

    def __init__(self, run: Run) -> None:
        asked_s = row_times_s(run, Metric, "asked_ns")
        time_s = row_times_s(run, Metric)
        values = np.nan_to_num(run.column(Metric, "value")).clip(0, 2**63)
        names, labels = run.column(Metric, "name"), run.column(Metric, "engine")
        self.gauges_lag = engine_named(run.manifest.server.engine).metrics.gauges_lag
        self.slots = run.manifest.server.slots
        of_engines: dict[str, dict[str, Scraped]] = defaultdict(dict)
        for engine, rows in groups(labels).items():
            own = {
                name: Scraped(asked_s[rows[places]], time_s[rows[places]], values[rows[places]])
                for name, places in groups(names[rows]).items()
            }
            for name, series in (_refreshed(own) if self.gauges_lag else own).items():
                of_engines[name][engine] = series
        self.engines = several_engines(of_engines.get(Signal.RUNNING, ()))
        self.series = {name: _pooled(name, list(of.values())) for name, of in of_engines.items()}
        counters = {name: series for name, series in self.series.items() if name not in GAUGES}
        self.gains = {name: float(series.increase()[-1]) for name, series in counters.items()}

    def server_changes(self) -> int:
        """The scrapes that came from another server than the one before, or a restarted one."""
        changed_s = [
            series.time_s[1:][steps != 0 if name == Signal.IDENTITY else steps < 0]
            for name, series in self.series.items()
            # Buckets are read less often, and would count twice.
            if (name == Signal.IDENTITY or name not in GAUGES) and ".le." not in name
            for steps in [np.diff(series.values)]
        ]
        return len(np.unique(np.concatenate([np.zeros(0), *changed_s])))

    def peak(self, gauge: str) -> float | None:
        return float(self.series[gauge].values.max()) if gauge in self.series else None


def _pooled(name: str, each: list[Scraped]) -> Scraped:
    """The KV cache is the fullest engine's, since shares do not add up."""
    if len(each) == 1:
        return each[0]
    longest = max(each, key=lambda series: len(series.values))
    values = [series.at(longest.time_s) for series in each]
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
            own[n].growth_at(gauge.time_s) for n in (Signal.DECODE_STEPS, Signal.DECODED_SEQUENCES)
        )
        values = np.where(steps > 0, np.rint(ratio(sequences, steps)), values)
        since = np.where(steps > 0, scrapes, since)
    # The gauge leaves out the batch that is in prefill.
    busy = np.zeros(len(values), bool)
    if Signal.WAITING in own:
        busy |= own[Signal.WAITING].at(gauge.time_s) > 0
    if Signal.STEPS in own:
        busy |= own[Signal.STEPS].growth_at(gauge.time_s) > 0
    values = np.maximum(values, busy)
    if usage := own.get(Signal.KV_USAGE):
        # An idle engine keeps reporting its last value.
        in_use = Level(gauge.time_s, values).at(usage.time_s) > 0
        own = own | {Signal.KV_USAGE.value: replace(usage, values=usage.values * in_use)}
    asked_s = gauge.asked_s[(since - 1).clip(min=0)]
    return own | {Signal.RUNNING.value: Scraped(asked_s, gauge.time_s, values)}
