"""Puts a result's page into a directory."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

if TYPE_CHECKING:
    from stallscope.causes.results import Measurement
    from stallscope.causes.trace.results import TraceDiagnosis

PAGE_FILE = "report.html"

Result = TypeVar("Result", bound="Measurement | TraceDiagnosis")


def run_name(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def with_page(result: Result, page: str, directory: Path) -> Result:
    """A page that cannot be written is a warning."""
    draft = directory / f".{PAGE_FILE}.{os.getpid()}"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with draft.open("x", encoding="utf-8") as file:
            file.write(page)
        draft.replace(directory / PAGE_FILE)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        problem = f"{PAGE_FILE} was not written ({error.strerror}); try `report --out DIR`."
        return msgspec.structs.replace(result, warnings=(*result.warnings, problem))
    return result
