"""Opens a run, whole or cut short."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import pyarrow as pa
from numpy.typing import NDArray

from stallscope.errors import InputError
from stallscope.run.manifest import FORMAT_VERSION, MANIFEST_FILE, Manifest
from stallscope.run.schema import arrow_schema, file_name
from stallscope.run.tables import TABLES, Row

MAX_MANIFEST_BYTES = 4 * 2**20
MAX_TABLE_BYTES = 8 * 2**30

R = TypeVar("R", bound=Row)


@dataclass(frozen=True)
class Run:
    """A run in memory. `damaged` names the tables that hold fewer rows than were written."""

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
    try:
        manifest = _read_manifest(path)
        tables = {row_type: _read_table(path, row_type) for row_type in TABLES}
    except OSError as error:
        raise InputError(f"cannot read the run {path}: {error.strerror}") from error
    damaged = tuple(
        row_type.table
        for row_type, table in tables.items()
        if table.num_rows < manifest.rows.get(row_type.table, 0)
    )
    return Run(manifest, tables, damaged)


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


def _read_table(path: Path, row_type: type[Row]) -> pa.Table:
    file = path / file_name(row_type)
    batches = _intact_batches(file) if file.is_file() else []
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


def _intact_batches(file: Path) -> list[pa.RecordBatch]:
    """The batches before the first that is cut or corrupt."""
    batches = []
    size = 0
    with pa.memory_map(str(file)) as source:
        try:
            for batch in pa.ipc.open_stream(source):
                batch.validate(full=True)
                size += batch.nbytes
                if size > MAX_TABLE_BYTES:
                    raise InputError(f"{file} is over the limit of {MAX_TABLE_BYTES // 2**30} GiB")
                batches.append(batch)
        except (pa.ArrowException, OSError, UnicodeDecodeError):
            pass
    return batches
