"""The Python API of `export`."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import msgspec
import pyarrow as pa

from stallscope.errors import InputError
from stallscope.exports import collector, table_files
from stallscope.exports.files import EXPORTS_DIRECTORY, STDOUT, check_target, gzipped, write_files
from stallscope.load.options import PathLike
from stallscope.run.writer import check_unused
from stallscope.workflows.exportable import Exportable, open_run
from stallscope.workflows.pages import run_name

# What each format is written to by default.
_NAMES = {
    "perfetto": "trace.json.gz",
    "csv": "csv",
    "parquet": "parquet",
    "markdown": "summary.md",
    "vllm": "bench-serve.json",
    "otlp": "spans.json",
}
_FILE_WRITERS: dict[str, Callable[[Exportable], Iterable[bytes]]] = {
    "perfetto": lambda run: run.trace(),
    "markdown": lambda run: [run.summary().encode()],
    "vllm": lambda run: run.bench_results(),
    "otlp": lambda run: (batch.body + b"\n" for batch in run.spans()),
}
_TABLE_WRITERS = {"csv": table_files.csv_pieces, "parquet": table_files.parquet_pieces}


class Export(msgspec.Struct, frozen=True):
    """The `files` that were written, or the spans that a receiver took."""

    run: str
    format: str
    files: tuple[str, ...]
    spans_sent: int
    warnings: tuple[str, ...]


def tables(run: PathLike) -> dict[str, pa.Table]:
    """A stored run and its analysis as Arrow tables. Those named `raw_...` are as recorded."""
    return open_run(Path(run)).tables()


def export(
    run: PathLike,
    format: str,
    *,
    out: PathLike | None = None,
    endpoint: str | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: PathLike | None = None,
) -> Export:
    """Write a stored run as `perfetto`, `csv`, `parquet`, `markdown`, `vllm` or `otlp`.

    `out` is by default in the run's `exports`. With an `endpoint`, spans are sent there instead.
    """
    if format not in _NAMES:
        raise InputError(f"there is no format {format!r}; choose from {', '.join(_NAMES)}")
    if endpoint is None and (headers or ca_file):
        raise InputError("--header and --ca-file need --endpoint")
    if endpoint is not None and (format != "otlp" or out is not None):
        raise InputError("--endpoint goes with --format otlp, and takes the place of --out")
    opened, files, sent = open_run(Path(run)), [], 0
    if endpoint is None:
        files = _write(opened, format, None if out is None else Path(out))
    else:
        address = collector.parse_endpoint(
            endpoint, headers, os.fspath(ca_file) if ca_file else None
        )
        sent = collector.send(opened.spans(), address)
    names = tuple(run_name(file) for file in files if file != STDOUT)
    return Export(run_name(opened.path), format, names, sent, tuple(opened.warnings))


def _write(opened: Exportable, format: str, out: Path | None) -> list[Path]:
    target = out or opened.path / EXPORTS_DIRECTORY / _NAMES[format]
    contents: dict[Path, Iterable[bytes]]
    if encode := _TABLE_WRITERS.get(format):
        if out == STDOUT:
            raise InputError(f"{format} is a file for each table; give --out a directory")
        if out:
            check_unused(out)
        contents = {target / f"{n}.{format}": encode(t) for n, t in opened.tables().items()}
    else:
        if target != STDOUT:
            check_target(target)
        pieces = _FILE_WRITERS[format](opened)
        contents = {target: gzipped(pieces) if target.suffix == ".gz" else pieces}
    opened.warnings += write_files(contents, keep_old=out is None)
    return list(contents)
