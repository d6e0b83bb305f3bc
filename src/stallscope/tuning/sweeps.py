"""Reads a sweep as people save it: a row for each size and configuration, with its time."""

import csv
import os
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from unicodedata import normalize

from stallscope.errors import InputError
from stallscope.load.datasets.columns import plain_name
from stallscope.load.datasets.delimited import find_header, rows_under
from stallscope.load.datasets.files import BadRow
from stallscope.load.datasets.numbers import read_count
from stallscope.run.inputs import read_input
from stallscope.run.quantities import (
    NS_PER_UNIT,
    TIME_UNITS,
    UNIT_FORMS,
    decimal_marks,
    parse_number,
)
from stallscope.run.tuning import MAX_TOKENS
from stallscope.tuning.configs import Key
from stallscope.tuning.ranges import DEFAULT, Times
from stallscope.units import counted

MAX_BYTES = 64 * 2**20
_MAX_COLUMNS = 200

# Each in the order of preference.
_TOKENS = ("tokens", "num_tokens", "n_tokens", "batch_size", "batch", "concurrency", "conc")
_UNITS_US = {spelling: NS_PER_UNIT[unit] / 1e3 for spelling, unit in TIME_UNITS.items()}
_TIMES = {
    name: us
    for word in ("median", "time", "latency", "duration", "mean")
    for unit, us in _UNITS_US.items()
    for form in ("{1}", *UNIT_FORMS)
    if (name := form.format(word, unit)) != f"{word}s"
}
# Without a unit only the figures that are shown depend on it.
_TIMES |= dict.fromkeys(("median", "time", "latency"), 1e3)
_NO_KNOB = re.compile(
    r"(unnamed:_\d+|#|id|index|run|trial|rep(eat)?|seed|date|timestamp|rows|status|ok|default"
    r"|notes?|remarks?|comments?|errors?|samples|speedup|(min|max|std\w*|p\d+)(_.?s)?|.*flops|[gt]b.?s)?"
)
_NO_TIME = re.compile(
    r"(?i)|-+|n/?a|nan|inf(inity)?|none|null|oom|timeout|#.*|(fail|err|crash|skip).*"
)
_FRACTION = re.compile(r"-?\d*[.,]\d+(e[-+]?\d+)?")
_WITH_UNIT = re.compile(rf"(.*?)({'|'.join(_UNITS_US)})?\Z", re.DOTALL)


@dataclass(frozen=True)
class _Row:
    line: int
    cells: dict[str, str]


def read_sweep(file: Path, ignore: Sequence[str] = ()) -> tuple[Times, list[str]]:
    """Microseconds, and warnings. `ignore` names more columns that are no knobs."""
    if os.path.exists(file) and not file.is_file():  # noqa: PTH110
        raise InputError(f"{file} is not a regular file")
    if not read_input(file, MAX_BYTES):
        raise InputError(f"{file} is empty")
    try:
        return _read(file, set(map(plain_name, ignore)))
    except csv.Error as error:
        raise InputError(f"{file} is not a CSV file: {error}") from error
    except BadRow as bad:
        raise InputError(f"{file}, line {bad.number}: {bad}") from bad


def _read(file: Path, ignore: set[str]) -> tuple[Times, list[str]]:
    header = find_header(file, {*_TOKENS, *_TIMES})
    names = header.names
    size, took = (next((n for n in known if n in names), None) for known in (_TOKENS, _TIMES))
    if not (size and took):
        hint = "; rows are tokens times the experts of a token" * ("rows" in names and not size)
        raise BadRow(
            header.line,
            "a sweep needs a header with the columns tokens and ms, and one for each knob; this "
            f"has {', '.join(names)[:200]!r}{hint}",
        )
    named = list(filter(None, names))
    if len(names) > _MAX_COLUMNS or len(set(named)) < len(named):
        raise BadRow(header.line, f"the header has a column twice, or over {_MAX_COLUMNS} of them")
    if unknown := ignore.difference(names):
        raise BadRow(header.line, f"the header has no column {min(unknown)!r:.40} for --ignore")
    rows = [_Row(line, cells) for line, cells in rows_under(file, header)]
    timed = [row for row in rows if not _NO_TIME.fullmatch(row.cells[took])]
    if not timed:
        raise BadRow(header.line, f"no row under this header has a time in {took}")
    others = [n for n in names if n not in _TOKENS and n not in _TIMES]
    sizes = len({row.cells[size] for row in timed})
    knobs = [name for name in others if name not in ignore and _is_knob(name, timed, sizes)]
    if not knobs:
        raise BadRow(header.line, "no column holds a knob, such as block_m")
    samples: dict[int, dict[Key, list[float]]] = {}
    for row, us in zip(timed, _times_us(timed, took), strict=True):
        at_size = samples.setdefault(_tokens(row, size), {})
        at_size.setdefault(_key(row, knobs), []).append(us)
    times_us = {
        tokens: {key: statistics.median(each) for key, each in own.items()}
        for tokens, own in samples.items()
    }
    ignored = [name for name in others if name and name not in knobs]
    warnings = [f"Skipped {counted(len(rows) - len(timed), 'row')} without a time."] * (
        rows != timed
    )
    warnings += [f"These columns are no knobs: {', '.join(ignored)[:200]}."] * bool(ignored)
    return times_us, warnings


def _is_knob(name: str, rows: Sequence[_Row], sizes: int) -> bool:
    """False for measurements (fractions), row labels (all distinct) and captions (constant)."""
    values = {_value(row.cells[name]) for row in rows} - {""}
    words = [value for value in values if isinstance(value, str)]
    if _NO_KNOB.fullmatch(name) or any(map(_FRACTION.fullmatch, words)):
        return False
    if len(words) < len(values) and (odd := [word for word in words if word[0].isdigit()]):
        line = next(row.line for row in rows if _value(row.cells[name]) == odd[0])
        raise BadRow(line, f"{name} has whole numbers elsewhere, but here {odd[0]!r:.40}")
    return not (len(words) == len(values) <= 1 or 1 < sizes < len(rows) == len(values))


def _tokens(row: _Row, column: str) -> int:
    try:
        tokens = read_count(column, row.cells[column])
    except InputError as error:
        raise BadRow(row.line, str(error)) from error
    if not 1 <= tokens <= MAX_TOKENS:
        raise BadRow(row.line, f"{column} must be from 1 to {MAX_TOKENS:,}")
    return tokens


def _key(row: _Row, knobs: Sequence[str]) -> Key:
    values = {knob: _value(row.cells[knob]) for knob in knobs if row.cells[knob]}
    return DEFAULT if set(values.values()) <= {"default"} else tuple(values.items())


@lru_cache(maxsize=4096)
def _value(cell: str) -> int | str:
    whole = re.fullmatch(r"(-?[0-9]{1,15})([.,]0{1,2})?", cell)
    return int(whole[1]) if whole else cell.lower()


def _times_us(rows: Sequence[_Row], column: str) -> Iterator[float]:
    """In 10,101 the comma may mark a fraction or thousands. The other rows must tell which."""
    texts = ("".join(normalize("NFKC", row.cells[column]).split()) for row in rows)
    cells, units = zip(*(_WITH_UNIT.findall(text.lower())[0] for text in texts), strict=True)
    numbers = list(map(parse_number, cells))
    marks = decimal_marks(numbers)
    if not marks and len(in_use := {"," if "," in cell else "." for cell in cells}) == 1:
        # If every time has the same mark, both readings give the same table.
        marks = in_use
    for row, values, unit in zip(rows, numbers, units, strict=True):
        if len(set(values.values())) > 1 and len(marks) != 1:
            raise BadRow(
                row.line,
                f"the commas and points in {column} may be decimal marks or thousands separators; "
                "save the numbers without separators, with a decimal point",
            )
        number = (
            values[min(marks or values)] if len(values) > 1 else max(values.values(), default=0)
        )
        if not 1e-9 <= number <= 1e12:
            raise BadRow(
                row.line, f"{column} must be a time above 0, not {row.cells[column]!r:.40}"
            )
        yield number * _UNITS_US.get(unit, _TIMES[column])
