"""Reading that all kinds of run share: manifests, checksums and Arrow tables."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stallscope.errors import InputError
from stallscope.run.inputs import read_input
from stallscope.run.manifest import FORMAT_VERSION, MANIFEST_FILE, FileChecksum
from stallscope.run.schema import file_name, numbers_of
from stallscope.run.tables import Row

MAX_MANIFEST_BYTES = 4 * 2**20
MAX_TABLE_BYTES = 4 * 2**30
_BLOCK_BYTES = 2**20
_NUMBERS = (pa.int16(), pa.int32(), pa.int64(), pa.float64())

R = TypeVar("R", bound=Row)
M = TypeVar("M", bound=msgspec.Struct)
_Document = TypeVar("_Document")


class Tables:
    tables: dict[type[Row], pa.Table]

    def rows(self, row_type: type[R]) -> list[R]:
        columns = (column.to_pylist() for column in self.tables[row_type].columns)
        return [row_type(*values) for values in zip(*columns, strict=True)]

    def column(self, row_type: type[Row], name: str) -> NDArray[Any]:
        """One column as an array, for the tables that are too long for `rows`."""
        stored = self.tables[row_type][name]
        if stored.num_chunks == 1 and stored.type in _NUMBERS:
            return numbers_of(stored.chunk(0))
        values: NDArray[Any] = stored.to_numpy()
        return values

    def names(self, row_type: type[Row], column: str) -> tuple[NDArray[np.int32], list[str]]:
        """A text column, as each row's index into the list of its distinct values."""
        stored = self.tables[row_type][column]
        coded = stored.chunk(0) if stored.num_chunks == 1 else stored.combine_chunks()
        if not pa.types.is_dictionary(coded.type):
            coded = coded.dictionary_encode()
        return numbers_of(coded.indices), coded.dictionary.to_pylist()


class _Versioned(msgspec.Struct):
    format_version: int


class _Command(msgspec.Struct):
    command: str


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read the run {path}: {error.strerror}") from error


def read_manifest(path: Path, manifest_type: type[M]) -> M:
    file = path / MANIFEST_FILE
    with reading(path):
        if not file.is_file():
            problem = (
                f"is not a directory with a {MANIFEST_FILE}" if path.exists() else "does not exist"
            )
            raise InputError(f"{path} {problem}; give the directory that a run was written to")
        text = read_input(file, MAX_MANIFEST_BYTES)
    try:
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this stallscope reads up to "
                f"{FORMAT_VERSION}; upgrade stallscope"
            )
        return msgspec.json.decode(text, type=manifest_type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{file} is not a stallscope manifest: {error}") from error


def command_of(path: Path) -> str | None:
    """The command that wrote the run, or None if `path` is no run."""
    try:
        return read_manifest(path, _Command).command
    except InputError:
        return None


def read_document(file: Path, kind: type[_Document], remedy: str) -> _Document:
    """A small JSON file beside a manifest. `remedy` says what to do if it is damaged."""
    try:
        return msgspec.json.decode(read_input(file, MAX_MANIFEST_BYTES), type=kind)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is damaged ({error}); {remedy}") from error


def load_tables(
    path: Path,
    row_types: Iterable[type[Row]],
    written: dict[str, FileChecksum],
    join: Callable[[Path, Iterable[pa.RecordBatch], type[Row]], pa.Table],
    *,
    may_grow: bool,
) -> tuple[dict[type[Row], pa.Table], tuple[str, ...]]:
    """Each table, as `join` makes it of its file's batches, and the names of the damaged ones."""
    tables, damaged = {}, []
    with reading(path):
        for row_type in row_types:
            file, expected = path / file_name(row_type), written.get(row_type.table, FileChecksum())
            batches, whole = read_batches(file, expected, may_grow)
            tables[row_type] = join(file, batches, row_type)
            if not whole:
                damaged.append(row_type.table)
    return tables, tuple(damaged)


def read_batches(
    file: Path, expected: FileChecksum, may_grow: bool
) -> tuple[Iterable[pa.RecordBatch], bool]:
    """A table's batches that can be trusted, and whether its file is undamaged."""
    size_bytes = file.stat().st_size if file.is_file() else 0
    if size_bytes > expected.size_bytes and not may_grow:
        return (), False
    _check_size(file, size_bytes)
    if not size_bytes or size_bytes < expected.size_bytes:
        return _intact_batches(file) if size_bytes else (), size_bytes == expected.size_bytes
    unchanged = checksum(file, expected.size_bytes) == expected.crc32
    return _intact_batches(file) if unchanged else (), unchanged


def checksum(file: Path, size_bytes: int) -> int:
    crc32 = 0
    with file.open("rb") as stream:
        for start in range(0, size_bytes, _BLOCK_BYTES):
            crc32 = zlib.crc32(stream.read(min(_BLOCK_BYTES, size_bytes - start)), crc32)
    return crc32


def _intact_batches(file: Path) -> Iterator[pa.RecordBatch]:
    """The batches before the first that is truncated or malformed."""
    size_bytes = 0
    with (
        file.open("rb") as stream,
        suppress(pa.ArrowException, OSError, UnicodeDecodeError, MemoryError),
    ):
        for batch in pa.ipc.open_stream(stream):
            batch.validate(full=True)
            size_bytes += sum(getattr(column, "indices", column).nbytes for column in batch.columns)
            _check_size(file, size_bytes)
            if batch.column_names:
                yield batch


def conform(file: Path, stored: pa.Table, row_type: type[Row], schema: pa.Schema) -> pa.Table:
    """Columns that an older version lacked get their default, and a newer one's are dropped."""
    if stored.schema == schema and not any(column.null_count for column in stored.columns):
        return stored
    try:
        columns = []
        for field in msgspec.structs.fields(row_type):
            if field.name in stored.column_names:
                columns.append(stored[field.name])
            elif field.required:
                raise InputError(f"{file} has no column {field.name}")
            else:
                columns.append(pa.repeat(field.default, stored.num_rows))
        return pa.table(columns, names=schema.names).cast(schema)
    except (pa.ArrowException, ValueError, KeyError) as error:
        raise InputError(f"{file} is not a {row_type.table} table: {error}") from error


def _check_size(file: Path, size_bytes: int) -> None:
    if size_bytes > MAX_TABLE_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_TABLE_BYTES // 2**30} GiB")
