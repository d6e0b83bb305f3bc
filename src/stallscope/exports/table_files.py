"""A table as the bytes of a CSV or a Parquet file."""

import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from stallscope.report.plain import printable

_BATCH_ROWS = 2**16
# What a spreadsheet would take for a formula. Some also know these signs in their wide forms.
_FORMULA = re.compile(r"\s*[-+=@\uff0d\uff0b\uff1d\uff20]")


def csv_pieces(table: pa.Table) -> Iterator[bytes]:
    for start in range(0, max(table.num_rows, 1), _BATCH_ROWS):
        part, sink = table.slice(start, _BATCH_ROWS), pa.BufferOutputStream()
        escaped = pa.table(list(map(_escaped_column, part.columns)), names=part.column_names)
        pyarrow.csv.write_csv(escaped, sink, pyarrow.csv.WriteOptions(include_header=start == 0))
        yield sink.getvalue().to_pybytes()


def parquet_pieces(table: pa.Table) -> Iterator[bytes]:
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink, compression="zstd")
    yield sink.getvalue().to_pybytes()


def _escaped_column(column: pa.ChunkedArray) -> pa.Array:
    """Only text is touched, so a negative number stays a number."""
    if pa.types.is_timestamp(column.type):
        # Writing a zone needs a database that Windows lacks. The times stay UTC.
        return column.cast(pa.timestamp(column.type.unit))
    if not (pa.types.is_string(column.type) or pa.types.is_dictionary(column.type)):
        return column
    coded = column.cast(pa.string()).combine_chunks().dictionary_encode()
    texts = pa.array(map(_escape_formula, coded.dictionary.to_pylist()), pa.string())
    return texts.take(coded.indices)


def _escape_formula(text: str) -> str:
    return "'" * bool(_FORMULA.match(text)) + printable(text)
