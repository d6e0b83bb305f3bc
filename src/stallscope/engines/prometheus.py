"""Reads the few series that matter out of a Prometheus page."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from stallscope.engines.engine import Signal

_PARTS = {"": "", "_sum": ".sum", "_count": ".count"}


class SignalReader:
    """Sums each wanted series over its labels, under its name in the common vocabulary."""

    def __init__(self, names: Mapping[str, Signal]) -> None:
        self._names = names
        self._totals = _lines_of(names, "(?:_sum|_count)?")
        self._buckets = _lines_of(names, "_bucket")
        self._series = {
            name + suffix: signal + part
            for name, signal in names.items()
            for suffix, part in _PARTS.items()
        }

    def totals(self, page: bytes) -> dict[str, float]:
        """Gauges, counters, and the sum and count of each histogram."""
        return _sum_by_name(
            (self._series[sample.name], sample)
            for sample in _samples(self._totals, page)
            if sample.name in self._series
        )

    def buckets(self, page: bytes) -> dict[str, float]:
        return _sum_by_name(
            (f"{self._names[sample.name.removesuffix('_bucket')]}.le.{sample.labels['le']}", sample)
            for sample in _samples(self._buckets, page)
            if "le" in sample.labels and sample.name.removesuffix("_bucket") in self._names
        )


def labels_of(page: bytes, name: str) -> dict[str, str]:
    return next((sample.labels for sample in _samples(_lines_of({name: None}), page)), {})


def _lines_of(names: Mapping[str, object], suffix: str = "") -> re.Pattern[bytes]:
    return re.compile(rf"\n((?:{'|'.join(map(re.escape, names))}){suffix}[{{ ][^\r\n]*)".encode())


def _samples(lines: re.Pattern[bytes], page: bytes) -> Iterator[Sample]:
    # Parsing a whole page of some 500 lines would cost more than all other sampling together.
    for line in lines.findall(b"\n" + page):
        try:
            for family in text_string_to_metric_families(line.decode(errors="replace")):
                yield from family.samples
        except (ValueError, IndexError):
            continue


def _sum_by_name(samples: Iterator[tuple[str, Sample]]) -> dict[str, float]:
    # Some versions export a series under its old and its new name; only one of them counts.
    source: dict[str, str] = {}
    sums: dict[str, float] = defaultdict(float)
    for name, sample in samples:
        if source.setdefault(name, sample.name) == sample.name and math.isfinite(sample.value):
            sums[name] += sample.value
    return dict(sums)
