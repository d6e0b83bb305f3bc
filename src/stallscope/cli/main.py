"""The `stallscope` command. Commands import what they need, so that --help is quick."""

import gc
import sys
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, cast

import typer

import stallscope
from stallscope.cli import options as o
from stallscope.cli.compare import compare, experiment
from stallscope.cli.doctor import doctor
from stallscope.cli.explain import explain
from stallscope.cli.export import export, schema
from stallscope.cli.help_format import App
from stallscope.cli.lab import lab
from stallscope.cli.load import load_command
from stallscope.cli.roofline import roofline
from stallscope.cli.signals import end_cleanly_on_signals
from stallscope.cli.storage import storage
from stallscope.cli.trace import trace
from stallscope.cli.tune import tune
from stallscope.cli.watch import watch

app = App()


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
    """Says where a slow LLM server's time went, why, and what a fix would gain."""


app.command(
    "diagnose",
    help="Load a server, watch it, and say where the time went and what a fix would gain.",
)(load_command("diagnose"))

app.command(
    "bench",
    help="Load a server and measure its latency and throughput.",
)(load_command("bench"))

app.command()(watch)
app.command()(doctor)
app.command()(explain)


@app.command()
def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The directory of a run.")],
    as_json: o.Json = False,
    out: o.PageOut = None,
    no_html: o.NoHtml = False,
) -> None:
    """Analyse a stored run again."""
    from stallscope.cli import output

    with output.exit_statuses(as_json, html=not no_html):
        output.print_result(stallscope.analyse(run, out=out, html=not no_html), as_json)


app.command()(export)
app.command()(compare)
app.command()(experiment)
app.command()(trace)
app.command()(roofline)
app.command()(storage)
app.command()(schema)
app.add_typer(tune, name="tune")
app.add_typer(lab, name="lab")


@app.command()
def demo(as_json: o.Json = False, out: o.Out = None, no_html: o.NoHtml = False) -> None:
    """Start a real llama.cpp server, slow it down, and check the predicted gain."""
    from stallscope.cli import output
    from stallscope.lab.demo import run_demo, summarise

    with output.exit_statuses(as_json, html=not no_html):
        present = partial(output.present_step, as_json=as_json)
        result = run_demo(out, html=not no_html, announce=output.announce, present=present)
    if as_json:
        output.print_json(result)
    else:
        print(summarise(result))


def main() -> None:
    end_cleanly_on_signals()
    # Full collections would slow the start, and stall the load for tens of milliseconds.
    gc.set_threshold(50_000)
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    app(prog_name="stallscope")
