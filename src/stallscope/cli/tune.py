"""The `tune` commands."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import stallscope
from stallscope.cli import options as o
from stallscope.cli.help_format import App, Group
from stallscope.cli.load_options import parse_numbers
from stallscope.errors import InputError

if TYPE_CHECKING:
    from stallscope.tuning.results import Tuning


class _SearchByDefault(Group):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        named = not args or args[0] in (*self.commands, "--help")
        return super().parse_args(ctx, args if named else ["search", *args])


tune = App(
    cls=_SearchByDefault,
    help="Find faster kernels or tiles for a model's experts. `tune MODEL` is `tune search`.",
)

_Launch = Annotated[
    list[str] | None,
    Argument(
        metavar="-- SERVER COMMAND",
        help="Validate the table by starting this server with and without it.",
        show_default=False,
    ),
]
_Url = Annotated[
    str | None,
    Option("--url", metavar="URL", help="Where that server answers.", show_default="its --port"),
]
_Repeats = Annotated[int, Option(metavar="N", help="Its starts with the table, and without.")]
_Out = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="A new directory, or that of the same command to go on with.",
        show_default="under ./stallscope-runs",
    ),
]


@tune.command()
def search(
    source: Annotated[
        str, Argument(metavar="MODEL|RUN", help="A folder, a hub name, or a run of `diagnose`.")
    ],
    launch: _Launch = None,
    tokens: Annotated[
        str | None,
        Option(metavar="N[,N...]", help="Batch sizes.", show_default="the run's, or 1 to 256"),
    ] = None,
    tensor_parallel: Annotated[
        int | None, Option(metavar="N", help="The GPUs that split each expert.")
    ] = None,
    time_budget: Annotated[float, Option(metavar="S", help="For the search.")] = 240.0,
    keep_layout: Annotated[
        bool, Option("--keep-layout", help="Take no GPU memory for a second layout of the scales.")
    ] = False,
    python: Annotated[
        str | None, Option(metavar="FILE", help="The Python that has vLLM, if it is not found.")
    ] = None,
    ray: o.Ray = None,
    workers: Annotated[
        int | None,
        Option(metavar="N", help="GPUs to use, with --ray.", show_default="all that are free"),
    ] = None,
    url: _Url = None,
    repeats: _Repeats = 2,
    ready_timeout: o.ReadyTimeout = None,
    api_key_env: o.ApiKeyEnv = None,
    as_json: o.Json = False,
    out: _Out = None,
    no_html: o.NoHtml = False,
) -> None:
    """Time tiles and kernels for the experts on this GPU, and write a table of those that win."""
    from stallscope.cli import output

    with output.exit_statuses(as_json, html=not no_html):
        o.check_after_dashes(launch or [])
        result = stallscope.tune(
            source,
            tokens=parse_numbers("tokens", tokens, int),
            tensor_parallel=tensor_parallel,
            time_budget=time_budget,
            keep_layout=keep_layout,
            python=python,
            ray=ray,
            workers=workers,
            launch=launch,
            url=url,
            repeats=repeats,
            ready_timeout=ready_timeout,
            api_key=o.read_api_key(api_key_env),
            out=out,
            html=not no_html,
            announce=output.tell,
        )
    _finish(result, as_json)


@tune.command()
def table(
    sweep: Annotated[
        Path, Argument(metavar="SWEEP.csv", help="Columns for tokens, each knob, and ms.")
    ],
    ignore: Annotated[
        str | None,
        Option(metavar="COLUMN[,COLUMN...]", help="Further columns that are not knobs."),
    ] = None,
    as_json: o.Json = False,
    out: o.DocumentsOut = None,
    no_html: o.NoHtml = False,
) -> None:
    """Turn a sweep into the fewest ranges that stay within 3% of the best. It needs no GPU."""
    from stallscope.cli import output

    with output.exit_statuses(as_json, html=False):
        result = stallscope.tune_table(
            sweep, ignore=ignore.split(",") if ignore else (), out=out, html=not no_html
        )
    _finish(result, as_json)


@tune.command()
def validate(
    table: Annotated[Path, Argument(metavar="TABLE", help="A table.json, or the run with one.")],
    launch: _Launch = None,
    url: _Url = None,
    repeats: _Repeats = 2,
    ready_timeout: o.ReadyTimeout = None,
    api_key_env: o.ApiKeyEnv = None,
    as_json: o.Json = False,
    out: _Out = None,
    no_html: o.NoHtml = False,
) -> None:
    """Start a server with and without a table, and cut the table back to what holds."""
    from stallscope.cli import output

    with output.exit_statuses(as_json, html=not no_html):
        o.check_after_dashes(launch or [])
        if not launch:
            raise InputError("give the server's command after --")
        result = stallscope.validate_table(
            table,
            launch,
            url=url,
            repeats=repeats,
            ready_timeout=ready_timeout,
            api_key=o.read_api_key(api_key_env),
            out=out,
            html=not no_html,
            announce=output.tell,
        )
    _finish(result, as_json)


def _finish(result: Tuning, as_json: bool) -> None:
    from stallscope.cli import output

    output.print_result(result, as_json)
    if result.validation and result.validation.error:
        output.fail(result.validation.error, output.SERVER_FAILED)
