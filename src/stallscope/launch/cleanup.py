"""Cleans up after this process if it is killed.

While any action is pending, a second process waits on a pipe from this one. When the pipe closes,
it runs the actions that were not cancelled, the latest first.
"""

import itertools
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

# A service manager signals every process of a job at once.
_IGNORING_SIGNALS = 'trap "" HUP INT TERM; exec "$@"'


class _CleanupProcess:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._pending: set[int] = set()
        self._process: subprocess.Popen[bytes] | None = None

    def add(self, action: bytes) -> int:
        with self._lock:
            self._process = self._process or _start()
            self._pending.add(number := next(self._numbers))
            self._send(number, action)
        return number

    def cancel(self, number: int) -> None:
        with self._lock:
            self._pending.discard(number)
            if self._pending:
                self._send(number, None)
            elif process := self._process:
                self._process = None
                process.kill()
                process.communicate()

    def reset_after_fork(self) -> None:
        """A forked child's copy of the pipe would keep it open after the parent has exited."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
            self._process.poll()
        self._lock, self._pending, self._process = threading.Lock(), set(), None

    def _send(self, number: int, action: bytes | None) -> None:
        if self._process and self._process.stdin:
            with suppress(BrokenPipeError):
                self._process.stdin.write(pickle.dumps((number, action)))


_cleanup = _CleanupProcess()
if os.name == "posix":
    os.register_at_fork(after_in_child=_cleanup.reset_after_fork)


@contextmanager
def if_killed(function: Callable[..., object], *arguments: object) -> Iterator[None]:
    """The call is made only if this process ends inside the block. Paths must be absolute."""
    number = _cleanup.add(pickle.dumps((function, arguments)))
    try:
        yield
    finally:
        _cleanup.cancel(number)


@contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[str]:
    """It is removed even if this process is killed, but on Windows, which has no shell for that."""
    folder = str(Path(tempfile.mkdtemp(prefix="stallscope-", dir=parent)).absolute())
    with if_killed(_remove, folder) if hasattr(signal, "SIGKILL") else nullcontext():
        try:
            yield folder
        finally:
            _remove(folder)


def _remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", _IGNORING_SIGNALS, "sh", sys.executable, "-P", __file__],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,
    )


def _serve() -> None:
    actions: dict[int, bytes | None] = {}
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            number, action = pickle.load(sys.stdin.buffer)
            actions[number] = action
    for action in filter(None, reversed(actions.values())):
        # One that fails must not keep the others from being done.
        with suppress(Exception):
            function, arguments = pickle.loads(action)
            function(*arguments)


if __name__ == "__main__":
    _serve()
