"""Lets `kill` and a closed terminal end a command as cleanly as Ctrl-C does."""

import errno
import io
import signal
import sys
from typing import Any, cast


class _HangupSafeFile(io.FileIO):
    """Drops output after a hangup, so that the run is still closed and its page written."""

    hung_up = False

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._terminal = self.isatty()

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # A terminal fails before its signal arrives, and `tee` ends with the terminal.
            # A reader such as `head` that has seen enough must not change the exit status.
            closed = errno.EIO if self._terminal else errno.EPIPE
            if self.hung_up or error.errno == closed:
                return len(data)
            raise


def end_cleanly_on_signals() -> None:
    # Also in a background job, which starts with Ctrl-C ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if not hasattr(signal, "SIGHUP"):
        return
    sys.stdout, sys.stderr = _hangup_safe(sys.stdout), _hangup_safe(sys.stderr)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _hang_up)


def _hang_up(*_: object) -> None:
    """The shell and the kernel each send one, and the second must not cut the cleanup short."""
    if not _HangupSafeFile.hung_up:
        _HangupSafeFile.hung_up = True
        raise KeyboardInterrupt


def _hangup_safe(stream: object) -> io.TextIOWrapper:
    """Python has None for a stream that was closed from the start."""
    text = cast(io.TextIOWrapper, stream)
    return text and io.TextIOWrapper(
        io.BufferedWriter(_HangupSafeFile(text.fileno())),
        text.encoding,
        text.errors,
        line_buffering=text.line_buffering or text.write_through,
    )
