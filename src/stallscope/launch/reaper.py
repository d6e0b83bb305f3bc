"""The process between stallscope and a server: `python reaper.py COMMAND...`.

As a subreaper it adopts the server's orphans. It ends the whole tree once its stdin closes, which
also happens if stallscope is killed. If the tree ends first, it exits with the command's status.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

GRACE_S = 20.0
CANNOT_RUN = 127

_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.1


def supervise(command: list[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return CANNOT_RUN
    tree = _Tree(server.pid)
    with suppress(KeyboardInterrupt):
        # A command that succeeds may have left the server running behind it.
        while tree.reap() and not tree.status:
            if select.select([sys.stdin], [], [], _POLL_S)[0]:
                break
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    tree.end()
    return tree.status if tree.status >= 0 else 128 - tree.status


def wait_for_exit(pid: int) -> None:
    """For a reaper whose stdin has closed, from a process that is not its parent."""
    deadline = time.monotonic() + 2 * GRACE_S
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(_POLL_S / 5)


class _Tree:
    def __init__(self, root: int) -> None:
        self.status = 0
        self._root = root

    def reap(self) -> bool:
        """Whether any process is left."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._root:
                    self.status = os.waitstatus_to_exitcode(ended[1])
            return True
        return False

    def end(self) -> None:
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)
        deadline = time.monotonic() + GRACE_S
        while self.reap() and time.monotonic() < deadline + GRACE_S:
            if time.monotonic() > deadline:
                self._signal(signal.SIGKILL)
            time.sleep(_POLL_S / 5)

    def _signal(self, number: int) -> None:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.send_signal(number)


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
