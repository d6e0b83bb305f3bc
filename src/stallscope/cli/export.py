"""The `export` and `schema` commands."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stallscope.cli import options as o
from stallscope.errors import InputError

_FORMAT = "perfetto, csv, parquet, markdown, vllm (as `vllm bench serve`) or otlp (request spans)."
_OUT = "A file, or - for stdout. For csv and parquet, a new or empty directory."
_ENDPOINT = "Send the spans to this OTLP/HTTP receiver, such as http://127.0.0.1:4318."


def export(
    run: Annotated[Path, Argument(metavar="RUN", help="The directory of a run.")],
    form: Annotated[str, Option("--format", "-f", metavar="FORMAT", help=_FORMAT)],
    out: Annotated[
        Path | None, Option(metavar="PATH", help=_OUT, show_default="in RUN/exports")
    ] = None,
    endpoint: Annotated[str | None, Option(metavar="URL", help=_ENDPOINT)] = None,
    header: o.Header = None,
    ca_file: o.CaFile = None,
    as_json: o.Json = False,
) -> None:
    """Write a run for Perfetto, a spreadsheet, a bug report or OpenTelemetry."""
    from stallscope.cli import output
    from stallscope.exports.files import STDOUT
    from stallscope.report.plain import printable
    from stallscope.workflows import exporting

    with output.exit_statuses(as_json, html=False):
        if as_json and out == STDOUT:
            raise InputError("--json and --out - would both write to stdout; choose one")
        headers = o.parse_headers(header or [])
        done = exporting.export(
            run, form, out=out, endpoint=endpoint, headers=headers, ca_file=ca_file
        )
    if as_json:
        output.print_json(done)
        return
    for warning in done.warnings:
        output.tell(f"Warning: {warning}")
    for file in done.files:
        print(printable(file))
    if endpoint:
        print(f"Sent {done.spans_sent:,} spans.")


def schema(
    command: Annotated[
        list[str] | None,
        Argument(metavar="COMMAND", help="Such as diagnose.", show_default="any command"),
    ] = None,
) -> None:
    """Print the JSON Schema of what a command's --json prints."""
    from stallscope.cli import output
    from stallscope.cli.schemas import schema_of

    with output.exit_statuses(False, html=False):
        sys.stdout.buffer.write(schema_of(" ".join(command) if command else None))
