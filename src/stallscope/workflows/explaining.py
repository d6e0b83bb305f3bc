"""The Python API for logs, /metrics pages and benchmark results that were saved earlier."""

import math
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from stallscope.diagnosis.results import Diagnosis
from stallscope.diagnosis.saved.analysis import judge_saved
from stallscope.engines.benchmark_results import figures_of
from stallscope.engines.logs.reading import NO_KNOWN_LINE
from stallscope.engines.pasted import Pasted
from stallscope.engines.saved import MAX_PAGES
from stallscope.errors import InputError
from stallscope.floors.bandwidths import bandwidth_of
from stallscope.launch.cleanup import temporary_folder
from stallscope.load.options import PathLike, paths_of
from stallscope.monitoring.files import has_series, is_table, read_files
from stallscope.run.saved import SavedManifest, write_saved
from stallscope.run.served import Log
from stallscope.run.stored import read_manifest
from stallscope.run.writer import check_unused, new_run_path
from stallscope.version import __version__
from stallscope.workflows.pages import run_name, with_page
from stallscope.workflows.peaks import named_device
from stallscope.workflows.piped import STDIN, as_file

_WANTED = "give servers' logs, saved /metrics pages or benchmark results"


def explain(
    files: PathLike | Sequence[PathLike],
    *,
    device: str | None = None,
    bandwidth_gbs: float | None = None,
    out: PathLike | None = None,
    html: bool = True,
) -> Diagnosis:
    """Diagnose servers from their logs, saved /metrics pages and benchmark results, in any order.

    Series that were saved from Prometheus or Grafana give the result of `history` instead.
    `-` is standard input. `device` or `bandwidth_gbs` describes a GPU that the logs do not name.
    The numbers that were read are kept as a run in the directory `out`.
    """
    path = new_run_path() if out is None else Path(out)
    check_unused(path)
    given = _device(device, bandwidth_gbs)
    with temporary_folder() as scratch:
        named = _as_files(paths_of(files), Path(scratch))
        if series := {name: file for name, file in named if has_series(file)}:
            return _explain_series(series, len(series) < len(dict(named)), path, html)
        manifest = _read(named)
    if given:
        manifest = replace(manifest, logs=tuple(_on_gpu(log, given) for log in manifest.logs))
    # Files that do not belong together are refused here, and leave no run behind.
    result = judge_saved(manifest, run_name(path))
    write_saved(path, manifest)
    return with_page(result, path, manifest) if html else result


def analyse_explained(path: Path, page_directory: Path | None) -> Diagnosis:
    manifest = read_manifest(path, SavedManifest)
    result = judge_saved(manifest, run_name(path))
    return with_page(result, page_directory, manifest) if page_directory else result


def _device(name: str | None, bandwidth_gbs: float | None) -> dict[str, object]:
    """As fields of a `Deployment`."""
    fields: dict[str, object] = {}
    if bandwidth_gbs is not None:
        if not (math.isfinite(bandwidth_gbs) and 1 <= bandwidth_gbs <= 1e6):
            raise InputError("--bandwidth-gbs must be from 1 to 1,000,000")
        fields["device_bytes_per_s"] = bandwidth_gbs * 1e9
    if name is not None:
        whole = name if fields or bandwidth_of(name) else named_device(name).name
        fields["devices"] = (whole[:60],)
    return fields


def _on_gpu(log: Log, fields: dict[str, object]) -> Log:
    own = log.deployment
    return replace(log, deployment=replace(own, platform=own.platform or "gpu", **fields))


def _as_files(paths: list[Path], scratch: Path) -> list[tuple[str, Path]]:
    """Each with its name."""
    if not 1 <= len(paths) <= MAX_PAGES:
        raise InputError(f"{len(paths):,} files were given; {_WANTED}, at most {MAX_PAGES:,}")
    if folders := [path for path in paths if path != STDIN and path.is_dir()]:
        raise InputError(f"{run_name(folders[0])} is not a regular file; {_WANTED}")
    return [("standard input" if p == STDIN else run_name(p), as_file(p, scratch)) for p in paths]


def _explain_series(files: dict[str, Path], others: bool, path: Path, html: bool) -> Diagnosis:
    from stallscope.workflows.history import store_history

    notes = ["Only the files with series over time were read; give the others apart."] * others
    return store_history(read_files(files, notes), path, html)


def _read(named: list[tuple[str, Path]]) -> SavedManifest:
    pasted = Pasted()
    for name, file in named:
        if not pasted.add(file, name):
            if not file.stat().st_size:
                raise InputError(f"{name} is empty; {_WANTED}")
            if is_table(file):
                read_files({name: file})
            raise InputError(
                f"{name} has {NO_KNOWN_LINE} at level INFO, and no benchmark table. It is not "
                "a whole /metrics page or answer of Prometheus's API either"
            )
    logs = tuple(pasted.logs())
    return SavedManifest(
        versions={"stallscope": __version__},
        pages=tuple(pasted.pages),
        logs=logs,
        benchmarks=tuple(figures_of(one, name) for name, one in pasted.results),
    )
