"""The rows of a CSV or TSV file, under a header that may have a title above it."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from stallscope.load.datasets.columns import AFTER, BEFORE, INPUT_TOKENS, KNOWN, PROMPT, plain_name
from stallscope.load.datasets.files import MAX_ROW_BYTES, BadRow, Rows, text_lines

_SEPARATORS = ",;\t|"
# For a table of one column, in which a comma is part of the text.
_NO_SEPARATOR = "\x1f"
_HEADER_WITHIN = 50
_LONGEST_HEADER = 64 * 1024
# The rule, the count and the sums that a database's client or a spreadsheet adds to a table.
_NOT_DATA = re.compile(r"(?i)[-+=:]{3,}|\(\d+ rows?\)|(?:grand )?(?:totals?|sum):?|")
_DUMP = re.compile(r"--\s+-- PostgreSQL database dump|-\[ RECORD 1 \]")
_NUMBERS = re.compile(r"[\d.]+(?:[,;][\d.]+){2,}|(?:[^\t]*\t)+\d+\t\d+(?:\t.*)?")


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: list[str]


def has_header(file: Path) -> bool:
    """Whether a file of unknown format starts with a header of several known columns."""
    lines = itertools.islice(filter(str.strip, text_lines(file)), _HEADER_WITHIN)
    # Further down, a prompt may be a list of such words, but hardly of a trace's columns.
    return any(
        sum(map(_is_known, h.names)) > 1 and (h.line == 1 or _has_lengths(h))
        for h in _candidates(lines)
    )


def unreadable_table(head: str) -> str | None:
    """What a file without a header is, if its lines are not prompts."""
    if _DUMP.match(head):
        return "a database's dump or a list of its records; export the table as CSV"
    lines = head[:_LONGEST_HEADER].splitlines()[:3]
    if len(lines) > 1 and all(map(_NUMBERS.fullmatch, lines)):
        return "a table of numbers without a header; add one that names its columns"
    return None


def table_rows(file: Path, chosen: Sequence[str]) -> Rows:
    header = _dataset_header(file, chosen)
    is_trace = _has_lengths(header) and set(header.names).isdisjoint(PROMPT)
    for line, row in rows_under(file, header):
        if not (is_trace and _NOT_DATA.fullmatch(next(filter(None, row.values()), ""))):
            yield line, row


def find_header(file: Path, wanted: Set[str]) -> Header:
    """The first line with the most of those names, or if none has any, with the most cells."""
    candidates = _candidates(itertools.islice(text_lines(file), _HEADER_WITHIN))
    return max(
        candidates,
        key=lambda h: (found := len(wanted & set(h.names)), 0 if found else len(h.names)),
        default=Header(1, "", []),
    )


def rows_under(file: Path, header: Header) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    names = header.names
    lines = itertools.islice(text_lines(file), header.line, None)
    reader = csv.reader(lines, delimiter=header.separator, strict=True, skipinitialspace=True)
    line = header.line + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells[len(names) :]):
                raise BadRow(
                    line,
                    f"it has {len(cells)} cells under a header of {len(names)}; "
                    f"put quotes around a text that holds {header.separator!r}",
                )
            if any(cells) and not _repeats(cells, names):
                yield line, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise BadRow(line, f"its quotes do not match ({error})") from error


def _has_lengths(header: Header) -> bool:
    return not set(header.names).isdisjoint(INPUT_TOKENS)


def _is_known(name: str) -> bool:
    return name in KNOWN or bool(BEFORE.fullmatch(name) or AFTER.fullmatch(name))


def _repeats(cells: list[str], names: list[str]) -> bool:
    return len(cells[0]) == len(names[0]) and list(map(plain_name, cells)) == names


def _dataset_header(file: Path, chosen: Sequence[str]) -> Header:
    wanted = frozenset(chosen) or KNOWN
    header = find_header(file, wanted)
    if wanted.isdisjoint(header.names):
        raise BadRow(
            header.line,
            f"found no header with a column called {(*chosen, 'prompt')[0]!r}, only "
            f"{', '.join(header.names)[:200]!r}; add a header, or name the column with --column",
        )
    if twice := [name for name in header.names if name in wanted and header.names.count(name) > 1]:
        raise BadRow(header.line, f"the header has the column {twice[0]!r} twice")
    return header if len(header.names) > 1 else Header(header.line, _NO_SEPARATOR, header.names)


def _candidates(lines: Iterable[str]) -> Iterator[Header]:
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS if line.strip() and len(line) < _LONGEST_HEADER else "":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            yield Header(number, separator, list(map(plain_name, cells)))
