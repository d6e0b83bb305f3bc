"""Opens an imported trace's run. Each column is contiguous, so that using it makes no copy."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from stallscope.errors import InputError
from stallscope.run.schema import numbers_of, text_array, trace_schema
from stallscope.run.stored import Tables, command_of, conform, load_tables, read_manifest
from stallscope.run.tables import Row
from stallscope.run.trace_tables import TRACE_COMMAND, TRACE_TABLES, TraceManifest


@dataclass(frozen=True)
class TraceRun(Tables):
    """Its columns are read-only. `damaged` names the tables that were later cut or changed."""

    manifest: TraceManifest
    tables: dict[type[Row], pa.Table]
    damaged: tuple[str, ...] = ()

    def forget(self, row_type: type[Row], *columns: str) -> None:
        """Drops the columns, to free their memory."""
        self.tables[row_type] = self.tables[row_type].drop_columns(columns)


def is_trace_run(path: Path) -> bool:
    return command_of(path) == TRACE_COMMAND


def read_trace_run(path: Path) -> TraceRun:
    manifest = read_manifest(path, TraceManifest)
    # Nothing is appended to a trace's run, so bytes beyond the checksum are not ours.
    run = TraceRun(
        manifest, *load_tables(path, TRACE_TABLES, manifest.tables, _join, may_grow=False)
    )
    _check_references(path, run)
    return run


def _join(file: Path, batches: Iterable[pa.RecordBatch], row_type: type[Row]) -> pa.Table:
    schema = trace_schema(row_type)
    columns = [
        _Names() if pa.types.is_dictionary(field.type) else _Numbers(field.type) for field in schema
    ]
    for batch in batches:
        stored = conform(file, pa.Table.from_batches([batch]), row_type, schema)
        for column, values in zip(columns, stored.columns, strict=True):
            for chunk in values.chunks:
                column.extend(chunk)
    return pa.Table.from_arrays([column.finish() for column in columns], schema=schema)


class _Numbers:
    """Grows in place, where joining Arrow's chunks would hold the table twice."""

    def __init__(self, kind: pa.DataType) -> None:
        self._kind = kind
        self.data = bytearray()

    def extend(self, values: pa.Array) -> None:
        self.data += numbers_of(values).data

    def finish(self) -> pa.Array:
        rows = len(self.data) // self._kind.byte_width
        return pa.Array.from_buffers(self._kind, rows, [None, pa.py_buffer(self.data)])


class _Names:
    def __init__(self) -> None:
        self._codes = _Numbers(pa.int32())
        self._codes_by_name: dict[str, int] = {}
        self._dictionary: pa.Array = None
        self._recoded = np.empty(0, np.int32)

    def extend(self, values: pa.Array) -> None:
        if self._dictionary is None or not values.dictionary.equals(self._dictionary):
            self._dictionary = values.dictionary
            codes_by_name = self._codes_by_name
            names = self._dictionary.to_pylist()
            recoded = [codes_by_name.setdefault(name or "", len(codes_by_name)) for name in names]
            self._recoded = np.array(recoded, np.int32)
        self._codes.data += self._recoded[numbers_of(values.indices)].data

    def finish(self) -> pa.Array:
        names = text_array(list(self._codes_by_name))
        return pa.DictionaryArray.from_arrays(self._codes.finish(), names, safe=False)


def _check_references(path: Path, run: TraceRun) -> None:
    processes = run.manifest.processes
    if any(process.file >= len(run.manifest.files) for process in processes):
        raise InputError(f"{path} has a process of a file that its manifest does not list")
    for row_type, table in run.tables.items():
        if table.num_rows and "pid" in table.column_names:
            pids = run.column(row_type, "pid")
            if pids.min() < 0 or pids.max() >= len(processes):
                raise InputError(
                    f"{path} has {row_type.table} of a process that its manifest does not list"
                )
