"""The `compare` and `experiment` commands."""

from pathlib import Path
from typing import Any

import stallscope
from stallscope.cli import options as o
from stallscope.cli import output
from stallscope.cli.commands import argument, option, switch, takes
from stallscope.cli.output import Failure, Form
from stallscope.errors import InputError

_SIDE = (
    "The baseline: a run, a log, /metrics pages, a trace, or a result or table of `vllm bench "
    "serve`. Give several as a folder or with commas, and - for standard input."
)
_GATES = ("slower", "inconclusive")
_FAIL_ON = "Exit 1 if B fails requests or is slower at any load; or also if not ruled out."


@takes(
    argument("a", Path, "A", _SIDE),
    argument("b", Path, "B", "The same, with the change."),
    option("--a-window", str, "FROM..TO", "Of a watch, such as 10m..1h, -5m.. or ISO times."),
    option("--b-window", str, "FROM..TO", "The same for B, which may be the same watch."),
    option("--metric", str, "NAME", "What the verdict is about.", "e2e_ms, if both have it"),
    option("--margin", float, "PERCENT", "A difference within this is `same`.", default=2.0),
    option(
        "--intended", list[str], "NAME", "A condition that was meant to differ. May be repeated."
    ),
    option("--fail-on", str, "|".join(_GATES), _FAIL_ON, choices=_GATES),
    o.MARKDOWN,
    *o.PRINTED,
    o.DOCUMENTS_OUT,
    o.NO_HTML,
)
def compare(form: Form, fail_on: str | None = None, **given: Any) -> None:
    """Say whether B is faster than A, how surely, and what differs."""
    if (gate := fail_on and fail_on.lower()) not in (None, *_GATES):
        raise InputError(f"--fail-on takes {' or '.join(_GATES)}")
    result = stallscope.compare(**given)
    reason = _why_it_fails(result, gate) if gate else None
    output.print_result(result, form, Failure(reason, output.GATE_FAILED) if reason else None)


def _why_it_fails(result: "stallscope.Comparison", gate: str) -> str | None:
    if result.failures[1].failing:
        return "B's requests fail"
    if result.regression:
        return "B is a regression"
    verdicts = {result.verdict, *(stage.verdict for stage in result.stages)}
    return "a regression is not ruled out" if gate == "inconclusive" and gate in verdicts else None


@takes(
    argument("plan", Path, "PLAN.toml", "See docs/experiments.md."),
    o.launch("In place of the plan's."),
    switch("--dry-run", "Check the plan, and show its schedule and length."),
    *o.CREDENTIALS,
    o.MARKDOWN,
    *o.PRINTED,
    o.out("A new directory, or this plan's, to resume it."),
    o.NO_HTML,
)
def experiment(plan: Path, dry_run: bool, form: Form, **given: Any) -> None:
    """Start, check and measure each variant of a plan, and judge it."""
    if dry_run:
        output.print_result(stallscope.dry_run(plan, launch=given.get("launch")), form)
        return
    result = stallscope.experiment(plan, announce=output.tell, **given)
    output.print_result(result, form, output.server_failure(result.error))
