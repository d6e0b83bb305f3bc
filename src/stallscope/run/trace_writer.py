"""Writes an imported trace's run, completely or not at all."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stallscope.errors import InputError
from stallscope.run.documents import pretty_json
from stallscope.run.manifest import MANIFEST_FILE, FileChecksum
from stallscope.run.schema import file_name, text_array, trace_schema
from stallscope.run.stored import MAX_MANIFEST_BYTES, checksum
from stallscope.run.tables import Row
from stallscope.run.trace_tables import TraceManifest
from stallscope.run.writer import check_unused, creating_run

# A table's rows by column. A name is stored as its index in that column's list of names.
Columns = dict[str, NDArray[Any]]


def column_types(row_type: type[Row]) -> dict[str, np.dtype[Any]]:
    return {field.name: np.dtype(str(_stored_type(field))) for field in trace_schema(row_type)}


class TraceWriter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._written: dict[str, FileChecksum] = {}
        self.created: list[Path] = []

    def write_table(
        self, row_type: type[Row], batches: Iterable[Columns], names: Mapping[str, Sequence[str]]
    ) -> None:
        batches = iter(batches)
        if (first := next(batches, None)) is None:
            return
        schema = trace_schema(row_type)
        dictionaries = {column: text_array(texts) for column, texts in names.items()}
        file = self._path / file_name(row_type)
        with self._create(file) as sink, pa.ipc.new_stream(sink, schema) as stream:
            for columns in chain([first], batches):
                arrays = [_array(field, columns[field.name], dictionaries) for field in schema]
                stream.write_batch(pa.RecordBatch.from_arrays(arrays, schema=schema))
        size_bytes = file.stat().st_size
        self._written[row_type.table] = FileChecksum(size_bytes, checksum(file, size_bytes))

    def write_manifest(self, manifest: TraceManifest) -> None:
        final = msgspec.structs.replace(manifest, tables=self._written)
        text = pretty_json(final)
        if len(text) > MAX_MANIFEST_BYTES:
            raise InputError("these traces have too many processes for one run; give fewer ranks")
        with self._create(self._path / MANIFEST_FILE) as sink:
            sink.write(text)

    def _create(self, file: Path) -> BinaryIO:
        # Exclusive, so that only files of our own are ever listed for removal.
        sink = file.open("xb")
        self.created.append(file)
        return sink


@contextmanager
def writing_trace_run(path: Path) -> Iterator[TraceWriter]:
    """After any failure, the files and directories that were created here are removed."""
    check_unused(path)
    new_directories = list(takewhile(lambda each: not each.exists(), [path, *path.parents]))
    writer = TraceWriter(path)
    try:
        with creating_run(path):
            yield writer
    except BaseException:
        for file in writer.created:
            with suppress(OSError):
                file.unlink()
        for directory in new_directories:
            with suppress(OSError):
                directory.rmdir()
        raise


def _stored_type(field: pa.Field) -> pa.DataType:
    return field.type.index_type if pa.types.is_dictionary(field.type) else field.type


def _array(field: pa.Field, values: NDArray[Any], dictionaries: dict[str, pa.Array]) -> pa.Array:
    kind = _stored_type(field)
    data = pa.py_buffer(np.ascontiguousarray(values, str(kind)))
    array = pa.Array.from_buffers(kind, len(values), [None, data])
    if field.name in dictionaries:
        return pa.DictionaryArray.from_arrays(array, dictionaries[field.name], safe=False)
    return array
