"""The commands that send a load: `bench` and `diagnose`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import stallscope
from stallscope.cli import load_options
from stallscope.cli import options as o

_DIAGNOSE_ONLY = (
    "launch",
    "pid",
    "log",
    "ready_timeout",
    "deep",
    "kernels",
    "dcgm",
    "profile",
    "profile_dir",
    "prove",
    "time_budget",
)


def load_command(name: str) -> Callable[..., None]:
    """`bench` and `diagnose` take the same options, but for those about the server's inside."""

    def command(
        url: o.Url,
        launch: o.Command = None,
        api_key_env: o.ApiKeyEnv = None,
        header: o.Header = None,
        ca_file: o.CaFile = None,
        metrics: o.Metrics = None,
        pid: o.Pid = None,
        log: o.Log = None,
        ready_timeout: o.ReadyTimeout = None,
        deep: o.Deep = False,
        kernels: o.Kernels = None,
        dcgm: o.Dcgm = None,
        profile: o.Profile = False,
        profile_dir: o.ProfileDir = None,
        prove: o.Prove = False,
        time_budget: o.TimeBudget = None,
        as_json: o.Json = False,
        out: o.Out = None,
        no_html: o.NoHtml = False,
        **load: Any,
    ) -> None:
        from stallscope.cli import output
        from stallscope.cli.live import live_view
        from stallscope.workflows.live_stats import LiveStats

        def announce(line: str) -> None:
            output.tell(line)
            view.show("Testing the fixes")

        diagnose = partial(
            stallscope.diagnose,
            pid=pid,
            log=log,
            launch=launch or None,
            ready_timeout=ready_timeout,
            deep=deep,
            kernels=kernels,
            dcgm=dcgm,
            profile=profile,
            profile_dir=profile_dir,
            prove=prove,
            time_budget=time_budget,
            announce=announce,
        )
        first_status = "Starting the server" if launch else "Contacting the server"
        with output.exit_statuses(as_json, html=not no_html), live_view(first_status) as view:
            o.check_after_dashes(launch or [])
            result = (stallscope.bench if name == "bench" else diagnose)(
                url,
                load_options.make_load(load),
                metrics=metrics,
                out=out,
                html=not no_html,
                api_key=o.read_api_key(api_key_env),
                headers=o.parse_headers(header or []),
                ca_file=ca_file,
                progress=LiveStats(view.show),
            )
        output.finish_recording(result, as_json)

    signature = inspect.signature(command)
    dropped = ("load", *(_DIAGNOSE_ONLY if name == "bench" else ()))
    url, *own = (p for p in signature.parameters.values() if p.name not in dropped)
    own = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own]
    parameters = [url, *load_options.parameters(), *own]
    cast(Any, command).__signature__ = signature.replace(parameters=parameters)
    return command
