"""A result as flat tables. Their columns follow from its types, so an empty one has them too."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa
from msgspec import inspect

from stallscope.diagnosis.watch.history import History
from stallscope.signals.latency import ClassResult, StageResult

_Path = tuple[str, ...]

_PLAIN: dict[type, pa.DataType] = {
    inspect.BoolType: pa.bool_(),
    inspect.IntType: pa.int64(),
    inspect.FloatType: pa.float64(),
    inspect.StrType: pa.string(),
    inspect.EnumType: pa.string(),
    inspect.LiteralType: pa.string(),
}


def result_tables(result: msgspec.Struct) -> dict[str, pa.Table]:
    """`summary` has the single values, and each list of records is a table named as its key."""
    kind = inspect.type_info(type(result))
    assert isinstance(kind, inspect.StructType)
    single = {path: plain for path, plain in _columns(kind) if plain and len(path) <= 2}
    tables = {"summary": _table([result], single)}
    for field in kind.fields:
        item = getattr(field.type, "item_type", None)
        if isinstance(item, inspect.StructType):
            rows = getattr(result, field.name)
            is_stages = item.cls is StageResult
            tables |= stage_tables(rows) if is_stages else {field.name: flat(rows, item.cls)}
    return tables


def stage_tables(stages: Sequence[StageResult]) -> dict[str, pa.Table]:
    numbered = list(enumerate(stages))
    classes = [(number, part) for number, stage in numbered for part in stage.classes]

    def table(rows: Sequence[tuple[int, msgspec.Struct]], kind: type) -> pa.Table:
        stage = pa.array([number for number, _ in rows], pa.int64())
        return flat([row for _, row in rows], kind).add_column(0, "stage", stage)

    tables = {"stages": table(numbered, StageResult).drop_columns("classes")}
    return tables | ({"classes": table(classes, ClassResult)} if classes else {})


def history_table(history: History) -> pa.Table:
    rows = [
        {"start_s": number * history.bin_s, "series": name, "seconds": seconds}
        for name, values in history.series.items()
        for number, seconds in enumerate(values)
    ]
    columns = {"start_s": pa.float64(), "series": pa.string(), "seconds": pa.float64()}
    return pa.Table.from_pylist(rows, pa.schema(columns))


def flat(rows: Sequence[msgspec.Struct], kind: type) -> pa.Table:
    """`ttft_ms.p99` becomes the column `ttft_ms_p99`. A list or a mapping becomes JSON text."""
    return _table(rows, dict(_columns(inspect.type_info(kind))))


def _columns(kind: inspect.Type, path: _Path = ()) -> Iterator[tuple[_Path, pa.DataType | None]]:
    if isinstance(kind, inspect.UnionType) and kind.includes_none and len(kind.types) == 2:
        kind = next(part for part in kind.types if not isinstance(part, inspect.NoneType))
    if isinstance(kind, inspect.StructType):
        for field in kind.fields:
            yield from _columns(field.type, (*path, field.name))
    else:
        yield path, _PLAIN.get(type(kind))


def _table(rows: Sequence[msgspec.Struct], columns: dict[_Path, pa.DataType | None]) -> pa.Table:
    documents = msgspec.to_builtins(rows)
    return pa.table(
        {
            "_".join(path): _array([_at(document, path) for document in documents], plain)
            for path, plain in columns.items()
        }
    )


def _at(value: Any, path: _Path) -> Any:
    for key in path:
        value = None if value is None else value[key]
    return value


def _array(values: list[Any], plain: pa.DataType | None) -> pa.Array:
    if plain:
        return pa.array(values, plain)
    texts = [None if value is None else msgspec.json.encode(value) for value in values]
    return pa.array(texts, pa.string())
