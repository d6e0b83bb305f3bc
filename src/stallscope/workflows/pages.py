"""Puts a result's page into a directory."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

if TYPE_CHECKING:
    from stallscope.analysis.floors import Work
    from stallscope.causes.results import Measurement
    from stallscope.causes.trace.results import TraceDiagnosis
    from stallscope.comparison.experiment_results import Experiment
    from stallscope.comparison.results import Comparison
    from stallscope.report.document import Document
    from stallscope.tuning.results import Tuning

PAGE_FILE = "report.html"
_MARKDOWN_FILE = "report.md"

Result = TypeVar(
    "Result", bound="Measurement | TraceDiagnosis | Comparison | Experiment | Tuning | Work"
)


def run_name(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def with_page(result: Result, page: str, directory: Path, name: str = PAGE_FILE) -> Result:
    """A page that cannot be written is a warning."""
    draft = directory / f".{name}.{os.getpid()}"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with draft.open("x", encoding="utf-8") as file:
            file.write(page)
        draft.replace(directory / name)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        problem = f"{name} was not written ({error.strerror}); try `report --out DIR`."
        return msgspec.structs.replace(result, warnings=(*result.warnings, problem))
    return result


def with_documents(
    result: Result,
    document: "Document",
    directory: Path,
    html: bool,
    render: Callable[[], str] | None = None,
) -> Result:
    """`render` makes the page, if that shows more than the document."""
    from stallscope.report.document import markdown
    from stallscope.report.page import render_document

    result = with_page(result, markdown(document), directory, _MARKDOWN_FILE)
    if not html:
        return result
    return with_page(result, render() if render else render_document(document), directory)
