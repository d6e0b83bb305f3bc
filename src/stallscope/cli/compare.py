"""The `compare` and `experiment` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import stallscope
from stallscope.cli import options as o
from stallscope.errors import InputError

_GATES = ("slower", "inconclusive")

_Markdown = Annotated[bool, Option("--markdown", help="Print Markdown, for a pull request.")]


def compare(
    a: Annotated[Path, Argument(metavar="A", help="A run, or a directory of runs: the baseline.")],
    b: Annotated[Path, Argument(metavar="B", help="The same, with the change.")],
    metric: Annotated[str, Option(metavar="NAME", help="What the verdict is about.")] = "e2e_ms",
    margin: Annotated[
        float, Option(metavar="PERCENT", help="A difference within this is `same`.")
    ] = 2.0,
    intended: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A condition that was meant to differ. May be repeated."),
    ] = None,
    fail_on: Annotated[
        str | None,
        Option(
            metavar="slower|inconclusive",
            autocompletion=o.completing(*_GATES),
            help="Exit 1 if B fails requests or is slower at any load; or also if not ruled out.",
        ),
    ] = None,
    as_markdown: _Markdown = False,
    as_json: o.Json = False,
    out: o.DocumentsOut = None,
    no_html: o.NoHtml = False,
) -> None:
    """Say whether B is faster than A, how sure that is, and what else differs."""
    from stallscope.cli import output

    with output.exit_statuses(as_json, html=False):
        _check_format(as_json, as_markdown)
        if (gate := fail_on and fail_on.lower()) not in (None, *_GATES):
            raise InputError(f"--fail-on takes {' or '.join(_GATES)}")
        result = stallscope.compare(
            a, b, metric=metric, margin=margin, intended=intended or (), out=out, html=not no_html
        )
    output.print_result(result, as_json, as_markdown)
    if gate and result.failures[1].failing:
        output.fail("B's requests fail", output.GATE_FAILED)
    if gate and result.regression:
        output.fail("B is a regression", output.GATE_FAILED)
    verdicts = {result.verdict, *(stage.verdict for stage in result.stages)}
    if gate == "inconclusive" and gate in verdicts:
        output.fail("a regression is not ruled out", output.GATE_FAILED)


def experiment(
    plan: Annotated[Path, Argument(metavar="PLAN.toml", help="See docs/experiments.md.")],
    launch: Annotated[
        list[str] | None,
        Argument(metavar="-- SERVER COMMAND", help="In place of the plan's.", show_default=False),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the plan, and show its schedule and length.")
    ] = False,
    api_key_env: o.ApiKeyEnv = None,
    header: o.Header = None,
    ca_file: o.CaFile = None,
    as_markdown: _Markdown = False,
    as_json: o.Json = False,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="A new directory, or this plan's, to resume it.",
            show_default="under ./stallscope-runs",
        ),
    ] = None,
    no_html: o.NoHtml = False,
) -> None:
    """Start each variant of a plan in turn, check it, measure it, and judge the hypothesis."""
    from stallscope.cli import output

    with output.exit_statuses(as_json, html=not no_html):
        _check_format(as_json, as_markdown)
        o.check_after_dashes(launch or [])
        if dry_run:
            output.print_result(stallscope.dry_run(plan, launch=launch), as_json, as_markdown)
            return
        result = stallscope.experiment(
            plan,
            launch=launch,
            out=out,
            html=not no_html,
            api_key=o.read_api_key(api_key_env),
            headers=o.parse_headers(header or []),
            ca_file=ca_file,
            announce=output.tell,
        )
    output.print_result(result, as_json, as_markdown)
    if result.error:
        output.fail(result.error, output.SERVER_FAILED)


def _check_format(as_json: bool, as_markdown: bool) -> None:
    if as_json and as_markdown:
        raise InputError("choose --json or --markdown; --out DIR writes the Markdown too")
