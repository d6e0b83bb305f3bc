"""Opens a run, whole or cut short."""

import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import pyarrow as pa
from numpy.typing import NDArray

from stallscope.errors import InputError
from stallscope.run.catalogue import TABLES
from stallscope.run.manifest import FORMAT_VERSION, MANIFEST_FILE, Manifest, Written
from stallscope.run.schema import arrow_schema, file_name
from stallscope.run.tables import Row

MAX_MANIFEST_BYTES = 4 * 2**20
MAX_TABLE_BYTES = 4 * 2**30

R = TypeVar("R", bound=Row)


@dataclass(frozen=True)
class Run:
    """A run in memory. `damaged` names the tables whose files were later cut or changed."""

    manifest: Manifest
    tables: dict[type[Row], pa.Table]
    damaged: tuple[str, ...] = ()

    def rows(self, row_type: type[R]) -> list[R]:
        columns = (column.to_pylist() for column in self.tables[row_type].columns)
        return [row_type(*values) for values in zip(*columns, strict=True)]

    def column(self, row_type: type[Row], name: str) -> NDArray[Any]:
        """One column as an array, for the tables that are too long for `rows`."""
        values: NDArray[Any] = self.tables[row_type][name].to_numpy()
        return values


class _Versioned(msgspec.Struct):
    format_version: int


def read_run(path: Path) -> Run:
    tables, damaged = {}, []
    try:
        manifest = _read_manifest(path)
        for row_type in TABLES:
            file = path / file_name(row_type)
            data, whole = _read_stream(file, manifest.tables.get(row_type.table, Written()))
            tables[row_type] = _as_table(file, _intact_batches(file, data), row_type)
            if not whole:
                damaged.append(row_type.table)
    except OSError as error:
        raise InputError(f"cannot read the run {path}: {error.strerror}") from error
    return Run(manifest, tables, tuple(damaged))


def _read_manifest(path: Path) -> Manifest:
    file = path / MANIFEST_FILE
    if not file.is_file():
        problem = (
            f"is not a directory with a {MANIFEST_FILE}" if path.exists() else "does not exist"
        )
        raise InputError(f"{path} {problem}; give the directory that a run was written to")
    if file.stat().st_size > MAX_MANIFEST_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_MANIFEST_BYTES // 2**20} MiB")
    try:
        text = file.read_text("utf-8-sig")
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this stallscope reads up to "
                f"{FORMAT_VERSION}; upgrade stallscope"
            )
        return msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{file} is not a stallscope manifest: {error}") from error


def _read_stream(file: Path, written: Written) -> tuple[bytes, bool]:
    """The bytes that can be trusted, and whether those are all that were written."""
    _check_size(file, file.stat().st_size if file.is_file() else 0)
    data = file.read_bytes() if file.is_file() else b""
    if len(data) < written.size_bytes:
        return data, False
    unchanged = zlib.crc32(memoryview(data)[: written.size_bytes]) == written.crc32
    return (data, True) if unchanged else (b"", False)


def _as_table(file: Path, batches: list[pa.RecordBatch], row_type: type[Row]) -> pa.Table:
    if not batches:
        return arrow_schema(row_type).empty_table()
    stored = pa.Table.from_batches(batches)
    columns = []
    for field in msgspec.structs.fields(row_type):
        if field.name in stored.column_names:
            columns.append(stored[field.name])
        elif field.required:
            raise InputError(f"{file} has no column {field.name}")
        else:
            columns.append(pa.repeat(field.default, stored.num_rows))
    schema = arrow_schema(row_type)
    try:
        return pa.table(columns, names=schema.names).cast(schema)
    except (pa.ArrowException, ValueError, KeyError) as error:
        raise InputError(f"{file} is not a {row_type.table} table: {error}") from error


def _intact_batches(file: Path, data: bytes) -> list[pa.RecordBatch]:
    """The batches before the first that is cut or malformed."""
    batches = []
    size_bytes = 0
    with suppress(pa.ArrowException, OSError, UnicodeDecodeError):
        for batch in pa.ipc.open_stream(data):
            batch.validate(full=True)
            size_bytes += batch.nbytes
            _check_size(file, size_bytes)
            if batch.column_names:
                batches.append(batch)
    return batches


def _check_size(file: Path, size_bytes: int) -> None:
    if size_bytes > MAX_TABLE_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_TABLE_BYTES // 2**30} GiB")
