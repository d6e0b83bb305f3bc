"""A log's lines, one at a time, however it was saved."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from stallscope.errors import InputError

MAX_LOG_BYTES = 2**30
MAX_LOG_LINES = 10_000_000

_LINE_CHARS = 2**16
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}[A-Za-z]")


class _DockerLine(msgspec.Struct):
    log: str


def lines_of(path: Path) -> Iterator[str]:
    """Without colours or empty lines, and only the beginning of a very long one."""
    try:
        with path.open("rb") as file:
            if path.stat().st_size > MAX_LOG_BYTES:
                raise _too_large(path)
            raw = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            # A packed log that is still being written ends early.
            with io.TextIOWrapper(raw, "utf-8-sig", "replace") as text, suppress(EOFError):
                yield from map(_plain, _beginnings(text, path))
    except (OSError, ValueError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the log {path}: {reason}") from error


def _beginnings(text: io.TextIOBase, path: Path) -> Iterator[str]:
    read_chars, at_start = 0, True
    for number, piece in enumerate(iter(partial(text.readline, _LINE_CHARS), "")):
        read_chars += len(piece)
        if read_chars > MAX_LOG_BYTES or number >= MAX_LOG_LINES:
            raise _too_large(path)
        if at_start and piece != "\n":
            yield piece
        at_start = piece.endswith("\n")


def _plain(line: str) -> str:
    if line.startswith('{"log":'):
        with suppress(msgspec.DecodeError, RecursionError):
            line = msgspec.json.decode(line, type=_DockerLine).log
    # Text that was copied from a web page or a chat has no-break spaces.
    line = line.replace("\xa0", " ")
    return _COLOUR.sub("", line) if "\x1b" in line else line


def _too_large(path: Path) -> InputError:
    return InputError(
        f"the log {path} is over the limit of {MAX_LOG_BYTES // 2**20} MiB or "
        f"{MAX_LOG_LINES:,} lines; give the part from the server's last start on"
    )
