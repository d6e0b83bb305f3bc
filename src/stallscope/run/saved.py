"""The run of `explain`: only a manifest, with the numbers that were read from the saved files."""

from pathlib import Path
from typing import Annotated

import msgspec

from stallscope.run.documents import pretty_json
from stallscope.run.manifest import FORMAT_VERSION, MANIFEST_FILE
from stallscope.run.startup import Amount, LogFacts
from stallscope.run.writer import creating_run

EXPLAIN_COMMAND = "explain"
# The key in `Page.marks` that differs between any two starts of a server.
STARTUP_MARK = "birth"


class Page(msgspec.Struct, frozen=True, kw_only=True):
    """One /metrics page. `values` are totals over its engines, named as in the `metrics` table.

    `marks` are digests of the series that stay constant while a server runs.
    """

    file: str
    engine: str
    models: tuple[str, ...] = ()
    # When the server started, in seconds of its wall clock.
    started_s: Amount | None = None
    values: dict[str, Amount]
    # Each engine's own values, if there are several.
    engines: dict[str, dict[str, Amount]] = {}
    marks: dict[str, str] = {}
    # When the file was last written.
    saved_s: float | None = None


class SavedManifest(msgspec.Struct, frozen=True, kw_only=True):
    """The pages are in the order given."""

    format_version: int = FORMAT_VERSION
    command: str = EXPLAIN_COMMAND
    versions: dict[str, str] = {}
    pages: Annotated[tuple[Page, ...], msgspec.Meta(max_length=2)] = ()
    log_file: str | None = None
    log: LogFacts | None = None


def write_saved(path: Path, manifest: SavedManifest) -> None:
    with creating_run(path), (path / MANIFEST_FILE).open("xb") as file:
        file.write(pretty_json(manifest))
