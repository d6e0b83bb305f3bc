"""The commands for a stored run and its JSON: `report`, `export` and `schema`."""

import sys
from inspect import Parameter
from pathlib import Path
from typing import Any

import stallscope
from stallscope.cli import options as o
from stallscope.cli import output
from stallscope.cli.commands import argument, option, takes
from stallscope.cli.output import Form
from stallscope.errors import InputError
from stallscope.report.plain import printable

_RUN = argument("run", Path, "RUN", "The directory of a run.")
_FORMAT = "perfetto, csv, parquet, markdown, vllm (as `vllm bench serve`) or otlp (request spans)."
_OUT = "A file, or - for stdout. For csv and parquet, a new or empty directory."
_ENDPOINT = "Send the spans to this OTLP/HTTP receiver, such as http://127.0.0.1:4318."


@takes(
    _RUN, *o.PRINTED, option("--out", Path, "DIR", "Where to write report.html.", "RUN"), o.NO_HTML
)
def report(form: Form, **given: Any) -> None:
    """Analyse a stored run again."""
    output.print_result(stallscope.analyse(**given), form)


@takes(
    _RUN,
    option("--format -f", str, "FORMAT", _FORMAT, default=Parameter.empty),
    option("--out", Path, "PATH", _OUT, "in RUN/exports"),
    option("--endpoint", str, "URL", _ENDPOINT),
    o.HEADER,
    o.CA_FILE,
    o.JSON,
)
def export(form: Form, **given: Any) -> None:
    """Write a run for Perfetto, a spreadsheet, a bug report or OTLP."""
    from stallscope.exports.files import STDOUT

    if form.json and given.get("out") == STDOUT:
        raise InputError("--json and --out - would both write to stdout; choose one")
    done = stallscope.export(**given)
    if form.json:
        output.print_json(done)
        return
    for warning in done.warnings:
        output.tell(f"Warning: {warning}")
    for file in done.files:
        print(printable(file))
    if "endpoint" in given:
        print(f"Sent {done.spans_sent:,} spans.")


@takes(
    argument(
        "command", list[str] | None, "COMMAND", "Such as diagnose.", show_default="any command"
    )
)
def schema(command: list[str] | None = None) -> None:
    """Print the JSON Schema of what a command's --json prints."""
    from stallscope.cli.schemas import schema_of

    sys.stdout.buffer.write(schema_of(" ".join(command) if command else None))
