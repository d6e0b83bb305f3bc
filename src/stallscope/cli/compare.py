"""The `compare` and `experiment` commands."""

from pathlib import Path
from typing import Any

import stallscope
from stallscope.cli import options as o
from stallscope.cli import output
from stallscope.cli.commands import argument, option, switch, takes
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
    o.JSON,
    o.DOCUMENTS_OUT,
    o.NO_HTML,
)
def compare(json: bool, markdown: bool, fail_on: str | None = None, **given: Any) -> None:
    """Say whether B is faster than A, how sure that is, and what else differs."""
    if (gate := fail_on and fail_on.lower()) not in (None, *_GATES):
        raise InputError(f"--fail-on takes {' or '.join(_GATES)}")
    result = stallscope.compare(**given)
    output.print_result(result, json, markdown)
    if gate and result.failures[1].failing:
        output.fail("B's requests fail", output.GATE_FAILED)
    if gate and result.regression:
        output.fail("B is a regression", output.GATE_FAILED)
    verdicts = {result.verdict, *(stage.verdict for stage in result.stages)}
    if gate == "inconclusive" and gate in verdicts:
        output.fail("a regression is not ruled out", output.GATE_FAILED)


@takes(
    argument("plan", Path, "PLAN.toml", "See docs/experiments.md."),
    o.launch("In place of the plan's."),
    switch("--dry-run", "Check the plan, and show its schedule and length."),
    *o.CREDENTIALS,
    o.MARKDOWN,
    o.JSON,
    o.out("A new directory, or this plan's, to resume it."),
    o.NO_HTML,
)
def experiment(plan: Path, dry_run: bool, json: bool, markdown: bool, **given: Any) -> None:
    """Start each variant of a plan in turn, check it, measure it, and judge the hypothesis."""
    if dry_run:
        output.print_result(stallscope.dry_run(plan, launch=given.get("launch")), json, markdown)
        return
    result = stallscope.experiment(plan, announce=output.tell, **given)
    output.print_result(result, json, markdown)
    if result.error:
        output.fail(result.error, output.SERVER_FAILED)
