"""Reads a log's lines, however it was saved."""

import io
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import msgspec

from stallscope.engines.replies import decoded
from stallscope.errors import InputError
from stallscope.run.inputs import InputFile, open_input

MAX_LOG_BYTES = 2**30
MAX_LOG_LINES = 10_000_000

_IF_LARGE = "give the part from the server's last start on"
_LINE_CHARS = 2**16
ANSI_ESCAPE = re.compile(r"\x1b\[[\d;]{0,20}[A-Za-z]")


class _DockerLine(msgspec.Struct):
    log: str


def open_log(path: Path) -> AbstractContextManager[InputFile]:
    return open_input(path, MAX_LOG_BYTES, tolerant=True, if_large=_IF_LARGE)


def lines_of(path: Path) -> Iterator[str]:
    with open_log(path) as file:
        yield from lines_in(file)


def lines_in(file: InputFile) -> Iterator[str]:
    """Drops colours and empty lines, and truncates very long lines."""
    return map(_plain, _beginnings(file.text(), file.path))


def _beginnings(text: io.TextIOBase, path: Path) -> Iterator[str]:
    at_start = True
    for number, piece in enumerate(iter(partial(text.readline, _LINE_CHARS), "")):
        if number >= MAX_LOG_LINES:
            raise InputError(
                f"the log {path} is over the limit of {MAX_LOG_LINES:,} lines; {_IF_LARGE}"
            )
        if at_start and piece != "\n":
            yield piece
        at_start = piece.endswith("\n")


def _plain(line: str) -> str:
    if line.startswith('{"log":') and (record := decoded(line, _DockerLine)):
        line = record.log
    # Text that was copied from a web page or a chat has no-break spaces.
    line = line.replace("\xa0", " ")
    return ANSI_ESCAPE.sub("", line) if "\x1b" in line else line
