"""The log of a server that stallscope started."""

import mmap
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

from stallscope.errors import InputError
from stallscope.run.private import open_private

_SECRET_NAME = re.compile(r"(?i)(key|token|secret|password)$")
# A shorter value would be found all over the log.
_SHORTEST_SECRET = 6
_TAIL_BYTES, _TAIL_LINES, _LINE_CHARACTERS = 200_000, 15, 400
_HARMLESS = re.compile(r".{0,80}\b(WARNING|INFO|W|I)\b")
# The name of an exception tells more than the word, which engines also log and go on.
_ERRORS = re.compile(r"\w(Error|Exception): "), re.compile(r"(?i)error[\w ]{0,80}: ")


def create_log(path: Path) -> IO[bytes]:
    """For its owner alone: a server may log what it is sent."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return open_private(path, "x+b")
    except OSError as error:
        raise InputError(f"cannot write a run to {path.parent}: {error.strerror}") from error


def secrets_in(command: Sequence[str], environment: Mapping[str, str]) -> set[str]:
    """The values of flags and variables with names such as `--api-key` and `HF_TOKEN`."""
    found = {value for name, value in environment.items() if _SECRET_NAME.search(name)}
    in_secret_flag = False
    # Split again, for a command that is handed to a shell as one argument.
    for word in " ".join(command).split():
        name, joined, value = word.partition("=")
        if joined and _SECRET_NAME.search(name):
            found.add(value.strip("'\""))
        if word.startswith("-"):
            in_secret_flag = not joined and bool(_SECRET_NAME.search(word))
        elif in_secret_flag:
            found.add(word.strip("'\""))
    return found


def blot_out(log: IO[bytes], secrets: Iterable[str]) -> None:
    """In place, so that it works on a full disk. vLLM logs its arguments, keys and all."""
    long = sorted((s for s in secrets if len(s) >= _SHORTEST_SECRET), key=len, reverse=True)
    if long and os.fstat(log.fileno()).st_size:
        with mmap.mmap(log.fileno(), 0) as text:
            pattern = b"|".join(re.escape(os.fsencode(secret)) for secret in long)
            for start, end in [match.span() for match in re.finditer(pattern, text)]:
                text[start:end] = b"*" * (end - start)


def last_words(log: IO[bytes]) -> str:
    """With the first error near the end, which a server's shutdown buries under others."""
    lines = _last_lines(log)
    first = [line for line in _errors(lines)[:1] if line not in lines[-_TAIL_LINES:]]
    shown = [*first, *["..."] * len(first), *lines[-_TAIL_LINES:]]
    return "\n".join(line[:_LINE_CHARACTERS] for line in shown)


def first_error(path: Path) -> str | None:
    """Of those near the end."""
    with path.open("rb") as log:
        errors = _errors(_last_lines(log))
    return errors[0][:_LINE_CHARACTERS].strip() if errors else None


def log_holds(path: Path, pattern: re.Pattern[bytes]) -> bool:
    with path.open("rb") as log:
        return any(map(pattern.search, iter(lambda: log.readline(_TAIL_BYTES), b"")))


def _last_lines(log: IO[bytes]) -> list[str]:
    start = max(os.fstat(log.fileno()).st_size - _TAIL_BYTES, 0)
    return os.pread(log.fileno(), _TAIL_BYTES, start).decode(errors="replace").splitlines()


def _errors(lines: list[str]) -> list[str]:
    grave = [line for line in lines if not _HARMLESS.match(line)]
    return next(filter(None, (list(filter(error.search, grave)) for error in _ERRORS)), [])
