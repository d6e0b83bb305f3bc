"""Writes a result's page and Markdown, and replaces only files that stallscope wrote."""

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from stallscope.exports.files import already_exists_error, rename_to_old
from stallscope.run.stored import command_of

if TYPE_CHECKING:
    from stallscope.diagnosis.overview.build import Overview
    from stallscope.report.document import Section
    from stallscope.report.results import any_result
    from stallscope.run.manifest import Manifest
    from stallscope.run.saved import SavedManifest

PAGE_FILE = "report.html"
_MARKDOWN_FILE = "report.md"
_CHECKSUM = re.compile(rb"<!-- stallscope \w{8} -->|\n\[//]: # \(stallscope \w{8}\)\n")
_MAX_BYTES = 2**28

Result = TypeVar("Result", bound="any_result.Result")


def run_name(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def with_page(
    result: Result,
    directory: Path,
    manifest: "Manifest | SavedManifest | None" = None,
    overview: "Overview | None" = None,
) -> Result:
    """The page gets its conditions from `manifest`, and its charts of a load from `overview`."""
    from stallscope.report.render.html import page
    from stallscope.report.results import conditions
    from stallscope.report.results.any_result import document_of

    recorded = conditions.section(manifest, manifest.versions) if manifest else None
    text = page(document_of(result, recorded, overview))
    return _with_files(result, {PAGE_FILE: text}, directory)


def with_markdown_and_page(
    result: Result, directory: Path, html: bool, last: "Section | None" = None
) -> Result:
    from stallscope.report.render.html import page
    from stallscope.report.render.markdown import markdown
    from stallscope.report.results.any_result import document_of

    document = document_of(result, last)
    texts = {_MARKDOWN_FILE: markdown(document)} | ({PAGE_FILE: page(document)} if html else {})
    return _with_files(result, texts, directory)


def check_replaceable(file: Path, new: bytes | None = None) -> None:
    """For a page outside the run that it shows. Another run's page is that run's to keep."""
    of_a_run = command_of(file.parent) and _content(file) not in (b"", new)
    if of_a_run or _is_foreign(file):
        raise already_exists_error(file)


def _with_files(result: Result, texts: Mapping[str, str], directory: Path) -> Result:
    """A file that cannot be written is a warning."""
    run, warnings = getattr(result, "run", None), []
    contents = {name: _with_checksum(name, text.encode()) for name, text in texts.items()}
    if not (run and os.path.realpath(run_name(directory)) == os.path.realpath(run)):
        for name, content in contents.items():
            check_replaceable(directory / name, content)
    for name, content in contents.items():
        file, draft = directory / name, directory / f".{name}.{os.getpid()}"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with draft.open("xb") as stream:
                stream.write(content)
            if _is_foreign(file) and not file.is_dir():
                warnings.append(rename_to_old(file))
            draft.replace(file)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            warnings.append(f"{name} was not written ({error.strerror}); try `report --out DIR`.")
    return msgspec.structs.replace(result, warnings=(*result.warnings, *warnings))


def _with_checksum(name: str, text: bytes) -> bytes:
    """In a comment, which no viewer shows."""
    checksum = b"stallscope %08x" % zlib.crc32(text)
    if name == PAGE_FILE:
        return text.replace(b"</head>", b"<!-- %s --></head>" % checksum, 1)
    return text + b"\n[//]: # (%s)\n" % checksum


def _is_foreign(file: Path) -> bool:
    """Whether something is there that stallscope did not write, or that was edited since."""
    if not (content := _content(file)):
        return content is None
    text, checksums = _CHECKSUM.subn(b"", content, count=1)
    return not checksums or _with_checksum(file.name, text) != content


def _content(file: Path) -> bytes | None:
    """Empty if nothing is there, and None for what cannot be a page."""
    with suppress(OSError):
        if file.is_file() and file.stat().st_size <= _MAX_BYTES:
            return file.read_bytes()
    return None if os.path.lexists(file) else b""
