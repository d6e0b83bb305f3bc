"""The `trace` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import stallscope
from stallscope.cli import options as o

_floor = partial(Option, show_default=False, rich_help_panel="Floors")

_FILES = "PyTorch profiler JSON, Nsight Systems SQLite or Nsight Compute CSV, or a folder of ranks."
_WHAT_IF = (
    "Replay with no-sync[:TEXT], graph, fuse[:TEXT], faster[:TEXT]=FACTOR, on-time:RANK or "
    "prepare-first. Several are also replayed together."
)


def trace(
    files: Annotated[list[Path], Argument(metavar="FILE_OR_DIR...", help=_FILES, readable=False)],
    what_if: Annotated[list[str] | None, Option(metavar="CHANGE", help=_WHAT_IF)] = None,
    against: Annotated[
        list[Path] | None, Option(metavar="FILE_OR_DIR", help="An earlier trace to compare with.")
    ] = None,
    model: Annotated[
        str | None, _floor("--model", metavar="MODEL", help="The traced model, as for roofline.")
    ] = None,
    device: Annotated[
        str | None, _floor(metavar="NAME", help="The GPU, if the trace does not name it.")
    ] = None,
    bandwidth_gbs: Annotated[
        float | None, _floor(metavar="X", help="Its memory bandwidth, in GB/s.")
    ] = None,
    ray: o.Ray = None,
    workers: Annotated[
        int | None,
        Option(metavar="N", help="Files read at once, with --ray.", show_default="its CPUs"),
    ] = None,
    as_json: o.Json = False,
    out: o.Out = None,
    no_html: o.NoHtml = False,
) -> None:
    """Read a profiler's trace, and say where the time went and what a fix would gain."""
    from stallscope.cli import output

    with output.exit_statuses(as_json, html=not no_html), output.progress_bar() as progress:
        result = stallscope.trace(
            files,
            model=model,
            device=device,
            bandwidth_gbs=bandwidth_gbs,
            what_if=what_if or (),
            against=against or (),
            ray=ray,
            workers=workers,
            out=out,
            html=not no_html,
            progress=progress,
        )
    output.print_result(result, as_json)
