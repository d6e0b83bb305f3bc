"""Series of samples, and the JSON in which Prometheus's API answers with them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from stallscope.signals.series import Floats
from stallscope.units import LAST_UNIX_S

NAME = "__name__"
# DCGM writes a huge number for a field that it could not read.
_MOST_VALUE = 1e15


@dataclass(frozen=True)
class Samples:
    """Times rise, and values are finite. With `per_s`, a counter is given as its rate."""

    name: str
    labels: Mapping[str, str]
    time_s: Floats
    values: Floats
    per_s: bool = False

    def label(self, *names: str) -> str:
        """The first that it has. Prometheus renames a target's own label if it has one too."""
        spellings = (one for name in names for one in (f"exported_{name}", name))
        return next(filter(None, map(self.labels.get, spellings)), "")


class _Result(msgspec.Struct):
    metric: dict[str, str] = {}
    values: msgspec.Raw = msgspec.Raw(b"[]")


class _Data(msgspec.Struct):
    result: list[_Result]
    kind: str = msgspec.field(name="resultType", default="matrix")


class Answer(msgspec.Struct):
    """Only the series that are asked for have their samples parsed."""

    data: _Data | None = None
    error: str = ""
    warnings: list[str] = []

    def names(self) -> set[str]:
        return {one.metric.get(NAME, "") for one in self.data.result} if self.data else set()

    def series(self, renamed: Mapping[str, str]) -> Iterator[Samples]:
        """Those that have one of these names. Raises ValueError for samples that are no numbers."""
        for one in self.data.result if self.data else ():
            if name := renamed.get(one.metric.get(NAME, "")):
                pairs = bytes(one.values).translate(None, b'[]" \t\r\n').split(b",")
                numbers = np.array(pairs if pairs[0] else [], dtype=float).reshape(-1, 2)
                labels = {label: value for label, value in one.metric.items() if label != NAME}
                yield tidy(name, labels, numbers[:, 0], numbers[:, 1])


def decode_answer(text: bytes) -> Answer:
    """Raises ValueError."""
    try:
        return msgspec.json.decode(text, type=Answer)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def tidy(name: str, labels: Mapping[str, str], time_s: Floats, values: Floats) -> Samples:
    kept = (values >= 0) & (values < _MOST_VALUE) & (time_s > 0) & (time_s < LAST_UNIX_S)
    time_s, first = np.unique(time_s[kept], return_index=True)
    return Samples(name, labels, time_s, values[kept][first])


def joined(pieces: Iterable[Samples]) -> list[Samples]:
    """One for each series that has a sample. Those with the same times share the array."""
    by_series: dict[object, list[Samples]] = {}
    for one in pieces:
        by_series.setdefault((one.name, one.per_s, *sorted(one.labels.items())), []).append(one)
    whole, times = [], dict[bytes, Floats]()
    for first, *rest in by_series.values():
        time_s = np.concatenate([one.time_s for one in (first, *rest)])
        values = np.concatenate([one.values for one in (first, *rest)])
        time_s, order = np.unique(time_s, return_index=True)
        if len(time_s):
            shared = times.setdefault(time_s.tobytes(), time_s)
            whole.append(replace(first, time_s=shared, values=values[order]))
    return whole
