"""Reads profilers' files into a run."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from stallscope.errors import InputError
from stallscope.run.trace_options import TraceOptions
from stallscope.run.trace_tables import TraceManifest
from stallscope.run.trace_writer import writing_trace_run
from stallscope.traces.formats import reader_for
from stallscope.traces.paths import Candidate, find_files
from stallscope.traces.source import NoTraceError, Source, base_name
from stallscope.traces.store import FileContents, FileInfo, Store
from stallscope.version import __version__

Progress = Callable[[int, int], None]
# Reads files in other processes. It yields None for a file that must be read locally.
RemoteReader = Callable[[list[Path]], Iterator[FileContents | None]]

_MAX_NOTES = 50


def import_traces(
    paths: Sequence[Path],
    out: Path,
    progress: Progress | None = None,
    question: TraceOptions | None = None,
    remote: RemoteReader | None = None,
) -> None:
    """`progress` is called with the bytes that have been read, and those of all the files."""
    candidates = find_files(paths)
    # Beside the run, since the system's temporary directory is often small or in memory.
    with writing_trace_run(out) as writer, tempfile.TemporaryFile(dir=out) as scratch:
        store = Store(out, scratch)
        left_out = _read_all(candidates, store, progress or (lambda done, total: None), remote)
        _check_each_gave_a_trace(paths, candidates, left_out)
        store.write(writer)
        manifest = TraceManifest(
            versions={"stallscope": __version__},
            files=tuple(store.files),
            processes=tuple(store.processes),
            left_out=_notes(left_out),
            question=question or TraceOptions(),
        )
        writer.write_manifest(manifest)


def read_standalone(path: Path) -> FileContents:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile(dir=folder) as scratch:
        store = Store(Path(folder), scratch)
        return store.contents(_read(path, store, lambda read_bytes: None))


def _read_all(
    candidates: list[Candidate], store: Store, progress: Progress, remote: RemoteReader | None
) -> dict[Candidate, str]:
    """Returns the files that were left out, each with the reason."""
    left_out = {}
    done_bytes, total_bytes = 0, sum(candidate.size_bytes for candidate in candidates)

    def on_read(read_bytes: int) -> None:
        progress(min(done_bytes + read_bytes, total_bytes), total_bytes)

    wanted = [candidate.path for candidate in candidates if not candidate.repeats_others]
    ready = remote(wanted) if remote and wanted else iter(())
    for candidate in candidates:
        try:
            if candidate.repeats_others:
                raise NoTraceError(candidate.path, "is a merged copy of the ranks beside it")
            if contents := next(ready, None):
                store.absorb(contents)
            else:
                store.end_file(_read(candidate.path, store, on_read))
        except NoTraceError as error:
            if candidate.named:
                raise
            left_out[candidate] = error.reason
        done_bytes += candidate.size_bytes
        on_read(0)
    return left_out


def _read(path: Path, store: Store, on_read: Callable[[int], None]) -> FileInfo:
    try:
        file = path.open("rb")
    except OSError as error:
        raise NoTraceError(path, f"cannot be read: {error.strerror}") from error
    with file:
        source = Source(path, file, on_read)
        return reader_for(source)(source, store)


def _check_each_gave_a_trace(
    paths: Sequence[Path], candidates: list[Candidate], left_out: dict[Candidate, str]
) -> None:
    if not paths:
        raise InputError("give a trace, or a folder of them")
    with_traces = {folder for each in candidates if each not in left_out for folder in each.folders}
    for path in paths:
        if path not in with_traces:
            notes = _notes({each: why for each, why in left_out.items() if path in each.folders})
            raise InputError(
                f"{path} holds no trace; give the folder that the profiler wrote to"
                + "".join(f"\n  {note}" for note in notes[:5])
            )


def _notes(left_out: dict[Candidate, str]) -> tuple[str, ...]:
    notes = [f"{base_name(each.path)} {reason}" for each, reason in left_out.items()]
    if len(notes) > _MAX_NOTES:
        notes[_MAX_NOTES:] = [f"{len(notes) - _MAX_NOTES} more files are not traces"]
    return tuple(notes)
