"""The Python API of `compare`."""

from collections.abc import Collection, Sequence
from pathlib import Path

from stallscope.comparison.metrics import criterion_of
from stallscope.comparison.results import Comparison
from stallscope.comparison.samples import RunSample, sample_run
from stallscope.comparison.verdict import compare_sides
from stallscope.errors import InputError
from stallscope.load.options import PathLike, paths_of
from stallscope.run.experiment import EXPERIMENT_COMMAND
from stallscope.run.manifest import MANIFEST_FILE
from stallscope.run.reader import read_run
from stallscope.run.stored import command_of
from stallscope.workflows.pages import run_name, with_markdown_and_page

_MAX_RUNS = 1000
_WITH_LOAD = ("bench", "diagnose", None)

Side = PathLike | Sequence[PathLike]


def compare(
    a: Side,
    b: Side,
    *,
    metric: str = "e2e_ms",
    margin: float = 2.0,
    intended: Collection[str] = (),
    out: PathLike | None = None,
    html: bool = True,
) -> Comparison:
    """Say whether B is faster than A. Each is a run, a directory of runs, or a list of those.

    `margin` is in percent. `intended` names the conditions that were meant to differ.
    """
    criterion = criterion_of(metric, margin)
    one, other = (list(map(_sample, _runs_in(side))) for side in (a, b))
    names = [intended] if isinstance(intended, str) else intended
    result = compare_sides(one, other, criterion, names)
    return with_markdown_and_page(result, Path(out), html) if out else result


def _runs_in(side: Side) -> list[Path]:
    runs: dict[Path, Path] = {}
    for path in paths_of(side):
        files = [path / MANIFEST_FILE] if (path / MANIFEST_FILE).exists() else []
        files = files or sorted(path.glob(f"*/{MANIFEST_FILE}"))
        files = files or sorted(path.glob(f"*/*/{MANIFEST_FILE}"))
        runs |= {run.resolve(): run for run in [file.parent for file in files] or [path]}
    if not 0 < len(runs) <= _MAX_RUNS:
        raise InputError(f"a side must have 1 to {_MAX_RUNS:,} runs, not {len(runs):,}")
    return list(runs.values())


def _sample(path: Path) -> RunSample:
    if (command := command_of(path)) not in _WITH_LOAD:
        hint = "name a variant's folder in it" if command == EXPERIMENT_COMMAND else "use `bench`"
        raise InputError(f"{path} comes from {command!r:.30} and has no load of its own; {hint}")
    sample = sample_run(read_run(path), run_name(path))
    if not any(stage.ok or stage.failed for stage in sample.stages):
        raise InputError(f"no request ended in {path}, so it cannot be compared")
    return sample
