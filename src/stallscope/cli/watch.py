"""The `watch` command."""

from typing import Annotated

from typer import Argument, Option

import stallscope
from stallscope.cli import options as o

_URL = "The server, such as http://127.0.0.1:8000. Leave it out to watch the job --pid."


def watch(
    url: Annotated[str | None, Argument(metavar="URL", help=_URL, show_default=False)] = None,
    duration: Annotated[
        float | None, Option(metavar="S", help="How long to watch.", show_default="until Ctrl-C")
    ] = None,
    pid: Annotated[
        int | None,
        Option("--pid", metavar="PID", help="A job, or the server if a proxy listens at URL."),
    ] = None,
    metrics: o.Metrics = None,
    max_disk_mb: Annotated[
        float, Option(metavar="N", help="The most that the run may take on disk.")
    ] = 500,
    prometheus: Annotated[
        str | None,
        Option(metavar="[HOST:]PORT", help="Serve lost seconds at /metrics; HOST is 127.0.0.1."),
    ] = None,
    api_key_env: o.ApiKeyEnv = None,
    header: o.Header = None,
    ca_file: o.CaFile = None,
    as_json: o.Json = False,
    out: o.Out = None,
    no_html: o.NoHtml = False,
) -> None:
    """Explain a server's own traffic, or a running job. Sends no load."""
    from stallscope.cli import output
    from stallscope.cli.live import live_view

    with output.exit_statuses(as_json, html=not no_html), live_view("Watching") as view:
        result = stallscope.watch(
            url,
            duration=duration,
            pid=pid,
            metrics=metrics,
            max_disk_mb=max_disk_mb,
            out=out,
            html=not no_html,
            api_key=o.read_api_key(api_key_env),
            headers=o.parse_headers(header or []),
            ca_file=ca_file,
            prometheus=prometheus,
            progress=view.show,
        )
    output.finish_recording(result, as_json)
