"""Reads a dataset of any kind, and checks every row before a request is sent."""

import heapq
import itertools
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stallscope.errors import InputError, errors_at
from stallscope.load.datasets import delimited, files
from stallscope.load.datasets.bodies import has_media
from stallscope.load.datasets.columns import named_columns, plain_name
from stallscope.load.datasets.downloads import failed_download
from stallscope.load.datasets.entries import Entry, cells_of, read_entry
from stallscope.load.datasets.files import BadRow, Rows
from stallscope.load.datasets.parts import Unsent
from stallscope.load.datasets.times import Times
from stallscope.run.inputs import open_input, plain_suffix
from stallscope.run.manifest import DatasetFile
from stallscope.run.stored import checksum

MAX_ROWS = 10_000_000

# Mooncake's block size comes first.
_BLOCK_SIZES = (512, 256, 128, 64, 32, 16, 8, 4, 1024, 2048)
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_PEEK_CHARS = 2**20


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
    notation: str = ".",
) -> Dataset:
    """Keeps only the first `needed` entries."""
    reading = _Reading(file, column, Times(time_unit, notation))
    try:
        crc32 = _checksum(file)
        entries = (
            heapq.nsmallest(needed, reading, _by_time) if needed else sorted(reading, key=_by_time)
        )
    except BadRow as error:
        raise InputError(f"{file}, {reading.unit} {error.number}: {error}") from error
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    if not entries:
        why = f"; {reading.first_skipped} has no prompt, or a length of 0" * bool(reading.skipped)
        raise InputError(f"{file} holds no request{why}")
    with errors_at(file):
        proved = reading.times.notation() or notation
        unit_s = reading.times.unit_s() if proved == notation else 1
        unsent = reading.unsent.names()
        if missing := reading.missing:
            raise InputError(f"no row has the column {min(missing)!r} of --column")
    # Any row may be the one that shows how all the times are written.
    if proved != notation:
        entries.clear()
        return read_dataset(file, column, needed, time_unit, proved)
    if unit_s != 1:
        for number, entry in enumerate(entries):
            entries[number] = replace(entry, time_s=_by_time(entry) * unit_s)
    name = os.fsencode(file.name).decode(errors="replace")
    media = any(has_media(entry.body) for entry in entries if entry.body)
    counts = reading.rows, reading.skipped, reading.first_skipped
    stored = DatasetFile(name, crc32, *counts, unsent, media)
    return Dataset(stored, entries, _block_tokens(entries))


class _Reading:
    """One pass over a file. Its entries have their times in the file's own unit."""

    def __init__(self, file: Path, column: str | None, times: Times) -> None:
        self.rows = self.skipped = 0
        self.first_skipped = ""
        self.unit = "line"
        self._file, self._chosen = file, named_columns(column)
        self.missing = set(self._chosen)
        self.times, self.unsent = times, Unsent(bool(self._chosen))

    def __iter__(self) -> Iterator[Entry]:
        rows, typed = self._open()
        timed = None
        for number, row in rows:
            self.rows += 1
            try:
                if self.rows > MAX_ROWS:
                    raise InputError(f"the file is over the limit of {MAX_ROWS:,} rows")
                entry = self._read(row, typed)
            except InputError as error:
                raise BadRow(number, str(error)) from error
            if entry is None:
                self.skipped += 1
                self.first_skipped = self.first_skipped or f"{self.unit} {number}"
                continue
            if timed is not None and timed != (entry.time_s is not None):
                raise BadRow(
                    number,
                    "some rows have a timestamp and others have none; "
                    "--time-unit none ignores the times",
                )
            timed = entry.time_s is not None
            yield entry

    def _read(self, row: object, typed: bool) -> Entry | None:
        cells = cells_of(row)
        if self.missing:
            self.missing -= set(map(plain_name, row)) if isinstance(row, dict) else self.missing
        if (entry := read_entry(row, cells, self._chosen, typed=typed)) is None:
            return None
        if entry.turns:
            self.unsent.add(cells, "\n\n".join(filter(None, (*entry.turns, entry.system))))
        time = self.times.read(cells)
        return entry if time is None else replace(entry, time_s=time)

    def _open(self) -> tuple[Rows, bool]:
        """The rows, and whether they are JSON as the user wrote it."""
        file, suffix = self._file, plain_suffix(self._file)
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
        if self._chosen or delimited.has_header(file):
            return delimited.table_rows(file, self._chosen), False
        return files.text_rows(file), False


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


def _block_tokens(entries: list[Entry]) -> int | None:
    """A trace does not state its block size, but its rows have an id for about every block."""
    hashed = [entry for entry in entries if entry.blocks]
    for size in _BLOCK_SIZES if hashed else ():
        if all(abs(entry.input_tokens / size - len(entry.blocks)) < 1 for entry in hashed):
            return size
    return min((math.ceil(e.input_tokens / len(e.blocks)) for e in hashed), default=None)
