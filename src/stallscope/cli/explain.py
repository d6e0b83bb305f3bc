"""The `explain` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from stallscope.cli import options as o

_FILES = "One or two saved /metrics pages, the server's log, or both. They may be gzipped."


def explain(
    files: Annotated[list[Path], Argument(metavar="FILE...", help=_FILES, readable=False)],
    as_json: o.Json = False,
    out: o.Out = None,
    no_html: o.NoHtml = False,
) -> None:
    """Diagnose a server from its log and saved /metrics pages, without the server."""
    from stallscope.cli import output
    from stallscope.workflows import explaining

    with output.exit_statuses(as_json, html=not no_html):
        result = explaining.explain(files, out=out, html=not no_html)
    output.print_result(result, as_json)
