"""Reads the few series that matter out of a Prometheus page.

Parsing a whole page of some 500 lines would cost more than all other sampling together. So lines
are picked by name, and the name and labels of a series are parsed only the first time.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from stallscope.engines.engine import Signal

_PARTS = {"": "", "_sum": ".sum", "_count": ".count"}


class SignalReader:
    """Sums each wanted series over its labels, under its name in the common vocabulary."""

    def __init__(self, names: Mapping[str, Signal]) -> None:
        self._totals = {
            name + suffix: signal + part
            for name, signal in names.items()
            for suffix, part in _PARTS.items()
        }
        self._buckets = {f"{name}_bucket": signal for name, signal in names.items()}
        self._total_lines = _lines_of(names, "(?:_sum|_count)?")
        self._bucket_lines = _lines_of(names, "_bucket")

    def totals(self, page: bytes) -> dict[str, float]:
        """Gauges, counters, and the sum and count of each histogram."""
        return _sum_by_name(
            (self._totals[series.name], series, value)
            for series, value in _samples(self._total_lines, page)
            if series.name in self._totals
        )

    def buckets(self, page: bytes) -> dict[str, float]:
        return _sum_by_name(
            (f"{self._buckets[series.name]}.le.{series.labels['le']}", series, value)
            for series, value in _samples(self._bucket_lines, page)
            if series.name in self._buckets and "le" in series.labels
        )


def labels_of(page: bytes, name: str) -> dict[str, str]:
    return next((series.labels for series, _ in samples_of(page, [name])), {})


def samples_of(page: bytes, names: Iterable[str]) -> Iterator[tuple[Sample, float]]:
    return _samples(_lines_of(names), page)


def _lines_of(names: Iterable[str], suffix: str = "") -> re.Pattern[bytes]:
    wanted = "|".join(map(re.escape, names))
    return re.compile(rf"\n((?:{wanted}){suffix}(?:\{{[^\n]{{0,4096}}\}})?)[ \t]+(\S+)".encode())


def _samples(lines: re.Pattern[bytes], page: bytes) -> Iterator[tuple[Sample, float]]:
    for text, number in lines.findall(b"\n" + page):
        try:
            series, value = _series(text), float(number)
        except (ValueError, IndexError):
            continue
        if math.isfinite(value):
            yield series, value


@lru_cache(maxsize=4096)
def _series(text: bytes) -> Sample:
    (family,) = text_string_to_metric_families(f"{text.decode(errors='replace')} 0")
    return family.samples[0]


def _sum_by_name(samples: Iterator[tuple[str, Sample, float]]) -> dict[str, float]:
    # Some versions export a series under its old and its new name; only one of them counts.
    source: dict[str, str] = {}
    sums: dict[str, float] = defaultdict(float)
    for name, series, value in samples:
        if source.setdefault(name, series.name) == series.name:
            sums[name] += value
    return dict(sums)
