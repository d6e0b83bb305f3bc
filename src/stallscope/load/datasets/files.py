"""The rows of a text, JSON or Parquet file, each with its line or row number."""

import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from stallscope.errors import InputError
from stallscope.load.datasets.columns import INPUT_TOKENS, REQUEST, plain_name
from stallscope.load.datasets.numbers import read_count
from stallscope.run.inputs import open_input

MAX_ROW_BYTES = 64 * 2**20
MAX_FILE_BYTES = 2 * 2**30

_JSON_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_AT_BYTE = re.compile(r" \(byte (\d+)\)")
_WRAPPERS = ("data", "rows", "prompts", "requests")
_LOGGED_WRAPPER = "standard_logging_object"
# `decode_lines` takes any white space between values, or none, as `cat *.json` leaves it.
_VALUES, _RAW_VALUES = msgspec.json.Decoder(), msgspec.json.Decoder(msgspec.Raw)

# A line number, or for Parquet a row number, and the row.
Rows = Iterator[tuple[int, object]]


class Page(NamedTuple):
    """Comes before the rows of one page of an API's reply."""

    number: int
    total: int


class BadRow(Exception):
    def __init__(self, number: int, problem: str) -> None:
        super().__init__(problem)
        self.number = number


def text_lines(file: Path) -> Iterator[str]:
    """Every line, with its end."""
    with open_input(file, MAX_FILE_BYTES) as opened, opened.text() as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_BYTES + 1), ""), 1):
            if len(line) > MAX_ROW_BYTES:
                raise BadRow(number, "it is over the limit of 64 MiB")
            if "\0" in line or (not line.isascii() and _NOT_TEXT.search(line)):
                raise BadRow(number, "it is not UTF-8 text; extract the file, or save it as UTF-8")
            yield line


def text_rows(file: Path) -> Rows:
    return ((n, line.strip()) for n, line in enumerate(text_lines(file), 1) if line.strip())


def json_lines_rows(file: Path) -> Rows:
    for number, line in enumerate(text_lines(file), 1):
        if line.strip():
            yield from _decode_rows(line, number)


def json_rows(file: Path) -> Rows:
    """Documents, each of which is a list of rows, an object around such a list, or one row."""
    with open_input(file, MAX_FILE_BYTES) as opened:
        data, first = opened.map_all()
    start, line = first, 1
    try:
        for document in _RAW_VALUES.decode_lines(memoryview(data)[first:]):
            page, pieces = _pieces(document)
            if page:
                yield line, page
            for piece in map(bytes, pieces):
                at = data.find(piece, start)
                line += data[start:at].count(b"\n")
                if len(piece) > MAX_ROW_BYTES:
                    raise BadRow(line, "it is over the limit of 64 MiB")
                yield from _decode_rows(piece, line)
                line, start = line + piece.count(b"\n"), at + len(piece)
    except _JSON_ERRORS as error:
        found = _AT_BYTE.search(str(error))
        at = first + int(found[1]) if found else len(data)
        raise BadRow(data[:at].rstrip().count(b"\n") + 1, _not_json(error, data, first)) from error


def _pieces(document: msgspec.Raw) -> tuple[Page | None, list[msgspec.Raw]]:
    top: list[msgspec.Raw] | dict[str, msgspec.Raw]
    top = msgspec.json.decode(document, type=list[msgspec.Raw] | dict[str, msgspec.Raw])
    if isinstance(top, list):
        return None, top
    # A database's client names the list after its table or query.
    only = [name for name in top if len(top) == 1 and plain_name(name) not in REQUEST]
    for name in (*_WRAPPERS, *only):
        if name in top and memoryview(top[name])[0] == ord("["):
            paging = {key: _VALUES.decode(top[key]) for key in top.keys() & {"page", "total_pages"}}
            return _page(paging), msgspec.json.decode(top[name], type=list[msgspec.Raw])
    return None, [document]


def _decode_rows(piece: bytes | str, line: int) -> Rows:
    try:
        rows = [row for value in _VALUES.decode_lines(piece) for row in _unwrapped(value)]
    except _JSON_ERRORS as error:
        raise BadRow(
            line, _not_json(error, piece.encode() if isinstance(piece, str) else piece)
        ) from error
    return ((line, row) for row in rows)


def _unwrapped(value: object) -> list[Any]:
    """Where a row is expected, there may be a page or a batch of a trace's rows."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) and _is_trace(value) else [value]
    if isinstance(logged := value.get(_LOGGED_WRAPPER), dict):
        return [logged]
    if not REQUEST.isdisjoint(map(plain_name, value)):
        return [value]
    if (page := _page(value)) and isinstance(value.get("data"), list):
        return [page, *value["data"]]
    return next((v for v in value.values() if isinstance(v, list) and _is_trace(v)), [value])


def _is_trace(rows: list[Any]) -> bool:
    names = set(map(plain_name, rows[0])) if rows and isinstance(rows[0], dict) else set()
    return not names.isdisjoint(INPUT_TOKENS) and names.isdisjoint(("role", "from"))


def _page(reply: dict[str, Any]) -> Page | None:
    try:
        return Page(*(read_count(name, reply[name]) for name in ("page", "total_pages")))
    except (KeyError, InputError):
        return None


def _not_json(error: Exception, data: bytes | mmap.mmap, first: int = 0) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8 text; save the file as UTF-8"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    found = _AT_BYTE.search(str(error))
    near = data[(at := first + int(found[1])) : at + 12].decode(errors="replace") if found else ""
    return f"it is not valid JSON ({_AT_BYTE.sub('', str(error))})" + f" at {near!r}" * bool(near)


def parquet_rows(file: Path) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = unpacked_bytes = 0
    try:
        for batch in pq.ParquetFile(file).iter_batches(batch_size=256):
            if (unpacked_bytes := unpacked_bytes + batch.nbytes) > MAX_FILE_BYTES:
                raise InputError(f"{file} decompresses to over the limit of 2 GiB")
            for row in batch.to_pylist():
                number += 1
                yield number, _without_nulls(row)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{file} is not a readable Parquet file: {error}") from error


def _without_nulls(value: object) -> object:
    """Parquet gives every row the fields of all the others."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
