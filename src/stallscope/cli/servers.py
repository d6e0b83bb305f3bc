"""The commands that contact a server: `diagnose`, `bench`, `watch` and `doctor`."""

from pathlib import Path
from typing import Any

import stallscope
from stallscope.cli import options as o
from stallscope.cli import output
from stallscope.cli.commands import argument, option, switch, takes
from stallscope.cli.load_options import LOAD, pop_load
from stallscope.cli.output import Form

_SERVER = "The server, such as http://127.0.0.1:8000."
_URL = argument("url", str, "URL", _SERVER)
_METRICS = option("--metrics", str, "URL", "The engine's own /metrics, if a proxy sits at URL.")
_ENGINES = (
    option(
        "--metrics", list[str], "URL", "The engine behind a proxy at URL. Repeat it for replicas."
    ),
    option("--replicas", str, "FILE|dns:NAME:PORT|router", "Find the replicas behind URL there."),
)
_PID = option("--pid", int, "PID", "The server's process, if something else listens at URL.")
_KERNELS = "Have the probe record kernels for a few steps: after the load, or at stalls."
_INSIDE, _PROVING = "Looking inside", "Proving the fix"


@takes(
    _URL,
    *LOAD,
    o.launch("Start this server, with the probe in vLLM or SGLang, and stop it afterwards."),
    *o.CREDENTIALS,
    *_ENGINES,
    _PID,
    o.inside("--log", Path, "FILE", "The server's log: its start-up and its settings."),
    o.READY_TIMEOUT,
    switch("--no-trials", "Send no rounds that vary the requests after the load.", _INSIDE),
    switch("--deep", "Record CUDA calls, scheduler switches and stacks. Needs root.", _INSIDE),
    o.inside("--kernels", str, "after|stalls", _KERNELS, choices=("after", "stalls")),
    o.inside("--dcgm", str, "URL", "Read this DCGM exporter too."),
    switch("--profile", "Afterwards, have vLLM's profiler trace a few requests.", _INSIDE),
    o.inside("--profile-dir", Path, "DIR", "Where its traces appear, if its command does not say."),
    switch("--prove", "Restart that server with each fix, and keep those that help.", _PROVING),
    option(
        "--time-budget", float, "S", "Begin no trial that would end later.", "1800", panel=_PROVING
    ),
    *o.NEW_RUN,
)
def diagnose(form: Form, **given: Any) -> None:
    """Load a server, and say why it is slow and what a fix would gain."""
    from stallscope.cli.live import live_view
    from stallscope.workflows.live_stats import LiveStats

    def announce(line: str) -> None:
        output.tell(line)
        view.show("Testing the fixes")

    with live_view("Starting the server" if "launch" in given else "Contacting the server") as view:
        load, progress = pop_load(given), LiveStats(view.show)
        result = stallscope.diagnose(load=load, progress=progress, announce=announce, **given)
    output.finish_recording(result, form)


@takes(_URL, *LOAD, *o.CREDENTIALS, *_ENGINES, *o.NEW_RUN)
def bench(form: Form, **given: Any) -> None:
    """Load a server and measure its latency and throughput."""
    from stallscope.cli.live import live_view
    from stallscope.workflows.live_stats import LiveStats

    with live_view("Contacting the server") as view:
        load = pop_load(given)
        result = stallscope.bench(load=load, progress=LiveStats(view.show), **given)
    output.finish_recording(result, form)


@takes(
    argument("url", str | None, "URL", f"{_SERVER} Leave it out to watch the job --pid."),
    option("--duration", float, "S", "How long to watch.", "until Ctrl-C"),
    option("--pid", int, "PID", "A job, or the server if a proxy listens at URL."),
    *_ENGINES,
    option("--max-disk-mb", float, "N", "The most that the run may take on disk.", default=500),
    option(
        "--prometheus", str, "[HOST:]PORT", "Serve lost seconds at /metrics; HOST is 127.0.0.1."
    ),
    *o.CREDENTIALS,
    *o.NEW_RUN,
)
def watch(form: Form, **given: Any) -> None:
    """Explain a server's own traffic, or a running job. Sends no load."""
    from stallscope.cli.live import live_view

    with live_view("Watching") as view:
        result = stallscope.watch(progress=view.show, announce=view.tell, **given)
    output.finish_recording(result, form)


@takes(
    argument("url", str | None, "URL", "The server. Leave it out to try only this host."),
    _PID,
    _METRICS,
    *o.CREDENTIALS,
    *o.PRINTED,
)
def doctor(form: Form, **given: Any) -> None:
    """List what can be seen from here, and how to unlock the rest.

    It sends no load.
    """
    from stallscope.report.results.doctor import document
    from stallscope.workflows.doctor import api

    output.print_result(api.doctor(**given), form, describe=document)
