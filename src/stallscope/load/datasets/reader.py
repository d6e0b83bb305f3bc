"""Reads a dataset of any kind, and checks every row before a request is sent."""

import heapq
import itertools
import os
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stallscope.errors import InputError, errors_at
from stallscope.load.datasets import columns, delimited, files, gateway
from stallscope.load.datasets.bodies import has_media
from stallscope.load.datasets.columns import named_columns, plain_name
from stallscope.load.datasets.downloads import failed_download
from stallscope.load.datasets.entries import Entry, cells_of, read_entry
from stallscope.load.datasets.files import BadRow, Page, Rows
from stallscope.load.datasets.parts import Unsent
from stallscope.load.datasets.times import Times
from stallscope.load.datasets.traces import Trace, layout_of
from stallscope.run.inputs import open_input, plain_suffix
from stallscope.run.manifest import DatasetFile
from stallscope.run.stored import checksum

MAX_ROWS = 10_000_000

_MAX_FILES = 1_000_000
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_PEEK_CHARS = 2**20
_NO_TURN = "with no user turn"


@dataclass(frozen=True)
class Dataset:
    """`entries` are in file order, or by time. `block_tokens` is the tokens behind one hash id."""

    file: DatasetFile
    entries: list[Entry]
    block_tokens: int | None

    @property
    def timed(self) -> bool:
        return self.entries[0].time_s is not None


def read_dataset(
    file: Path,
    column: str | None,
    needed: int | None,
    time_unit: str | None = None,
    endpoint: str = "chat",
    notation: str = ".",
) -> Dataset:
    """Keeps only the first `needed` entries. `file` may be a folder of a gateway's logs."""
    reading = _Reading(file, column, Times(time_unit, notation), endpoint)
    try:
        entries = (
            heapq.nsmallest(needed, reading, _by_time) if needed else sorted(reading, key=_by_time)
        )
    except BadRow as error:
        raise InputError(f"{reading.file}, {reading.unit} {error.number}: {error}") from error
    except OSError as error:
        raise InputError(f"cannot read {reading.file}: {error.strerror}") from error
    skipped_for = ", ".join(f"{rows:,} {why}" for why, rows in reading.skipped.most_common())
    if not entries:
        why = f", only rows that are skipped: {skipped_for}" * bool(skipped_for)
        raise InputError(f"{file} holds no request{why}")
    with errors_at(file):
        # Any row may be the one that shows how all the times are written.
        proved, times_s = reading.times.notation() or notation, []
        if proved == notation and entries[0].time_s is not None:
            times_s = reading.times.arrivals_s(list(map(_by_time, entries)))
        unsent = reading.unsent.names()
        if missing := reading.missing:
            raise InputError(f"no row has the column {min(missing)!r} of --column")
    if proved != notation:
        entries.clear()
        return read_dataset(file, column, needed, time_unit, endpoint, proved)
    for number, time_s in enumerate(times_s):
        entries[number] = replace(entries[number], time_s=time_s)
    block_tokens, shown = reading.trace.block_tokens(entries)
    notes = list(reading.notes(times_s))
    if not shown:
        notes.append(
            f"the lengths do not show how many tokens a hash id stands for, and {block_tokens} "
            "were assumed; state it in a column block_size"
        )
    stored = DatasetFile(
        _printable(file.name),
        reading.crc32,
        reading.rows,
        reading.skipped.total(),
        reading.first_skipped,
        unsent,
        any(has_media(entry.body) for entry in entries if entry.body),
        skipped_for,
        tuple(notes),
    )
    return Dataset(stored, entries, block_tokens)


class _Reading:
    """One pass over a file or a folder. Its entries have their times as `Times` read them."""

    def __init__(self, path: Path, column: str | None, times: Times, endpoint: str) -> None:
        self.rows = self.crc32 = 0
        self.skipped, self.first_skipped = Counter[str](), ""
        self._path, self._is_folder = path, os.path.isdir(path)  # noqa: PTH112
        self.file, self.unit = path, "line"
        self._chosen = named_columns(column)
        self.missing = set(self._chosen)
        self._lengths_only = len(self._chosen) == 1 and self._chosen[0] in columns.INPUT_TOKENS
        self.times, self.unsent = times, Unsent(bool(self._chosen))
        self.trace = Trace(self._lengths_only, endpoint)
        self._pages: set[Page] = set()
        self._request_ids: set[str] = set()

    def __iter__(self) -> Iterator[Entry]:
        timed = None
        for number, row, typed in self._all_rows():
            self.rows += 1
            try:
                if self.rows > MAX_ROWS:
                    raise InputError(f"the file is over the limit of {MAX_ROWS:,} rows")
                entry = self._read(row, typed)
            except InputError as error:
                raise BadRow(number, str(error)) from error
            if isinstance(entry, str):
                self.skipped[entry] += 1
                place = _printable(self.file.name) if self._is_folder else f"{self.unit} {number}"
                self.first_skipped = self.first_skipped or place
                continue
            if timed is not None and timed != (entry.time_s is not None):
                raise BadRow(
                    number,
                    "some rows have a timestamp and others have none; "
                    "--time-unit none ignores the times",
                )
            timed = entry.time_s is not None
            yield entry

    def notes(self, times_s: list[float]) -> Iterator[str]:
        pages = len({page.number for page in self._pages})
        if pages < (total := max((page.total for page in self._pages), default=0)):
            yield f"it has {pages:,} of the export's {total:,} pages; put all in one file or folder"
        yield from self.times.notes(times_s)
        yield from self.trace.notes(lacks_times=self.times.used and not times_s)

    def _all_rows(self) -> Iterator[tuple[int, object, bool]]:
        for file in _logs_in(self._path) if self._is_folder else [self._path]:
            self.file, crc32 = file, _checksum(file)
            self.crc32 = zlib.crc32(b"%d" % crc32, self.crc32) if self._is_folder else crc32
            rows, typed = self._open()
            for number, row in rows:
                if isinstance(row, Page):
                    self._pages.add(row)
                else:
                    yield number, row, typed

    def _read(self, row: object, typed: bool) -> Entry | str:
        """The request, or why the row is skipped."""
        cells, header = cells_of(row), tuple(row) if isinstance(row, dict) else ()
        if self.missing:
            self.missing -= set(map(plain_name, header)) if isinstance(row, dict) else self.missing
        layout = layout_of(header)
        if not layout and not self._chosen and gateway.is_summary(cells):
            raise InputError(f"it has spending but no prompt_tokens; {gateway.ASK_FOR_REQUESTS}")
        # Other traces count time and hash ids each from its own start.
        if self._is_folder and not (layout and layout.logged):
            raise InputError("a folder may hold only a gateway's logs; give this file by itself")
        if (self._pages or self._is_folder) and self._is_repeated(cells):
            return "exported twice"
        gap = self.times.gap_column(header)
        time = self.times.read_gap(gap, cells) if gap else None
        if layout and (self._lengths_only or not self._chosen) and self.trace.takes(layout, cells):
            entry = self.trace.read(layout, cells)
        else:
            layout, entry = None, read_entry(row, cells, self._chosen, typed=typed) or _NO_TURN
        if isinstance(entry, str):
            return entry
        if entry.turns:
            self.unsent.add(cells, "\n\n".join(filter(None, (*entry.turns, entry.system))))
        if not gap:
            timing = gateway.arrival_cells(cells) if layout and layout.logged else cells
            time = self.times.read(timing, strict=layout is not None)
        return entry if time is None else replace(entry, time_s=time)

    def _is_repeated(self, cells: dict[str, object]) -> bool:
        """Exports overlap, and requests that come in during one push rows on to the next page."""
        if columns.REQUEST_ID not in cells:
            return False
        seen = len(self._request_ids)
        self._request_ids.add(str(cells[columns.REQUEST_ID]))
        return len(self._request_ids) == seen

    def _open(self) -> tuple[Rows, bool]:
        """The rows, and whether they are JSON as the user wrote it."""
        file, suffix = self.file, plain_suffix(self.file)
        with open_input(file, files.MAX_FILE_BYTES, tolerant=True) as opened:
            head, text = opened.head, opened.text().read(_PEEK_CHARS).lstrip()
        if kind := failed_download(text):
            raise InputError(f"{file} is {kind}, not a dataset; did its download fail?")
        if suffix == ".parquet" or (head.startswith(b"PAR1") and b"\0" in head):
            self.unit = "row"
            return files.parquet_rows(file), False
        if suffix in (".csv", ".tsv"):
            return delimited.table_rows(file, self._chosen), False
        squeezed = "".join(text[:256].split())
        if suffix in _JSON_SUFFIXES or squeezed.startswith(('{"', '[{"')):
            whole = text.startswith(("[", "{")) and not _is_json_lines(text, suffix)
            return (files.json_rows if whole else files.json_lines_rows)(file), True
        if kind := delimited.unreadable_table(text):
            raise InputError(f"{file} is {kind}")
        if self._chosen or delimited.has_header(file):
            return delimited.table_rows(file, self._chosen), False
        return files.text_rows(file), False


def _logs_in(folder: Path) -> Iterator[Path]:
    """A bucket has a folder for each day, and a file for each request or batch."""
    found = 0
    for parent, folders, names in os.walk(folder, onerror=_raise):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for file in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if plain_suffix(file) in (*_JSON_SUFFIXES, ".csv"):
                if (found := found + 1) > _MAX_FILES:
                    raise InputError(f"{folder} is over the limit of {_MAX_FILES:,} files")
                yield file
    if not found:
        raise InputError(f"{folder} is not a file, nor a folder of JSON or CSV logs")


def _raise(error: OSError) -> None:
    raise error


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _is_json_lines(text: str, suffix: str) -> bool:
    lines = list(itertools.islice(filter(str.strip, text.splitlines()), 2))
    with suppress(msgspec.DecodeError, RecursionError):
        msgspec.json.decode(lines[0])
        return len(lines) > 1
    return suffix != ".json" and lines[0].startswith("{") and lines[0].strip() != "{"


def _by_time(entry: Entry) -> float:
    return entry.time_s or 0.0


def _checksum(file: Path) -> int:
    if not file.is_file():
        raise InputError(f"{file} {'is not a file' if file.exists() else 'does not exist'}")
    if not file.stat().st_size:
        raise InputError(f"{file} is empty")
    if file.stat().st_size > files.MAX_FILE_BYTES:
        raise InputError(f"{file} is over the limit of 2 GiB; use a part of it")
    return checksum(file, file.stat().st_size)
