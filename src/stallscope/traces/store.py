"""Holds rows on disk until every file is read.

A file may give its clock's base after its events, and a table's names precede its rows.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from stallscope.errors import InputError
from stallscope.run.stored import MAX_TABLE_BYTES
from stallscope.run.tables import Name, Row
from stallscope.run.trace_tables import TRACE_TABLES, TracedProcess, TraceFile
from stallscope.run.trace_writer import Columns, TraceWriter, column_types
from stallscope.traces.limits import MAX_NAME_BYTES, MAX_PROCESSES
from stallscope.traces.lookup import Numbering

_BATCH_ROWS = 32_768
_MAX_ROW_BYTES = MAX_TABLE_BYTES - 4 * MAX_NAME_BYTES


class FileInfo(msgspec.Struct, frozen=True):
    """What a reader knows at the end of a file. Its rows count `pid` within these `processes`.

    `same_threads` maps a `pid` and a `thread` to the thread that it is an alias of.
    """

    file: TraceFile
    processes: tuple[TracedProcess, ...] = ()
    base_ns: int = 0
    same_threads: dict[tuple[int, int], int] = {}


@dataclass(frozen=True)
class FileContents:
    """One file that was read in another process: for each table, its names and its rows."""

    reading: FileInfo
    tables: dict[type[Row], tuple[dict[str, list[str]], list[Columns]]]


@dataclass(frozen=True)
class _Batch:
    file: int
    offset: int
    rows: int


class _Table:
    def __init__(self, row_type: type[Row]) -> None:
        self.types = column_types(row_type)
        self.row_bytes = sum(kind.itemsize for kind in self.types.values())
        self.names = {
            field.name: Numbering(f"names of {row_type.table.replace('_', ' ')}")
            for field in msgspec.structs.fields(row_type)
            if field.type in (str, Name)
        }
        self.batches: list[_Batch] = []
        self.pending: list[Columns] = []
        self.pending_rows = 0
        self.rows = 0


class Store:
    """A reader may keep temporary files of its own in `folder`."""

    def __init__(self, folder: Path, scratch: IO[bytes]) -> None:
        self.folder = folder
        self.files: list[TraceFile] = []
        self.processes: list[TracedProcess] = []
        self._scratch = scratch
        self._tables = {row_type: _Table(row_type) for row_type in TRACE_TABLES}
        self._rebases: list[Callable[[Columns], Columns]] = []

    def names(self, row_type: type[Row], column: str = "name") -> Numbering:
        return self._tables[row_type].names[column]

    def add(self, row_type: type[Row], rows: int, **columns: ArrayLike) -> None:
        """A column is an array, or one value for all rows."""
        if not rows:
            return
        table = self._tables[row_type]
        table.pending.append(
            {name: np.full(rows, columns[name], kind) for name, kind in table.types.items()}
        )
        table.pending_rows += rows
        table.rows += rows
        if table.rows * table.row_bytes > _MAX_ROW_BYTES:
            raise InputError(
                f"the traces have more than {_MAX_ROW_BYTES // table.row_bytes:,} "
                f"{row_type.table.replace('_', ' ')}; give fewer or shorter traces"
            )
        if table.pending_rows >= _BATCH_ROWS:
            self._flush(table)

    def add_rows(self, rows: Sequence[Row]) -> None:
        """For the short tables. The rows are of one type."""
        if not rows:
            return
        row_type = type(rows[0])
        table = self._tables[row_type]
        values = zip(*map(msgspec.structs.astuple, rows), strict=True)
        columns: dict[str, Any] = dict(zip(table.types, values, strict=True))
        for column, names in table.names.items():
            columns[column] = names.each(columns[column])
        self.add(row_type, len(rows), **columns)

    def of_this_file(self, row_type: type[Row]) -> Iterator[Columns]:
        table = self._tables[row_type]
        self._flush(table)
        return (self._load(table, each) for each in table.batches if each.file == len(self.files))

    def end_file(self, reading: FileInfo) -> None:
        for table in self._tables.values():
            self._flush(table)
        first_pid = len(self.processes)
        self._rebases.append(lambda columns: _rebased(columns, reading, first_pid))
        for process in reading.processes:
            self.processes.append(msgspec.structs.replace(process, file=len(self.files)))
        self.files.append(reading.file)
        if len(self.processes) > MAX_PROCESSES:
            raise InputError(f"the traces have more than {MAX_PROCESSES} processes; give fewer")

    def contents(self, reading: FileInfo) -> FileContents:
        """Exports a store that read a single file. Call it in place of `end_file`."""
        tables = {
            row_type: (
                {c: list(texts) for c, texts in table.names.items()},
                list(self.of_this_file(row_type)),
            )
            for row_type, table in self._tables.items()
        }
        return FileContents(reading, tables)

    def absorb(self, contents: FileContents) -> None:
        """Adds a file that another process read, as if it had been read here."""
        for row_type, (names, batches) in contents.tables.items():
            ours = {
                c: np.asarray(self.names(row_type, c).each(texts)) for c, texts in names.items()
            }
            for columns in batches:
                renamed = {column: numbers[columns[column]] for column, numbers in ours.items()}
                self.add(row_type, len(next(iter(columns.values()))), **columns | renamed)
        self.end_file(contents.reading)

    def write(self, writer: TraceWriter) -> None:
        for row_type, table in self._tables.items():
            batches = (self._rebases[each.file](self._load(table, each)) for each in table.batches)
            names = {column: list(texts) for column, texts in table.names.items()}
            writer.write_table(row_type, batches, names)

    def _flush(self, table: _Table) -> None:
        if not table.pending:
            return
        offset = self._scratch.seek(0, os.SEEK_END)
        for name in table.types:
            self._scratch.write(np.concatenate([part[name] for part in table.pending]).data)
        table.batches.append(_Batch(len(self.files), offset, table.pending_rows))
        table.pending, table.pending_rows = [], 0

    def _load(self, table: _Table, batch: _Batch) -> Columns:
        self._scratch.seek(batch.offset)
        return {
            name: np.frombuffer(self._scratch.read(batch.rows * kind.itemsize), kind)
            for name, kind in table.types.items()
        }


def _rebased(columns: Columns, reading: FileInfo, first_pid: int) -> Columns:
    if "thread" in columns:
        for (pid, alias), thread in reading.same_threads.items():
            aliased = (columns["pid"] == pid) & (columns["thread"] == alias)
            columns["thread"] = np.where(aliased, thread, columns["thread"])
    shifts = {"pid": first_pid, "start_ns": reading.base_ns, "end_ns": reading.base_ns}
    return columns | {name: columns[name] + by for name, by in shifts.items() if name in columns}
