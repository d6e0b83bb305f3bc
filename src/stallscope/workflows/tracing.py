"""The Python API for profilers' files."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from stallscope.errors import InputError
from stallscope.load.checks import check_cluster
from stallscope.load.options import PathLike, paths_of
from stallscope.run.trace_options import MAX_WHAT_IFS, TraceOptions, parse_what_if
from stallscope.run.trace_reader import is_trace_run, read_trace_run
from stallscope.run.writer import new_run_path
from stallscope.workflows.pages import run_name, with_page

if TYPE_CHECKING:
    from stallscope.diagnosis.trace.results import TraceDiagnosis
    from stallscope.traces.importing import RemoteReader

# Inside a trace's run, the run of the trace that it was compared with.
_AGAINST = "against"


def trace(
    paths: PathLike | Sequence[PathLike],
    *,
    model: PathLike | None = None,
    device: str | None = None,
    bandwidth_gbs: float | None = None,
    what_if: Sequence[str] = (),
    against: PathLike | Sequence[PathLike] = (),
    ray: str | None = None,
    workers: int | None = None,
    out: PathLike | None = None,
    html: bool = True,
    progress: Callable[[int, int], None] | None = None,
) -> TraceDiagnosis:
    """Read profilers' files or folders into a run in `out`, and say where the time went and why.

    `against` is an earlier trace to compare with. `progress` gets the bytes read and their total.
    With `ray`, that cluster's hosts read the files, `workers` at a time.
    """
    from stallscope.traces.importing import import_traces

    check_cluster(ray, workers)
    question = _question(model, device, bandwidth_gbs, what_if)
    path = new_run_path() if out is None else Path(out)
    existed = path.exists()
    with _readers(ray, workers) as elsewhere:
        import_traces(paths_of(paths), path, progress, question, elsewhere)
        try:
            if earlier := paths_of(against):
                import_traces(earlier, path / _AGAINST, progress, question, elsewhere)
        except BaseException:
            # The directory was empty, so all that it holds is ours.
            shutil.rmtree(path, ignore_errors=True)
            if existed:
                path.mkdir(exist_ok=True)
            raise
    return analyse_trace(path, path if html else None)


def _readers(ray: str | None, workers: int | None) -> AbstractContextManager[RemoteReader | None]:
    if ray is None:
        return nullcontext()
    from stallscope.fleet.trace_readers import readers_on

    return readers_on(ray, workers)


def analyse_trace(path: Path, page_folder: Path | None) -> TraceDiagnosis:
    from stallscope.diagnosis.overview.build import Overview
    from stallscope.diagnosis.trace.analysis import DiagnosedTrace

    analysis = DiagnosedTrace(read_trace_run(path), run_name(path), drawn=bool(page_folder))
    result = analysis.result
    if is_trace_run(other := path / _AGAINST):
        result = analysis.against(DiagnosedTrace(read_trace_run(other), run_name(other)))
    overview = Overview(analysis.timeline) if analysis.timeline else None
    return with_page(result, page_folder, overview=overview) if page_folder else result


def _question(
    model: PathLike | None, device: str | None, bandwidth_gbs: float | None, what_if: Sequence[str]
) -> TraceOptions:
    what_ifs = (what_if,) if isinstance(what_if, str) else tuple(what_if)
    if len(what_ifs) > MAX_WHAT_IFS:
        raise InputError(f"--what-if can be given {MAX_WHAT_IFS} times at most")
    for text in what_ifs:
        parse_what_if(text)
    if bandwidth_gbs is not None and not 1e-3 <= bandwidth_gbs < math.inf:
        raise InputError("--bandwidth-gbs must be a number above 0")
    if device is not None:
        from stallscope.workflows.peaks import named_device

        device = named_device(device).name
    shape = None
    if model is not None:
        from stallscope.floors.cost import cast
        from stallscope.models.reading import read_model

        shape = read_model(os.fspath(model), hub=True)
        # Engines on a GPU halve 32-bit weights, and the lower floor is the safe one.
        shape = shape if shape.source == "gguf" else cast(shape, 2)
    return TraceOptions(shape, device, bandwidth_gbs and bandwidth_gbs * 1e9, what_ifs)
