"""Opens a run, whole or cut short."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from stallscope.errors import InputError
from stallscope.run.catalogue import TABLES
from stallscope.run.manifest import Manifest, Written
from stallscope.run.schema import arrow_schema, file_name
from stallscope.run.stored import (
    Tables,
    check_file,
    conform,
    intact_batches,
    read_manifest,
    reading,
)
from stallscope.run.tables import Row
from stallscope.run.trace_reader import TraceRun, is_trace_run, read_trace_run

__all__ = ["Run", "TraceRun", "is_trace_run", "read_run", "read_trace_run"]


@dataclass(frozen=True)
class Run(Tables):
    """A run in memory. `damaged` names the tables whose files were later cut or changed."""

    manifest: Manifest
    tables: dict[type[Row], pa.Table]
    damaged: tuple[str, ...] = ()


def read_run(path: Path) -> Run:
    if is_trace_run(path):
        raise InputError(
            f"{path} was read from a profiler's trace and has no requests; "
            "open it with `stallscope report`"
        )
    tables, damaged = {}, []
    with reading(path):
        manifest = read_manifest(path, Manifest)
        for row_type in TABLES:
            file = path / file_name(row_type)
            written = manifest.tables.get(row_type.table, Written())
            trusted, whole = check_file(file, written)
            batches = list(intact_batches(file)) if trusted else []
            schema = arrow_schema(row_type)
            tables[row_type] = (
                conform(file, pa.Table.from_batches(batches), row_type, schema)
                if batches
                else schema.empty_table()
            )
            if not whole:
                damaged.append(row_type.table)
    return Run(manifest, tables, tuple(damaged))
