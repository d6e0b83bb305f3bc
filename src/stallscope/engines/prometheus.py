"""Reads the few series that matter out of a Prometheus page.

Parsing a whole page of some 500 lines would cost more than all other sampling together. So lines
are picked by name, and the name and labels of a series are parsed only the first time.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from stallscope.engines.engine import MetricNames, Signal
from stallscope.engines.labels import in_engine_order

# By the engine's label, and then by the signal. Server-wide signals have the label "".
Readings = dict[str, dict[str, float]]

MOST_ENGINES = 256

_PARTS = {"": "", "_sum": ".sum", "_count": ".count", "_bucket": ".le."}
# What routers and Prometheus add to a page that has the series of several servers.
_SERVER_LABELS = ("instance", "pod", "server", "worker_addr")
_MAX_NAME = 100


class _Target(NamedTuple):
    """The signal that a series adds to. `preference` is its index among the engine's `Series`."""

    name: str
    # The name without a bucket's bound.
    signal: str
    preference: int
    engine: str
    rank: tuple[str, ...]


class SignalReader:
    """Reads each engine's series under their names in the common vocabulary."""

    def __init__(self, names: MetricNames) -> None:
        self._names = names
        families = {name for series in names.series for name in series.names}
        self._total_lines = _lines_of(families, "(?:_sum|_count)?")
        self._bucket_lines = _lines_of(families, "_bucket")
        self._targets = lru_cache(maxsize=2**14)(self._find_targets)

    def totals(self, page: bytes) -> Readings:
        """Gauges, counters, and the sum and count of each histogram."""
        return self._read(self._total_lines, page)

    def buckets(self, page: bytes) -> Readings:
        return self._read(self._bucket_lines, page)

    def _read(self, lines: re.Pattern[bytes], page: bytes) -> Readings:
        of_ranks: dict[_Target, float] = defaultdict(float)
        for text, value in _values(lines, page):
            for target in self._targets(text):
                of_ranks[target] += value
        preferred: dict[str, int] = {}
        readings: Readings = {}
        for target in sorted(of_ranks, key=lambda target: target.preference):
            known = target.engine in readings or len(readings) <= MOST_ENGINES
            if (
                known
                and preferred.setdefault(target.signal, target.preference) == target.preference
            ):
                own = readings.setdefault(target.engine, {})
                own[target.name] = max(own.get(target.name, -math.inf), of_ranks[target])
        return readings

    def _find_targets(self, text: bytes) -> tuple[_Target, ...]:
        if (sample := _series(text)) is None:
            return ()
        names, labels = self._names, sample.labels
        whose = (labels.get(label) for label in (*_SERVER_LABELS, names.engine_label or ""))
        engine = "/".join(filter(None, whose))[-_MAX_NAME:]
        rank = tuple(labels.get(label, "") for label in names.rank_labels)
        bound = labels.get("le", "") if sample.name.endswith("_bucket") else ""
        return tuple(
            _Target(series.signal + part + bound, series.signal + part, preference, engine, rank)
            for preference, series in enumerate(names.series)
            for suffix, part in _PARTS.items()
            if sample.name in [name + suffix for name in series.names]
            and (bound or suffix != "_bucket")
            and all(re.fullmatch(p, labels.get(label, "")) for label, p in series.where.items())
        )


def engines_in(readings: Mapping[str, Collection[str]]) -> list[str]:
    """The engines' labels. One that a collector adds to every series does not by itself count."""
    own = {Signal.RUNNING, f"{Signal.QUEUE_S}.count", f"{Signal.DECODE_S}.count"}
    return in_engine_order(name for name in readings if name and own.intersection(readings[name]))


def pooled(readings: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Sums over all engines, except for KV cache usage, which is that of the fullest."""
    values: dict[str, list[float]] = defaultdict(list)
    for own in readings.values():
        for name, value in own.items():
            values[name].append(value)
    return {name: (max if name == Signal.KV_USAGE else sum)(each) for name, each in values.items()}


def samples_of(page: bytes, names: Iterable[str]) -> Iterator[tuple[Sample, float]]:
    found = ((_series(text), value) for text, value in _values(_lines_of(names), page))
    return ((series, value) for series, value in found if series)


def _lines_of(names: Iterable[str], suffix: str = "") -> re.Pattern[bytes]:
    wanted = "|".join(map(re.escape, sorted(names)))
    return re.compile(rf"\n((?:{wanted}){suffix}(?:\{{[^\n]{{0,4096}}\}})?)[ \t]+(\S+)".encode())


def _values(lines: re.Pattern[bytes], page: bytes) -> Iterator[tuple[bytes, float]]:
    for text, number in lines.findall(b"\n" + page):
        try:
            value = float(number)
        except ValueError:
            continue
        if math.isfinite(value):
            yield text, value


@lru_cache(maxsize=4096)
def _series(text: bytes) -> Sample | None:
    try:
        (family,) = text_string_to_metric_families(f"{text.decode(errors='replace')} 0")
        return family.samples[0]
    except (ValueError, IndexError):
        return None
