"""The Python API of `compare`."""

from collections.abc import Collection, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from stallscope.comparison.common import Common
from stallscope.comparison.metrics import OF_SUMMARIES, Criterion, criterion_of
from stallscope.comparison.results import Comparison
from stallscope.comparison.samples import RunSample
from stallscope.comparison.verdict import compare_sides
from stallscope.errors import InputError
from stallscope.load.options import PathLike, paths_of
from stallscope.report.results.comparison import flame_graph
from stallscope.signals.pages.pairing import Span, have_start_times, pair
from stallscope.workflows.pages import with_markdown_and_page
from stallscope.workflows.piped import STDIN
from stallscope.workflows.sides import Files, Side

_LATER_PAGE = "The pages are of one start of a server, so B is what it served after A was saved."


def compare(
    a: PathLike | Sequence[PathLike],
    b: PathLike | Sequence[PathLike],
    *,
    a_window: str | None = None,
    b_window: str | None = None,
    metric: str | None = None,
    margin: float = 2.0,
    intended: Collection[str] = (),
    out: PathLike | None = None,
    html: bool = True,
) -> Comparison:
    """Say whether B is faster than A. Each is a run, a file, a folder, or a list of those.

    A window is `FROM..TO` of a watch. `margin` is in percent. `intended` names the conditions that
    were meant to differ.
    """
    criterion = criterion_of(metric or Criterion.metric, margin, OF_SUMMARIES)
    one, other, notes = _read((paths_of(a), paths_of(b)), (a_window, b_window))
    names = [intended] if isinstance(intended, str) else intended
    if any(run.stages[0].summary for run in (*one, *other)):
        both = Common(one, other, metric and criterion.metric)
        result = compare_sides(both.a, both.b, Criterion(both.metric, criterion.margin), names)
        warnings = (*notes, *result.warnings, *both.warnings())
        result = replace(result, not_compared=both.not_compared, warnings=warnings)
    else:
        result = compare_sides(one, other, criterion, names)
    if not out:
        return result
    flames = flame_graph([run.stacks for run in one], [run.stacks for run in other])
    return with_markdown_and_page(result, Path(out), html, flames)


def _read(
    paths: Sequence[Sequence[Path]], windows: Sequence[str | None]
) -> tuple[list[RunSample], list[RunSample], list[str]]:
    if all(STDIN in own for own in paths):
        raise InputError("only one side can be read from standard input")
    try:
        with TemporaryDirectory() as scratch:
            a, b = (Side(*own, Path(scratch)) for own in zip(paths, windows, strict=True))
            if follows := _is_later_page(a.files, b.files):
                b.files.pages[:0] = a.files.pages
            return a.samples(), b.samples(), [_LATER_PAGE] * follows
    except OSError as error:
        raise InputError(f"cannot read {error.filename or 'a side'}: {error.strerror}") from error


def _is_later_page(a: Files, b: Files) -> bool:
    """Its totals hold all of A's."""
    if (len(a.pages), len(b.pages)) != (1, 1) or not have_start_times(*a.pages, *b.pages):
        return False
    (first,), (second,) = a.pages, b.pages
    alike = (first.engine, first.models) == (second.engine, second.models)
    return (
        alike
        and first.values != second.values
        and pair(first, second) == (Span.BETWEEN, (first, second))
    )
