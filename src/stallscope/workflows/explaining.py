"""The Python API for a log and /metrics pages that were saved earlier."""

from collections.abc import Sequence
from pathlib import Path

from stallscope.diagnosis.results import Diagnosis
from stallscope.diagnosis.saved.analysis import judge_saved
from stallscope.engines.logs.reading import read_log
from stallscope.engines.saved import read_page
from stallscope.errors import InputError
from stallscope.load.options import PathLike, paths_of
from stallscope.run.saved import SavedManifest, write_saved
from stallscope.run.stored import read_manifest
from stallscope.run.writer import check_unused, new_run_path
from stallscope.version import __version__
from stallscope.workflows.pages import run_name, with_page

_WANTED = "give one or two saved /metrics pages, a server's log, or both"


def explain(
    files: PathLike | Sequence[PathLike], *, out: PathLike | None = None, html: bool = True
) -> Diagnosis:
    """Diagnose a server from its log, one or two saved /metrics pages, or both, in any order.

    The numbers that were read are kept as a run in the directory `out`.
    """
    path = new_run_path() if out is None else Path(out)
    check_unused(path)
    manifest = _read(paths_of(files))
    # Files that do not belong together are refused here, and leave no run behind.
    result = judge_saved(manifest, run_name(path))
    write_saved(path, manifest)
    return with_page(result, path, manifest) if html else result


def analyse_explained(path: Path, page_directory: Path | None) -> Diagnosis:
    manifest = read_manifest(path, SavedManifest)
    result = judge_saved(manifest, run_name(path))
    return with_page(result, page_directory, manifest) if page_directory else result


def _read(paths: list[Path]) -> SavedManifest:
    if not 1 <= len(paths) <= 3:
        raise InputError(f"{len(paths)} files were given; {_WANTED}")
    pages, logs = [], []
    for path in paths:
        if page := read_page(path):
            pages.append(page)
            continue
        try:
            logs.append((run_name(path), read_log(path)))
        except InputError as error:
            raise InputError(f"{error}. It is not a whole /metrics page either") from error
    if len(pages) > 2 or len(logs) > 1:
        raise InputError(f"the files are {len(pages)} page(s) and {len(logs)} log(s); {_WANTED}")
    log_file, log = logs[0] if logs else (None, None)
    return SavedManifest(
        versions={"stallscope": __version__}, pages=tuple(pages), log_file=log_file, log=log
    )
