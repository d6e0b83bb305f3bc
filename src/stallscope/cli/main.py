"""The `stallscope` command. Commands import what they need, so that --help is quick."""

import gc
import sys
from io import TextIOWrapper
from typing import Annotated, cast

import typer

import stallscope
from stallscope.cli.compare import compare, experiment
from stallscope.cli.files import explain, roofline, storage, trace
from stallscope.cli.help_format import App
from stallscope.cli.history import history
from stallscope.cli.lab import demo, lab
from stallscope.cli.predict import predict
from stallscope.cli.regression import bisect, gate
from stallscope.cli.runs import export, report, schema
from stallscope.cli.servers import bench, diagnose, doctor, watch
from stallscope.cli.signals import end_cleanly_on_signals
from stallscope.cli.tune import tune

app = App()
for command in (
    *(diagnose, watch, history, explain, compare, experiment, bisect, gate, bench, predict),
    *(roofline, trace, storage, report, export, schema, demo, doctor),
):
    app.command()(command)
app.add_typer(tune, name="tune")
app.add_typer(lab, name="lab")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"stallscope {stallscope.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Says where a slow LLM server's time went, why, and what a fix would gain.

    Begin with `diagnose`. Each result names the command to run next.
    """


def main() -> None:
    end_cleanly_on_signals()
    # Full collections would slow the start, and stall the load for tens of milliseconds.
    gc.set_threshold(50_000)
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    app(prog_name="stallscope")
