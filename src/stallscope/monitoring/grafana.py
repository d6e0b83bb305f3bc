"""Reads the CSV of Grafana's inspector: a column for each series, or a row for each sample."""

import csv
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stallscope.engines.catalogue import WITH_METRICS
from stallscope.errors import InputError
from stallscope.load.datasets.files import BadRow, text_lines
from stallscope.load.datasets.numbers import read_time
from stallscope.monitoring.hosts import HOST_NAMES
from stallscope.monitoring.names import known_as, readings
from stallscope.monitoring.samples import NAME, Samples, tidy
from stallscope.run.quantities import decimal_marks, parse_number
from stallscope.signals.series import Floats

_HEADER_WITHIN = 50
_MOST_CELLS = 10_000_000
_TIME, _VALUE = ("time", "timestamp", "date"), re.compile(r"value( #\w+)?")
_NAMING = (NAME, "series", "metric")
_LEGENDS = {text.lower(): q for e in WITH_METRICS for text, q in e.metrics.legends.items()}
_LABEL = re.compile(r'(\w{1,200})="((?:[^"\\]|\\.){0,4096})"')
_QUERY = re.compile(
    r"(?:sum ?(?:by ?\([\w, ]*\) ?)?\()?(?P<rate>i?rate\()?(?P<name>[\w:.]*)(?:\{.*\})?"
    r"(?:\[[\w$]+\])?\)*(?: by ?\([\w, ]*\))?(?: (?P<copy>\d+))?",
    re.IGNORECASE,
)
_FACTORS = {"": 1, "%": 0.01, "k": 1e3, "mil": 1e6, "m": 1e6, "bil": 1e9}
_CELL = re.compile(r"(.*?\d) ?(%|k|mil|m|bil|)", re.IGNORECASE)
_EMPTY = ("", "null", "nan", "undefined", "-", "n/a", "#n/a", "inf", "+inf")
# A spreadsheet counts days, and this is its 1 January 1970. No Unix time in a file is as small.
_SERIAL_EPOCH, _LAST_SERIAL = 25_569, 100_000
_RAW = "in Grafana's inspector, switch off Formatted data and download it again"


class Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]
    time: int


def find_header(lines: Iterator[str]) -> Header | None:
    """The first line with a column of times beside others. A title may stand above it."""
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN), 1):
        for separator in ",;\t|" * ("time" in line[:4096].lower() or "date" in line[:4096].lower()):
            try:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            except csv.Error:
                continue
            names = [cell.strip().lower() for cell in cells]
            time = next((names.index(name) for name in _TIME if name in names), None)
            if time is not None and len(cells) > 1:
                return Header(number, separator, [cell.strip() for cell in cells], time)
    return None


def names_series(header: Header) -> bool:
    return any(cell.lower() in _NAMING or _series(cell, ()) for cell in header.cells)


def read_table(path: Path, header: Header) -> tuple[list[Samples], bool]:
    """With whether its times lack a zone."""
    try:
        rows = list(_rows(path, header))
    except BadRow as error:
        raise InputError(f"{path}, line {error.number}: {error}") from error
    time_s, is_local = _times(path, [row[header.time] for row in rows])
    columns = _columns(header, rows)
    series = {key: one for key in columns if (one := _series(*key))}
    if not series:
        shown = ", ".join(dict.fromkeys(name for name, _ in columns))
        raise InputError(
            f"{path} has no column of an engine's series, only {shown[:200]!r}; export the series "
            "themselves, with their names as the legend, or use `stallscope history`"
        )
    cells = {key: [_split(path, text) for _, text in columns[key]] for key in series}
    marks = decimal_marks(number for own in cells.values() for number, _ in own)
    if len(marks) > 1:
        raise InputError(f"{path} has numbers with a decimal point and with a comma; {_RAW}")
    mark, found = next(iter(marks), "."), []
    for key, one in series.items():
        is_gauge = all(reading.is_gauge for reading in readings().get(one.name, ()))
        if not (is_gauge or one.per_s) and any(factor != 1 for _, factor in cells[key]):
            raise InputError(f"{path} has the counter {one.name} rounded; {_RAW}")
        values = np.array([number.get(mark, np.nan) * factor for number, factor in cells[key]])
        own_s = time_s[[row for row, _ in columns[key]]]
        found.append(replace(tidy(one.name, one.labels, own_s, values), per_s=one.per_s))
    return found, is_local


def _rows(path: Path, header: Header) -> Iterator[list[str]]:
    lines = itertools.islice(text_lines(path), header.line, None)
    reader, width = (
        csv.reader(lines, delimiter=header.separator, skipinitialspace=True),
        len(header.cells),
    )
    try:
        for count, row in enumerate(reader):
            if count * width > _MOST_CELLS:
                raise InputError(f"{path} is over the limit of {_MOST_CELLS:,} cells")
            row = [cell.strip() for cell in row] + [""] * (width - len(row))
            if any(row[width:]):
                raise BadRow(header.line + reader.line_num, "it has more cells than the header")
            if row[header.time].strip("`") and row[:width] != header.cells:
                yield row
    except csv.Error as error:
        raise BadRow(header.line + reader.line_num, f"it is not CSV ({error})") from error


def _times(path: Path, texts: Sequence[str]) -> tuple[Floats, bool]:
    """Of the notations that fit every row, the one in which they are closest together."""
    try:
        read = {text: read_time("a time", text) for text in dict.fromkeys(texts)}
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    notations = set.intersection(*(set(values) for values, _ in read.values())) if read else set()
    each = [np.array([read[text][0][one] for text in texts]) for one in sorted(notations)]
    if not each:
        raise InputError(f"{path} has no rows, or times that are written in different ways")
    time_s = min(each, key=np.ptp)
    if any(np.ptp(own) == np.ptp(time_s) and abs(own - time_s).max() >= 86400 for own in each):
        raise InputError(f"{path} has dates that may have the day or the month first; {_RAW}")
    is_local = read[texts[0]][1] and not re.search(r"(Z|:\d\d(\.\d+)?[-+]\d\d(:?\d\d)?)$", texts[0])
    if time_s.min() > _SERIAL_EPOCH and time_s.max() < _LAST_SERIAL:
        return np.round((time_s - _SERIAL_EPOCH) * 86400), True
    return time_s / (1000 if time_s.max() > 1e11 else 1), is_local


_Key = tuple[str, tuple[tuple[str, str], ...]]


def _columns(header: Header, rows: Sequence[list[str]]) -> dict[_Key, list[tuple[int, str]]]:
    """Each series' cells with their rows, by its legend and the labels in other columns."""
    names = [cell.lower() for cell in header.cells]
    others = [place for place in range(len(names)) if place != header.time and names[place]]
    naming = next((names.index(name) for name in _NAMING if name in names), None)
    values = [place for place in others if _VALUE.fullmatch(names[place])]
    columns: dict[_Key, list[tuple[int, str]]] = defaultdict(list)
    if naming is not None and values:
        labels = [place for place in others if place not in (naming, *values)]
        for number, row in enumerate(rows):
            key = row[naming], tuple((names[place], row[place]) for place in labels if row[place])
            columns[key].append((number, next(filter(None, (row[n] for n in values)), "")))
        return columns
    seen = Counter[str]()
    for place in others:
        seen[names[place]] += 1
        copy = f" {seen[names[place]]}" * (names.count(names[place]) > 1)
        columns[header.cells[place] + copy, ()] = [(n, row[place]) for n, row in enumerate(rows)]
    return columns


def _series(legend: str, more: tuple[tuple[str, str], ...]) -> Samples | None:
    """Without samples. Grafana numbers the legends that several series share."""
    plain = re.sub(r" \d+$", "", legend.lower())
    if plain in _LEGENDS:
        legend = _LEGENDS[plain] + legend[len(plain) :]
    if not (found := _QUERY.fullmatch(legend[:8192])):
        return None
    labels = {n.lower() if n.isupper() else n: value for n, value in _LABEL.findall(legend)}
    labels |= dict(more) | ({"instance": f"replica {found['copy']}"} if found["copy"] else {})
    stored = labels.pop(NAME, found["name"])
    if not (name := known_as([stored], HOST_NAMES).get(stored)):
        return None
    return Samples(name, labels, np.zeros(0), np.zeros(0), per_s=bool(found["rate"]))


def _split(path: Path, text: str) -> tuple[dict[str, float], float]:
    """The number under each decimal mark that fits, and what its suffix multiplies it by."""
    if text.lower() in _EMPTY:
        return {}, 1
    if (found := _CELL.fullmatch(text[:100])) and (number := parse_number(found[1])):
        return number, _FACTORS[found[2].lower()]
    raise InputError(f"{path} has {text[:40]!r} where a number should be; {_RAW}")
