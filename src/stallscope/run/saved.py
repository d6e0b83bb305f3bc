"""The run of `explain`: only a manifest, with the numbers that were read from the saved files."""

from pathlib import Path

import msgspec

from stallscope.errors import InputError
from stallscope.run.manifest import FORMAT_VERSION, MANIFEST_FILE
from stallscope.run.served import Benchmark, Log, Request, Series
from stallscope.run.startup import Amount, LogFacts
from stallscope.run.stored import MAX_MANIFEST_BYTES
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
    """The pages are in the order given. Runs of earlier versions have `log` in place of `logs`."""

    format_version: int = FORMAT_VERSION
    command: str = EXPLAIN_COMMAND
    versions: dict[str, str] = {}
    pages: tuple[Page, ...] = ()
    logs: tuple[Log, ...] = ()
    benchmarks: tuple[Benchmark, ...] = ()
    log_file: str | None = None
    log: LogFacts | None = None

    @property
    def every_log(self) -> tuple[Log, ...]:
        if not self.log:
            return self.logs
        requests = Series[Request]()
        if (sums := self.log.timings) and (count := sums.requests) > 0:
            whole = sums.prefill_s, sums.prompt_tokens, sums.decode_s, sums.output_tokens
            prefill_s, prefilled, decode_s, output = (amount / count for amount in whole)
            requests = Series((Request(prefill_s, prefilled, decode_s, output),), count)
        return (Log(files=(self.log_file or "",), facts=self.log, requests=requests),)

    @property
    def files(self) -> list[str]:
        logged = (file for log in self.every_log for file in log.files)
        others = [page.file for page in self.pages] + [one.file for one in self.benchmarks]
        return list(dict.fromkeys(filter(None, (*others, *logged))))


def write_saved(path: Path, manifest: SavedManifest) -> None:
    if len(text := msgspec.json.encode(manifest) + b"\n") > MAX_MANIFEST_BYTES:
        raise InputError(
            f"the files' figures are over a run's limit of {MAX_MANIFEST_BYTES >> 20} MiB; give "
            "fewer pages or servers at once"
        )
    with creating_run(path), (path / MANIFEST_FILE).open("xb") as file:
        file.write(text)
