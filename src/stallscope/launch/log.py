"""The output of a program that stallscope started. It may hold anything, so no run has it."""

import mmap
import os
import re
import secrets
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from stallscope.engines.credentials import hide, named_secrets
from stallscope.errors import InputError, ServerError
from stallscope.run.private import open_private

LOGS_VARIABLE = "STALLSCOPE_LOGS"

_TAIL_BYTES, _TAIL_LINES, _LINE_CHARACTERS = 200_000, 15, 400
# Enough for a secret that begins in the part of a line that is shown.
_SEARCHED_CHARACTERS = 8192
_HARMLESS = re.compile(r".{0,80}\b(WARNING|INFO|W|I)\b")
# The name of an exception tells more than the word, which engines also log and go on.
_ERRORS = re.compile(r"\w(Error|Exception): "), re.compile(r"(?i)error[\w ]{0,80}: ")


@dataclass
class PrivateLog:
    """The file is not there until something writes it."""

    path: Path
    kept: bool


@contextmanager
def private_log(name: str) -> Iterator[PrivateLog]:
    """It is deleted afterwards, unless it explains a failure or the user asked for the logs."""
    wanted = os.environ.get(LOGS_VARIABLE)
    file = f"stallscope-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}-{name}.log"
    log = PrivateLog(Path(wanted or tempfile.gettempdir(), file), bool(wanted))
    try:
        yield log
    except ServerError as error:
        log.kept = True
        if log.path.exists() and str(log.path) not in str(error):
            error.add_note(f"The log is {log.path}")
        raise
    finally:
        if not log.kept:
            log.path.unlink(missing_ok=True)


def create_log(path: Path, mode: str = "x+b") -> IO[bytes]:
    """For its owner alone: a server may log what it is sent."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return open_private(path, mode)
    except OSError as error:
        raise InputError(f"cannot write a log to {path.parent}: {error.strerror}") from error


def blot_out(log: IO[bytes], values: Collection[str]) -> None:
    """In place, so that it works on a full disk. vLLM logs its arguments, keys and all."""
    if values and os.fstat(log.fileno()).st_size:
        with mmap.mmap(log.fileno(), 0) as text:
            for value in sorted(map(os.fsencode, values), key=len, reverse=True):
                at = 0
                while (at := text.find(value, at)) >= 0:
                    text[at : at + len(value)] = b"*" * len(value)
                    at += len(value)


def last_words(log: IO[bytes]) -> str:
    """With the first error near the end, which a server's shutdown buries under others."""
    lines, hidden = _last_lines(log), named_secrets(())
    first = [line for line in _errors(lines)[:1] if line not in lines[-_TAIL_LINES:]]
    shown = [*first, *["..."] * len(first), *lines[-_TAIL_LINES:]]
    return "\n".join(_quoted(line, hidden) for line in shown)


def first_error(path: Path) -> str | None:
    """Of those near the end."""
    with path.open("rb") as log:
        errors = _errors(_last_lines(log))
    return _quoted(errors[0], named_secrets(())).strip() if errors else None


def log_holds(path: Path, pattern: re.Pattern[bytes]) -> bool:
    return any(map(pattern.search, _lines(path)))


def copy_messages(path: Path, opening: str, target: Path) -> None:
    """The lines that our own plugin wrote, which begin with `opening`."""
    parts = (line.decode(errors="replace").partition(opening) for line in _lines(path))
    hidden = named_secrets(())
    messages = (hide(start + rest.rstrip(), hidden) + "\n" for _, start, rest in parts if start)
    target.write_text("".join(dict.fromkeys(messages)), encoding="utf-8")


def _quoted(line: str, hidden: Mapping[str, str]) -> str:
    return hide(line[:_SEARCHED_CHARACTERS], hidden)[:_LINE_CHARACTERS]


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as log:
        yield from iter(lambda: log.readline(_TAIL_BYTES), b"")


def _last_lines(log: IO[bytes]) -> list[str]:
    start = max(os.fstat(log.fileno()).st_size - _TAIL_BYTES, 0)
    return os.pread(log.fileno(), _TAIL_BYTES, start).decode(errors="replace").splitlines()


def _errors(lines: list[str]) -> list[str]:
    grave = [line for line in lines if not _HARMLESS.match(line)]
    return next(filter(None, (list(filter(error.search, grave)) for error in _ERRORS)), [])
