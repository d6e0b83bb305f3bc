"""The output of a program that stallscope started. It may hold anything, so no run has it."""

import mmap
import os
import re
import secrets
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from stallscope.engines.credentials import hide, named_secrets, places_of
from stallscope.errors import InputError, ServerError
from stallscope.launch.janitor import if_killed
from stallscope.run.private import open_private

LOGS_VARIABLE = "STALLSCOPE_LOGS"

_TAIL_BYTES, _TAIL_LINES, _LINE_CHARACTERS = 200_000, 15, 400
# Enough for a secret that begins in the part of a line that is shown.
_SEARCHED_CHARACTERS = 8192
_HARMLESS = re.compile(r".{0,80}\b(WARNING|INFO|W|I)\b")
# The name of an exception tells more than the word, which engines also log and go on.
_ERRORS = re.compile(r"\w(Error|Exception): "), re.compile(r"(?i)error[\w ]{0,80}: ")


class PrivateLog:
    """Its file has no name until it is `kept`, at `path`, so no way of ending can leave it behind.

    One that the user asked for is at `path` from the start, and so is any outside Linux.
    """

    def __init__(self, path: Path, wanted: bool, stack: ExitStack) -> None:
        self.path, self.kept = path, wanted
        self._named = wanted or sys.platform != "linux"
        self._stack = stack
        self._file: IO[bytes] | None = None
        self._secrets: set[str] = set()

    @property
    def used(self) -> bool:
        return self._file is not None

    @property
    def source(self) -> Path:
        """Where this process can read it meanwhile."""
        if self._file and not self._named:
            return Path(f"/proc/self/fd/{self._file.fileno()}")
        return self.path

    def open(self, secrets: Iterable[str]) -> IO[bytes]:
        """For a program that knows those `secrets`. The file is shared: leave it open."""
        self._secrets.update(secrets)
        self._file = self._file or self._create()
        if self._named:
            chore = if_killed(_tidy, self.path.absolute(), self._secrets, self.kept)
            self._stack.enter_context(chore)
        return self._file

    def blot_out(self) -> None:
        if self._file:
            _blot_out(self._file, self._secrets)

    def finish(self) -> None:
        if self._file and self.kept:
            self.blot_out()
        if self._named and not self.kept:
            self.path.unlink(missing_ok=True)
        elif self._file and self.kept and not self._named:
            # On a full disk, the failure that the log explains is still the one to report.
            with suppress(OSError), open_private(self.path, "xb") as copy:
                self._file.seek(0)
                shutil.copyfileobj(self._file, copy)

    def _create(self) -> IO[bytes]:
        import fcntl

        folder = self.path.parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = self._stack.enter_context(
                open_private(self.path, "x+b")
                if self._named
                else tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            )
        except OSError as error:
            raise InputError(f"cannot write a log to {folder}: {error.strerror}") from error
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        # Every program that writes the log inherits this lock. Not every file system has locks.
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_SH)
        return file


@contextmanager
def private_log(name: str) -> Iterator[PrivateLog]:
    """It is gone afterwards, unless it explains a failure or the user asked for the logs."""
    wanted = os.environ.get(LOGS_VARIABLE)
    file = f"stallscope-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}-{name}.log"
    with ExitStack() as stack:
        log = PrivateLog(Path(wanted or tempfile.gettempdir(), file), bool(wanted), stack)
        try:
            yield log
        except ServerError as error:
            log.kept = True
            if log.used and str(log.path) not in str(error):
                error.add_note(f"The log is {log.path}")
            raise
        finally:
            log.finish()


def _tidy(path: Path, values: Collection[str], kept: bool) -> None:
    import fcntl

    def again_after_its_last_writer() -> None:
        with log:
            fcntl.flock(log, fcntl.LOCK_EX)
            _blot_out(log, values)

    if not kept:
        path.unlink()
        return
    log = path.open("r+b")
    _blot_out(log, values)
    # An undo command runs only now, and may take long.
    threading.Thread(target=again_after_its_last_writer).start()


def _blot_out(log: IO[bytes], values: Collection[str]) -> None:
    """In place, so that it works on a full disk. vLLM logs its arguments, keys and all."""
    if values and os.fstat(log.fileno()).st_size:
        with mmap.mmap(log.fileno(), 0) as text:
            for value in sorted(map(os.fsencode, values), key=len, reverse=True):
                for at in list(places_of(value, text)):
                    text[at : at + len(value)] = b"*" * len(value)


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
