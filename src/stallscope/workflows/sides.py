"""Finds out what a side of a comparison is, and reads it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from tempfile import mkdtemp

from stallscope.comparison.samples import RunSample, sample_run
from stallscope.comparison.sources.benchmarks import sample_benchmarks
from stallscope.comparison.sources.counters import sample_saved
from stallscope.engines.pasted import Pasted
from stallscope.errors import InputError
from stallscope.run.history import HISTORY_COMMAND
from stallscope.run.inputs import open_input
from stallscope.run.manifest import MANIFEST_FILE
from stallscope.run.reader import read_run
from stallscope.run.saved import EXPLAIN_COMMAND, SavedManifest
from stallscope.run.stored import command_of, read_manifest
from stallscope.run.trace_reader import read_trace_run
from stallscope.run.trace_tables import TRACE_COMMAND
from stallscope.run.watch import SEGMENT_COMMAND, WATCH_COMMAND
from stallscope.traces.limits import MAX_DECOMPRESSED_BYTES
from stallscope.workflows.pages import run_name
from stallscope.workflows.piped import STDIN, as_file

_MAX_RUNS = 1000
_WATCHES = (WATCH_COMMAND, SEGMENT_COMMAND)
_OVER_TIME = (*_WATCHES, HISTORY_COMMAND)
# The trace readers also say what to do with a binary file that they cannot take.
_TRACE = re.compile(
    rb'\A[\s[]*{.*"(?:traceEvents|schemaVersion|deviceProperties|ph)"\s*:|\A.{0,256}\0', re.DOTALL
)
_WANTED = (
    "a side is a run, a server's log, /metrics pages, a trace, or the result of `vllm bench serve`"
)


class _UnknownError(InputError):
    """A file is of no kind that is read. It is skipped if it was only found in a folder."""


@dataclass
class Files(Pasted):
    """The files of one side, by kind."""

    traces: list[Path] = field(default_factory=list)

    def take(self, path: Path, name: str) -> None:
        with open_input(path, MAX_DECOMPRESSED_BYTES, tolerant=True) as file:
            start = file.utf8().peek()
        if _TRACE.search(start):
            self.traces.append(path)
        elif not start.strip():
            raise _UnknownError(f"{name} is empty")
        elif not self.add(path, name):
            raise _UnknownError(f"{name} is nothing that can be compared; {_WANTED}")


class Side:
    """`scratch` takes what was piped, and the tables of a trace."""

    def __init__(self, paths: Sequence[Path], window: str | None, scratch: Path) -> None:
        self._window, self._scratch, self.files = window, scratch, Files()
        self._name, runs = ", ".join(map(run_name, paths)), dict[Path, Path]()
        for path in (part for given in paths for part in _parts_of(given)):
            if path != STDIN and path.is_dir():
                found = _runs_in(path)
                runs |= {run.resolve(): run for run in found}
                if not found:
                    self._add_folder(path)
            else:
                self.files.take(self._as_file(path), run_name(path))
        self._runs = list(runs.values())
        if (count := len(self._runs) + len(self.files.results)) > _MAX_RUNS or not paths:
            raise InputError(f"a side must have 1 to {_MAX_RUNS:,} runs, not {count:,}")
        if window is not None and [command_of(run) in _OVER_TIME for run in self._runs] != [True]:
            raise InputError(
                f"a window is a part of one watch or history, and {self._name} is none"
            )

    def samples(self) -> list[RunSample]:
        samples = [*self._of_files(), *(one for run in self._runs for one in self._of_run(run))]
        if not samples:
            raise InputError(f"{self._name} holds no timed work; {_WANTED}")
        kinds = {one.source if (one := run.stages[0].summary) else "a load" for run in samples}
        if len(kinds) > 1:
            raise InputError(f"{self._name} mixes {' and '.join(sorted(kinds))}; give one kind")
        return samples

    def _add_folder(self, folder: Path) -> None:
        files = (one for one in folder.iterdir() if one.is_file() and one.name[0] != ".")
        if len(found := sorted(islice(files, _MAX_RUNS + 1))) > _MAX_RUNS:
            raise InputError(f"there are over {_MAX_RUNS:,} files in {folder}; name those to read")
        # Of two pages, the earlier comes first.
        for file in sorted(found, key=lambda one: one.stat().st_mtime):
            with suppress(_UnknownError):
                self.files.take(file, run_name(file))

    def _as_file(self, path: Path) -> Path:
        if path != STDIN and not path.exists():
            raise InputError(f"{path} does not exist; {_WANTED}")
        return as_file(path, self._scratch)

    def _of_files(self) -> Iterable[RunSample]:
        """A log beside a benchmark's result gives the conditions."""
        files, saved = self.files, []
        if files.traces and (files.results or files.pages):
            raise InputError(f"{self._name} mixes traces with results or pages; give one kind")
        if files.traces:
            from stallscope.traces.importing import import_traces

            import_traces(files.traces, run := Path(mkdtemp(dir=self._scratch)))
            return _of_trace(run, self._name)
        if (logs := files.logs()) or files.pages:
            manifest = SavedManifest(pages=tuple(files.pages), logs=tuple(logs))
            saved.append(sample_saved(manifest, self._name))
        measured = list(sample_benchmarks(files.results))
        if not (saved and measured):
            return saved or measured
        server = saved[0]
        return [
            replace(one, conditions=one.conditions | server.conditions, parts=server.parts)
            for one in measured
        ]

    def _of_run(self, path: Path) -> Iterable[RunSample]:
        name = run_name(path)
        if (command := command_of(path)) in _WATCHES:
            from stallscope.workflows.watch.window import sample_window

            return [sample_window(path, self._window)]
        if command == HISTORY_COMMAND:
            from stallscope.workflows.history import sample_span

            return [sample_span(path, self._window)]
        if command == EXPLAIN_COMMAND:
            return [sample_saved(read_manifest(path, SavedManifest), name)]
        if command == TRACE_COMMAND:
            return _of_trace(path, name)
        if command not in ("bench", "diagnose", None):
            raise InputError(f"{path} comes from {command!r:.30}; name a run or a folder in it")
        sample = sample_run(read_run(path), name)
        if not any(stage.ok or stage.failed for stage in sample.stages):
            raise InputError(f"no request ended in {path}, so it cannot be compared")
        return [sample]


def _parts_of(path: Path) -> list[Path]:
    """A comma joins the files of a side, unless it is part of a name."""
    return [path] if path.exists() else [Path(part) for part in str(path).split(",") if part]


def _runs_in(folder: Path) -> list[Path]:
    found = (sorted(folder.glob(f"{depth}{MANIFEST_FILE}")) for depth in ("", "*/", "*/*/"))
    return [file.parent for file in next(filter(None, found), [])]


def _of_trace(run: Path, name: str) -> Iterator[RunSample]:
    from stallscope.comparison.sources.traces import sample_trace
    from stallscope.diagnosis.trace.analysis import DiagnosedTrace

    return sample_trace(DiagnosedTrace(read_trace_run(run), name))
