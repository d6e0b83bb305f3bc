"""The command that simulates a server."""

from typing import Any

import stallscope
from stallscope.cli import options as o
from stallscope.cli import output
from stallscope.cli.commands import argument, option, switch, takes
from stallscope.cli.load_options import LOAD, pop_load_options
from stallscope.cli.output import Failure, Form

_SOURCE = "A run of diagnose, bench, watch or history; or a server, which first gets a short load."
_ROUTING = ("least-requests", "round-robin", "random", "prefix")
_CHANGE, _SERVER = "What to change", "With a URL"
_NOT_SIMULATED = ("find_max_rate", "ray")


@takes(
    argument("source", str, "RUN|URL", _SOURCE),
    option("--scale", float, "X", "Multiply the load's rate or streams.", "1", panel=_CHANGE),
    option("--slots", int, "N", "Requests that a replica runs at once.", panel=_CHANGE),
    option("--batch-tokens", int, "N", "The most tokens in one step.", panel=_CHANGE),
    option("--kv-tokens", int, "N", "Tokens in a replica's KV cache.", panel=_CHANGE),
    option("--replicas", int, "N", "Servers behind a router.", panel=_CHANGE),
    option(
        "--routing",
        str,
        "POLICY",
        f"{', '.join(_ROUTING)}.",
        _ROUTING[0],
        panel=_CHANGE,
        choices=_ROUTING,
    ),
    option("--device", str, "NAME", "Another GPU, such as H200.", panel=_CHANGE),
    option("--host-speed", float, "X", "Of its host's CPU, against the run's.", "1", panel=_CHANGE),
    *(each for each in LOAD if each.name not in _NOT_SIMULATED),
    option(
        "--price-per-hour",
        float,
        "PRICE",
        "Of one replica, for the cost of tokens.",
        panel="Objective",
    ),
    switch("--check", "Then send the predicted load, and print both.", _SERVER),
    option(
        "--fit-duration", float, "S", "Seconds of the load that is fitted.", "60", panel=_SERVER
    ),
    option("--pid", int, "PID", "The server's process, if a proxy listens at URL.", panel=_SERVER),
    option("--metrics", str, "URL", "The engine's own /metrics, likewise.", panel=_SERVER),
    *o.CREDENTIALS,
    *o.NEW_RUN,
)
def predict(form: Form, **given: Any) -> None:
    """Predict a server's capacity, also with other settings or GPUs."""
    from stallscope.cli.live import live_view
    from stallscope.workflows.live_stats import LiveStats

    with live_view("Preparing") as view:
        load, progress = pop_load_options(given), LiveStats(view.show)
        result = stallscope.predict(load=load, progress=progress, announce=view.show, **given)
    missed = Failure("no rate is expected to meet the SLO", output.GATE_FAILED)
    output.print_result(
        result, form, missed if result.slo and not result.slo.max_rate_per_s else None
    )
