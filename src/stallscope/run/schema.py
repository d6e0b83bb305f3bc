"""How a row type is laid out on disk."""

from functools import cache

import msgspec
import pyarrow as pa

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
def trace_schema(row_type: type[Row]) -> pa.Schema:
    """A trace's names are all known before it is written, so each is stored once."""
    coded = pa.dictionary(pa.int32(), pa.string())
    return pa.schema(
        field.with_type(coded) if field.type == pa.string() else field
        for field in arrow_schema(row_type)
    )


def file_name(row_type: type[Row]) -> str:
    return f"{row_type.table}.arrows"
