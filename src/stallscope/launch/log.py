"""The output of a program that stallscope started. It may hold secrets, so no run stores it."""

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

from stallscope.engines.credentials import find_secret, hide, named_secrets
from stallscope.errors import InputError, ServerError
from stallscope.launch.cleanup import if_killed
from stallscope.run.private import open_private

LOGS_VARIABLE = "STALLSCOPE_LOGS"

_TAIL_BYTES, _TAIL_LINES, _LINE_CHARACTERS = 200_000, 15, 400
# Enough for a secret that begins in the part of a line that is shown.
_SEARCHED_CHARACTERS = 8192
_HARMLESS = re.compile(r".{0,80}\b(WARNING|INFO|W|I)\b")
# An exception's name ranks above the word "error", which engines also log for harmless events.
_ERRORS = re.compile(r"\w(Error|Exception): "), re.compile(r"(?i)error[\w ]{0,80}: ")


class PrivateLog:
    """An unnamed file, copied to `path` at the end if it is `kept`, so that a kill leaves nothing.

    A log that the user asked for is at `path` from the start, and so is any outside Linux.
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
        """A path at which this process can read the log while it is open."""
        if self._file and not self._named:
            return Path(f"/proc/self/fd/{self._file.fileno()}")
        return self.path

    def open(self, secrets: Iterable[str]) -> IO[bytes]:
        """For a program that may log those `secrets`. The file is shared: leave it open."""
        self._secrets.update(secrets)
        self._file = self._file or self._create()
        if self._named:
            cleanup = if_killed(_clean_up, self.path.absolute(), self._secrets, self.kept)
            self._stack.enter_context(cleanup)
        return self._file

    def redact(self) -> None:
        if self._file:
            _redact(self._file, self._secrets)

    def finish(self) -> None:
        if self._file and self.kept:
            self.redact()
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


def _clean_up(path: Path, values: Collection[str], kept: bool) -> None:
    import fcntl

    def redact_after_last_writer() -> None:
        with log:
            fcntl.flock(log, fcntl.LOCK_EX)
            _redact(log, values)

    if not kept:
        path.unlink()
        return
    log = path.open("r+b")
    _redact(log, values)
    # An undo command runs only now, and may take long.
    threading.Thread(target=redact_after_last_writer).start()


def _redact(log: IO[bytes], values: Collection[str]) -> None:
    """In place, so that it works on a full disk. vLLM logs its arguments, keys and all."""
    if values and os.fstat(log.fileno()).st_size:
        with mmap.mmap(log.fileno(), 0) as text:
            for value in sorted(map(os.fsencode, values), key=len, reverse=True):
                for at in list(find_secret(value, text)):
                    text[at : at + len(value)] = b"*" * len(value)


def log_tail(log: IO[bytes]) -> str:
    """The last lines, after the first recent error: a server's shutdown logs many more."""
    lines, redactions = _last_lines(log), named_secrets(())
    first = [line for line in _errors(lines)[:1] if line not in lines[-_TAIL_LINES:]]
    shown = [*first, *["..."] * len(first), *lines[-_TAIL_LINES:]]
    return "\n".join(_quoted(line, redactions) for line in shown)


def first_error(path: Path) -> str | None:
    """The first error near the end of the log."""
    with path.open("rb") as log:
        errors = _errors(_last_lines(log))
    return _quoted(errors[0], named_secrets(())).strip() if errors else None


def log_holds(path: Path, pattern: re.Pattern[bytes]) -> bool:
    return any(map(pattern.search, _lines(path)))


def copy_messages(path: Path, prefix: str, target: Path) -> None:
    """The lines that our own plugin wrote, which begin with `prefix`."""
    parts = (line.decode(errors="replace").partition(prefix) for line in _lines(path))
    redactions = named_secrets(())
    messages = (hide(start + rest.rstrip(), redactions) + "\n" for _, start, rest in parts if start)
    target.write_text("".join(dict.fromkeys(messages)), encoding="utf-8")


def _quoted(line: str, redactions: Mapping[str, str]) -> str:
    return hide(line[:_SEARCHED_CHARACTERS], redactions)[:_LINE_CHARACTERS]


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as log:
        yield from iter(lambda: log.readline(_TAIL_BYTES), b"")


def _last_lines(log: IO[bytes]) -> list[str]:
    start = max(os.fstat(log.fileno()).st_size - _TAIL_BYTES, 0)
    return os.pread(log.fileno(), _TAIL_BYTES, start).decode(errors="replace").splitlines()


def _errors(lines: list[str]) -> list[str]:
    severe = [line for line in lines if not _HARMLESS.match(line)]
    return next(filter(None, (list(filter(error.search, severe)) for error in _ERRORS)), [])
