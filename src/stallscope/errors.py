"""The errors that a caller can act on. Each message names the cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class StallscopeError(Exception):
    """Base of every error that stallscope raises on purpose."""


class InputError(StallscopeError):
    """An option, a file or the output directory cannot be used."""


class ServerError(StallscopeError):
    """The server cannot be reached, or is not an LLM server that accepts us."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended a recording. What was recorded until then is in `run`."""

    def __init__(self, run: Path) -> None:
        super().__init__(f"interrupted; the partial run is in {run}")
        self.run = run


@contextmanager
def errors_at(where: object) -> Iterator[None]:
    """Puts the option, file or key that an InputError is about before its message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
