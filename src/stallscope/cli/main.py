"""The `stallscope` command. Commands import what they need, so that --help is quick."""

import gc
import inspect
import signal
import sys
from collections.abc import Callable
from functools import partial
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any, cast

import typer

import stallscope
from stallscope.cli import load_options
from stallscope.cli import options as o
from stallscope.cli.roofline import roofline
from stallscope.cli.trace import trace

_DIAGNOSE_ONLY = (
    "launch",
    "pid",
    "ready_timeout",
    "deep",
    "kernels",
    "dcgm",
    "profile",
    "profile_dir",
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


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


def _load_command(name: str) -> Callable[..., None]:
    """`bench` and `diagnose` take the same options, but for those about the server's inside."""

    def command(
        url: o.Url,
        launch: o.Command = None,
        api_key_env: o.ApiKeyEnv = None,
        header: o.Header = None,
        ca_file: o.CaFile = None,
        pid: o.Pid = None,
        ready_timeout: o.ReadyTimeout = None,
        deep: o.Deep = False,
        kernels: o.Kernels = None,
        dcgm: o.Dcgm = None,
        profile: o.Profile = False,
        profile_dir: o.ProfileDir = None,
        as_json: o.Json = False,
        out: o.Out = None,
        no_html: o.NoHtml = False,
        **load: Any,
    ) -> None:
        from stallscope.cli import output

        diagnose = partial(
            stallscope.diagnose,
            pid=pid,
            launch=launch or None,
            ready_timeout=ready_timeout,
            deep=deep,
            kernels=kernels,
            dcgm=dcgm,
            profile=profile,
            profile_dir=profile_dir,
        )
        opening = "Starting the server" if launch else "Contacting the server"
        with (
            output.exit_statuses(as_json, html=not no_html),
            output.progress_line(opening) as progress,
        ):
            o.check_after_dashes(launch or [])
            result = (stallscope.bench if name == "bench" else diagnose)(
                url,
                load_options.make_load(load),
                out=out,
                html=not no_html,
                api_key=o.read_api_key(api_key_env),
                headers=o.parse_headers(header or []),
                ca_file=ca_file,
                progress=progress,
            )
        output.finish_recording(result, as_json)

    signature = inspect.signature(command)
    dropped = ("load", *(_DIAGNOSE_ONLY if name == "bench" else ()))
    url, *own = (p for p in signature.parameters.values() if p.name not in dropped)
    own = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own]
    parameters = [url, *load_options.parameters(), *own]
    cast(Any, command).__signature__ = signature.replace(parameters=parameters)
    return command


app.command(
    "diagnose",
    help="Load a server, watch it, and say where the time went and what a fix would gain.",
    epilog="Example: stallscope diagnose http://127.0.0.1:8000 --concurrency 8 -- vllm serve MODEL",
)(_load_command("diagnose"))

app.command(
    "bench",
    help="Load a server and measure its latency and throughput.",
    epilog="Example: stallscope bench http://127.0.0.1:8000 --concurrency 1,4,16 --requests 64",
)(_load_command("bench"))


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


app.command(epilog="Example: stallscope trace traces/ --what-if faster:attention=2")(trace)
app.command(epilog="Example: stallscope roofline Qwen/Qwen3-8B --device H200 --batch 8")(roofline)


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
    # A plain `kill` ends a recording as cleanly as Ctrl-C does, also in a background job, which
    # starts with Ctrl-C ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    # Full collections would slow the start, and stall the load for tens of milliseconds.
    gc.set_threshold(50_000)
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    app(prog_name="stallscope")
