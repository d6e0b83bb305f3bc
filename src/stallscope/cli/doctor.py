"""The `doctor` command."""

from typing import Annotated

from typer import Argument

from stallscope.cli import options as o
from stallscope.errors import InputError

_URL = "The server. Leave it out to try only this host."


def doctor(
    url: Annotated[str | None, Argument(metavar="URL", help=_URL, show_default=False)] = None,
    pid: o.Pid = None,
    metrics: o.Metrics = None,
    api_key_env: o.ApiKeyEnv = None,
    header: o.Header = None,
    ca_file: o.CaFile = None,
    as_json: o.Json = False,
) -> None:
    """List what can be seen from here, and how to unlock the rest. Sends no load."""
    from stallscope.cli import output
    from stallscope.engines.address import parse_metrics_address
    from stallscope.engines.api_keys import server_address
    from stallscope.report.results.doctor import document
    from stallscope.workflows.doctor import api

    with output.exit_statuses(as_json, html=False):
        if metrics is not None and url is None:
            raise InputError("--metrics needs the server's URL")
        key, headers = o.read_api_key(api_key_env), o.parse_headers(header or [])
        address = None if url is None else server_address(url, key, headers, ca_file)
        direct = parse_metrics_address(metrics, address) if metrics and address else None
        checkup = api.doctor(address, pid, direct)
    if as_json:
        output.print_json(checkup)
    else:
        output.print_document(document(checkup))
