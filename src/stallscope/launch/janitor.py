"""Tidies up after this process if it is killed, and so cannot do that itself.

While anything is left to undo, a second process waits on a pipe from this one. When the pipe
closes, it does the chores that were not called off, the latest first.
"""

import itertools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A service manager signals every process of a job at once.
_SHIELD = 'trap "" HUP INT TERM; exec "$@"'


class _Janitor:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._due: set[int] = set()
        self._process: subprocess.Popen[bytes] | None = None

    def add(self, chore: bytes) -> int:
        with self._lock:
            self._process = self._process or _start()
            self._due.add(number := next(self._numbers))
            self._tell(number, chore)
        return number

    def call_off(self, number: int) -> None:
        with self._lock:
            self._due.discard(number)
            if self._due:
                self._tell(number, None)
            elif process := self._process:
                self._process = None
                process.kill()
                process.communicate()

    def disown(self) -> None:
        """In a forked child, whose copy of the pipe would keep it open after the parent's end."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
            self._process.poll()
        self._lock, self._due, self._process = threading.Lock(), set(), None

    def _tell(self, number: int, chore: bytes | None) -> None:
        if self._process and self._process.stdin:
            with suppress(BrokenPipeError):
                self._process.stdin.write(pickle.dumps((number, chore)))


_janitor = _Janitor()
if os.name == "posix":
    os.register_at_fork(after_in_child=_janitor.disown)


@contextmanager
def if_killed(function: Callable[..., object], *arguments: object) -> Iterator[None]:
    """The call is made only if this process ends inside the block. Paths must be absolute."""
    number = _janitor.add(pickle.dumps((function, arguments)))
    try:
        yield
    finally:
        _janitor.call_off(number)


@contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[str]:
    """It is removed even if this process is killed."""
    folder = str(Path(tempfile.mkdtemp(prefix="stallscope-", dir=parent)).absolute())
    with if_killed(_remove, folder):
        try:
            yield folder
        finally:
            _remove(folder)


def _remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", _SHIELD, "sh", sys.executable, "-P", __file__],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )


def _serve() -> None:
    chores: dict[int, bytes | None] = {}
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            number, chore = pickle.load(sys.stdin.buffer)
            chores[number] = chore
    for chore in filter(None, reversed(chores.values())):
        # One that fails must not keep the others from being done.
        with suppress(Exception):
            function, arguments = pickle.loads(chore)
            function(*arguments)


if __name__ == "__main__":
    _serve()
