"""How a row type is laid out on disk."""

from functools import cache

import msgspec
import pyarrow as pa

from stallscope.run.tables import Int16, Int32, Row

_ARROW_TYPES: dict[object, pa.DataType] = {
    int: pa.int64(),
    Int32: pa.int32(),
    Int16: pa.int16(),
    float: pa.float64(),
    str: pa.string(),
    bool: pa.bool_(),
}


@cache
def arrow_schema(row_type: type[Row]) -> pa.Schema:
    return pa.schema(
        pa.field(field.name, _ARROW_TYPES[field.type], nullable=False)
        for field in msgspec.structs.fields(row_type)
    )


def file_name(row_type: type[Row]) -> str:
    return f"{row_type.table}.arrows"
