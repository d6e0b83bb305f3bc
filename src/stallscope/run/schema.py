"""How a row type is laid out on disk."""

from array import array
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stallscope.run.tables import Int16, Int32, Name, Row

_ARROW_TYPES: dict[object, pa.DataType] = {
    int: pa.int64(),
    Int32: pa.int32(),
    Int16: pa.int16(),
    float: pa.float64(),
    str: pa.string(),
    Name: pa.string(),
    bool: pa.bool_(),
}


@cache
def arrow_schema(row_type: type[Row]) -> pa.Schema:
    return pa.schema(
        pa.field(field.name, _ARROW_TYPES[field.type], nullable=False)
        for field in msgspec.structs.fields(row_type)
    )


@cache
def empty_table(row_type: type[Row]) -> pa.Table:
    return arrow_schema(row_type).empty_table()


def record_batch(row_type: type[Row], rows: Sequence[Row]) -> pa.RecordBatch:
    schema = arrow_schema(row_type)
    return pa.record_batch([list(map(attrgetter(n), rows)) for n in schema.names], schema=schema)


@cache
def trace_schema(row_type: type[Row]) -> pa.Schema:
    """Text is dictionary-encoded, since all of a trace's names are known before it is written."""
    coded = pa.dictionary(pa.int32(), pa.string())
    return pa.schema(
        field.with_type(coded) if field.type == pa.string() else field
        for field in arrow_schema(row_type)
    )


def text_array(texts: Sequence[str]) -> pa.Array:
    """`pa.array` would import pandas where that is installed, and that is slow."""
    encoded = [text.encode() for text in texts]
    offsets = array("i", accumulate(map(len, encoded), initial=0))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def numbers_of(values: pa.Array) -> NDArray[Any]:
    """A read-only view of integers or floats. `to_numpy` would import pandas too."""
    kind = np.dtype("float32" if values.type == pa.float32() else str(values.type))
    data = values.buffers()[1] or b""
    numbers = np.frombuffer(data, kind, len(values), values.offset * kind.itemsize)
    numbers.flags.writeable = False
    return numbers


def file_name(row_type: type[Row]) -> str:
    return f"{row_type.table}.arrows"
