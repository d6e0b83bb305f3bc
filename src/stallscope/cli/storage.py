"""The `storage` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stallscope.cli import options as o

RESULT_FILE = "storage.json"

_FILE = "A large file that a program maps, such as weights or a table. It is only read."


def storage(
    file: Annotated[Path, Argument(metavar="FILE", help=_FILE, readable=False)],
    seconds: Annotated[float, Option(metavar="S", help="How long to read at each depth.")] = 5,
    as_json: o.Json = False,
    out: Annotated[
        Path | None, Option(metavar="DIR", help=f"Also write {RESULT_FILE} there.")
    ] = None,
    no_html: o.NoHtmlIgnored = False,
) -> None:
    """Say how much of a file is in memory, time its drive, and predict what prefetching gains."""
    from stallscope.cli import output
    from stallscope.cli.result_file import write_result
    from stallscope.run.writer import check_unused
    from stallscope.workflows.storage import storage as measure

    with output.exit_statuses(as_json, html=False):
        if out:
            check_unused(out)
        result = measure(file, seconds=seconds)
        if out:
            write_result(result, out / RESULT_FILE)
    output.print_result(result, as_json)
