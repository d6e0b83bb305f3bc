"""The `tune` commands."""

from pathlib import Path
from typing import Any

import stallscope
from stallscope.cli import options as o
from stallscope.cli import output
from stallscope.cli.commands import argument, option, parse_numbers, switch, takes
from stallscope.cli.help_format import App, Group
from stallscope.cli.output import Form
from stallscope.errors import InputError


class _SearchByDefault(Group):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        named = not args or args[0] in (*self.commands, "--help")
        return super().parse_args(ctx, args if named else ["search", *args])


tune = App(
    cls=_SearchByDefault,
    help="Find faster kernels or tiles for a model's experts.\n\n`tune MODEL` is `tune search`.",
)
_VALIDATION = (
    o.launch("Validate the table by starting this server with and without it."),
    option("--url", str, "URL", "Where that server answers.", "its --port"),
    option("--repeats", int, "N", "Its starts with the table, and without.", default=2),
    option("--backends", str, "NAME,...", "vLLM's others to try: marlin, TRITON_ATTN, or all."),
    o.READY_TIMEOUT,
    o.API_KEY_ENV,
)
_RUN = (*o.PRINTED, o.out("A new directory, or that of the same command to go on with."), o.NO_HTML)


@tune.command()
@takes(
    argument("source", str, "MODEL|RUN", "A folder, a hub name, or a run of `diagnose`."),
    option("--tokens", str, "N[,N...]", "Batch sizes.", "the run's, or 1 to 256"),
    option("--tensor-parallel", int, "N", "The GPUs that split each expert."),
    option("--time-budget", float, "S", "For the search.", default=240.0),
    switch("--keep-layout", "Take no GPU memory for a second layout of the scales."),
    option("--python", str, "FILE", "The Python that has vLLM, if it is not found."),
    o.RAY,
    option("--workers", int, "N", "GPUs to use, with --ray.", "all that are free"),
    *_VALIDATION,
    *_RUN,
)
def search(form: Form, tokens: str | None = None, **given: Any) -> None:
    """Time tiles and kernels for the experts on this GPU, and write a table of those that win."""
    sizes = None if tokens is None else parse_numbers("--tokens", tokens, int)
    _finish(stallscope.tune(tokens=sizes, **_arguments(**given)), form)


@tune.command()
@takes(
    argument("sweep", Path, "SWEEP.csv", "Columns for tokens, each knob, and ms."),
    option("--ignore", str, "COLUMN[,COLUMN...]", "Further columns that are not knobs."),
    *o.PRINTED,
    o.DOCUMENTS_OUT,
    o.NO_HTML,
)
def table(form: Form, ignore: str = "", **given: Any) -> None:
    """Turn a sweep into the fewest ranges that stay within 3% of the best. It needs no GPU."""
    _finish(stallscope.tune_table(ignore=ignore.split(",") if ignore else (), **given), form)


@tune.command()
@takes(argument("table", Path, "TABLE", "A table.json, or the run with one."), *_VALIDATION, *_RUN)
def validate(form: Form, **given: Any) -> None:
    """Start a server with and without a table, and cut the table back to what holds."""
    if "launch" not in given:
        raise InputError("give the server's command after --")
    _finish(stallscope.validate_table(**_arguments(**given)), form)


def _arguments(backends: str = "", **given: Any) -> dict[str, Any]:
    return given | {"backends": backends.split(",") if backends else (), "announce": output.tell}


def _finish(result: "stallscope.Tuning", form: Form) -> None:
    error = result.validation.error if result.validation else None
    output.print_result(result, form, output.server_failure(error))
