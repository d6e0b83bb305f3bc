"""Runs a plan's `apply`, `undo` and `check` shell commands."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Literal

from stallscope.engines.credentials import named_secrets
from stallscope.errors import StallscopeError
from stallscope.experiments.plan import Action
from stallscope.launch.log import PrivateLog

_TIMEOUT_S = 600
# It waits for its input to close, which also happens when stallscope is killed.
_UNDO_LATER = 'read -r _; exec sh -c "$0" </dev/null'


class ActionFailed(StallscopeError):
    def __init__(
        self, phase: Literal["apply", "undo"], status: int | None, log: PrivateLog
    ) -> None:
        how = f"ran over {_TIMEOUT_S} s" if status is None else f"exited with status {status}"
        super().__init__(f"the {phase} command {how}; its output is in {log.path}")
        self.phase = phase


@contextmanager
def applied(action: Action, variables: Mapping[str, str], log: PrivateLog) -> Iterator[None]:
    """It is undone even if applying it failed, since that may have got half way."""
    undoing = _start([_UNDO_LATER, action.undo], variables, log, subprocess.PIPE)
    try:
        if (status := run_command(action.apply, variables, log)) != 0:
            raise ActionFailed("apply", status, log)
        yield
    except BaseException:
        _finish(undoing)
        raise
    if (status := _finish(undoing)) != 0:
        raise ActionFailed("undo", status, log)


def run_command(script: str, variables: Mapping[str, str], log: PrivateLog) -> int | None:
    """Its exit status, or None if it took too long."""
    process = _start([script], variables, log, subprocess.DEVNULL)
    try:
        return _finish(process)
    finally:
        _end(process)


def _start(
    words: list[str], variables: Mapping[str, str], log: PrivateLog, stdin: int
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["sh", "-c", *words],
        stdin=stdin,
        stdout=log.open(named_secrets([*words, *variables.values()])),
        stderr=subprocess.STDOUT,
        env={**os.environ, **variables},
        start_new_session=True,
    )


def _finish(process: subprocess.Popen[bytes]) -> int | None:
    try:
        process.communicate(timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        _end(process)
        return None
    return process.returncode


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
