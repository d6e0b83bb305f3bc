"""Puts a result's page into a directory, over nothing but an unchanged page of ours."""

import os
import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from stallscope.exports.files import already_exists_error, rename_to_old
from stallscope.run.watch import command_of

if TYPE_CHECKING:
    from stallscope.comparison.experiment_results import Experiment
    from stallscope.comparison.results import Comparison
    from stallscope.diagnosis.results import Measurement
    from stallscope.diagnosis.trace.results import TraceDiagnosis
    from stallscope.floors.results import Work
    from stallscope.report.document import Document
    from stallscope.tuning.results import Tuning

PAGE_FILE = "report.html"
_MARKDOWN_FILE = "report.md"
_SEAL = re.compile(rb"<!-- stallscope \w{8} -->|\n\[//]: # \(stallscope \w{8}\)\n")
_LARGEST_BYTES = 2**28

Result = TypeVar(
    "Result", bound="Measurement | TraceDiagnosis | Comparison | Experiment | Tuning | Work"
)


def run_name(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def with_page(result: Result, page: str, directory: Path) -> Result:
    return _with_files(result, {PAGE_FILE: page}, directory)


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

    texts = {_MARKDOWN_FILE: markdown(document)}
    if html:
        texts[PAGE_FILE] = render() if render else render_document(document)
    return _with_files(result, texts, directory)


def check_replaceable(file: Path, new: bytes | None = None) -> None:
    """For a page outside the run that it shows. Another run's page is that run's to keep."""
    of_a_run = command_of(file.parent) and _content(file) not in (b"", new)
    if of_a_run or _holds_other_work(file):
        raise already_exists_error(file)


def _with_files(result: Result, texts: Mapping[str, str], directory: Path) -> Result:
    """A file that cannot be written is a warning."""
    run, warnings = getattr(result, "run", None), []
    contents = {name: _sealed(name, text.encode()) for name, text in texts.items()}
    if not (run and os.path.realpath(run_name(directory)) == os.path.realpath(run)):
        for name, content in contents.items():
            check_replaceable(directory / name, content)
    for name, content in contents.items():
        file, draft = directory / name, directory / f".{name}.{os.getpid()}"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with draft.open("xb") as stream:
                stream.write(content)
            if _holds_other_work(file) and not file.is_dir():
                warnings.append(rename_to_old(file))
            draft.replace(file)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            warnings.append(f"{name} was not written ({error.strerror}); try `report --out DIR`.")
    return msgspec.structs.replace(result, warnings=(*result.warnings, *warnings))


def _sealed(name: str, text: bytes) -> bytes:
    """With a checksum that no reader shows, by which we know a file as ours and unchanged."""
    seal = b"stallscope %08x" % zlib.crc32(text)
    if name == PAGE_FILE:
        return text.replace(b"</head>", b"<!-- %s --></head>" % seal, 1)
    return text + b"\n[//]: # (%s)\n" % seal


def _holds_other_work(file: Path) -> bool:
    if not (content := _content(file)):
        return content is None
    unsealed, seals = _SEAL.subn(b"", content, count=1)
    return not seals or _sealed(file.name, unsealed) != content


def _content(file: Path) -> bytes | None:
    """Empty if nothing is there, and None for what cannot be a page."""
    with suppress(OSError):
        if file.is_file() and file.stat().st_size <= _LARGEST_BYTES:
            return file.read_bytes()
    return None if os.path.lexists(file) else b""
