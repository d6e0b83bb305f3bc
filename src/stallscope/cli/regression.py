"""The `bisect` and `gate` commands."""

from typing import Any

from typer import Exit

import stallscope
from stallscope.cli import options as o
from stallscope.cli import output
from stallscope.cli.commands import argument, option, takes
from stallscope.cli.load_options import LOAD, pop_load
from stallscope.cli.output import Form
from stallscope.errors import InputError

_READY_TIMEOUT = option("--ready-timeout", float, "S", "How long a start may take.", "1800")
_STATUSES = {"pass": 0, "no-start": output.UNTESTABLE}


@takes(
    argument("url", str, "URL", "Where each server will listen."),
    option("--bad", str, "'COMMAND'", "Starts the slow server."),
    option("--good", str, "'COMMAND'", "Starts the fast one.", "the engine's defaults"),
    option("--over", str, "A,B,C...", "Values for {} in --bad, from the good one to the bad."),
    o.METRIC,
    _READY_TIMEOUT,
    *LOAD,
    *o.CREDENTIALS,
    o.MARKDOWN,
    *o.PRINTED,
    o.out("A new directory, or this search's, to resume it."),
    o.NO_HTML,
)
def bisect(form: Form, over: str | None = None, **given: Any) -> None:
    """Restart a server to find the flag or version that slowed it."""
    if "bad" not in given:
        raise InputError("give --bad 'COMMAND', which starts the slow server")
    load, values = pop_load(given), () if over is None else over.split(",")
    result = stallscope.bisect(load=load, over=values, announce=output.tell, **given)
    output.print_result(result, form)
    if result.ending == "interrupted":
        raise Exit(output.INTERRUPTED)


@takes(
    argument("a", str, "URL_A", "The baseline."),
    argument("b", str, "URL_B", "The server with the change."),
    option("--start-a", str, "'COMMAND'", "Start A, and stop it afterwards."),
    option("--start-b", str, "'COMMAND'", "The same for B. Exit 125 if it does not start."),
    o.METRIC,
    option("--detect", float, "PERCENT", "Pass only once this slowdown is ruled out.", "10"),
    option("--time-budget", float, "S", "Give up after this long, and exit 1.", "180"),
    _READY_TIMEOUT,
    *LOAD,
    *o.CREDENTIALS,
    o.MARKDOWN,
    *o.PRINTED,
    o.DOCUMENTS_OUT,
    o.NO_HTML,
)
def gate(form: Form, **given: Any) -> None:
    """For CI: load two servers in turns, and exit 1 if B is slower."""
    load = pop_load(given)
    result = stallscope.gate(load=load, announce=output.tell, **given)
    output.print_result(result, form)
    raise Exit(_STATUSES.get(result.verdict, output.GATE_FAILED))
