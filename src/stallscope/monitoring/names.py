"""Which stored series are read, under whatever name a collector gave them."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from stallscope.engines.catalogue import WITH_METRICS
from stallscope.engines.engine import GAUGES, Engine, Series, Signal
from stallscope.monitoring.samples import Samples

UP = "up"
# When the sample that a query gave for a step was scraped.
SCRAPED_AT = "scraped_at"

_HISTOGRAMS = {
    **dict.fromkeys((Signal.QUEUE_S, Signal.PREFILL_S, Signal.TTFT_S), ("sum", "count")),
    **dict.fromkeys((Signal.TOKEN_GAP_S, Signal.E2E_S, Signal.CHOICES), ("sum", "count")),
    Signal.STEP_TOKENS: ("count",),
}
_UNUSED = (Signal.DECODE_S, Signal.DRAFTS, Signal.DRAFT_TOKENS)


class Reading(NamedTuple):
    """What a series adds to. `preference` is its place among the engine's `Series`."""

    engine: Engine
    series: Series
    column: str
    preference: int

    def takes(self, samples: Samples) -> bool:
        where = self.series.where.items()
        return all(re.fullmatch(pattern, samples.label(label)) for label, pattern in where)

    @property
    def is_gauge(self) -> bool:
        return self.series.signal in GAUGES


@cache
def readings() -> dict[str, list[Reading]]:
    """By the name on the engine's own page."""
    found: dict[str, list[Reading]] = {}
    for engine in WITH_METRICS:
        for name, reading in _readings_of(engine):
            found.setdefault(name, []).append(reading)
    return found


def _readings_of(engine: Engine) -> Iterator[tuple[str, Reading]]:
    for place, series in enumerate(engine.metrics.series):
        for name in series.names * (series.signal not in _UNUSED):
            for part in _HISTOGRAMS.get(series.signal, ("",)):
                column = f"{series.signal}.{part}" if part else series.signal.value
                yield f"{name}_{part}" if part else name, Reading(engine, series, column, place)


def settings_names() -> set[str]:
    return {name for engine in WITH_METRICS for name in engine.metrics.settings_series}


def is_own(name: str) -> bool:
    """Whether only an engine has a series of this name."""
    return ":" in name


def own_names_pattern() -> str:
    prefixes = sorted({name.partition(":")[0] for name in readings() if is_own(name)})
    return f"(ray_)?({'|'.join(prefixes)})[:_.].*"


def known_as(stored: Iterable[str], more: Iterable[str] = ()) -> dict[str, str]:
    """Each stored name that is read, to the exporter's own.

    Ray adds a prefix, and it and OpenTelemetry's collector may change the colon or `_total`.
    """
    known = {_plain(name): name for name in (*readings(), *settings_names(), UP, *more)}
    return {name: known[plain] for name in stored if (plain := _plain(name)) in known}


def _plain(name: str) -> str:
    plain = re.sub(r"[:.]", "_", name.lower()).removeprefix("ray_")
    return re.sub(r"(_total)+$", "", plain)
