"""Runs a server command for the length of a `with` block."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from stallscope.engines.address import Address, Reply
from stallscope.engines.api_keys import secrets_of
from stallscope.engines.credentials import named_secrets
from stallscope.engines.discovery import is_warming_up
from stallscope.errors import InputError, ServerError
from stallscope.launch import reaper
from stallscope.launch.cleanup import if_killed
from stallscope.launch.log import PrivateLog, log_tail
from stallscope.launch.plugin import probe_environment

DEFAULT_READY_TIMEOUT_S = 1800.0

_POLL_S = 0.25
# What a server, or a proxy before it, answers while the model loads.
_LOADING_STATUSES = (502, 503, 504)


class _NotReady(Exception):
    pass


def check_launch(command: Sequence[str], address: Address, timeout_s: float) -> None:
    if os.name != "posix":
        raise InputError("a server can be started only on Linux or macOS")
    words = all(isinstance(word, str) and "\0" not in word for word in command)
    if isinstance(command, str) or not command or not words:
        raise InputError("the server's command must be a list of words")
    if not shutil.which(command[0]):
        raise InputError(f"cannot run {command[0]}: there is no such program, or it may not be run")
    if not 0 < timeout_s < float("inf"):
        raise InputError("--ready-timeout must be a number of seconds above 0")
    with suppress(OSError), socket.create_connection((address.host, address.port), 2):
        if not ((reply := _get_models(address)) and reply.status in _LOADING_STATUSES):
            raise InputError(
                f"something already answers at {address.url}; stop it, choose another port, or "
                "leave out the command to measure it as it is"
            )


@contextmanager
def launched(
    command: Sequence[str], address: Address, log: PrivateLog, timeout_s: float
) -> Iterator[float]:
    """Yields the seconds that the server took to answer at `address`."""
    output = log.open({*named_secrets(command), *secrets_of(address)})
    try:
        with probe_environment() as environment:
            process = subprocess.Popen(
                [sys.executable, "-P", reaper.__file__, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={"PYTHONUNBUFFERED": "1", **os.environ, **environment},
                # Ctrl-C must reach us first: the recording ends before the server does.
                start_new_session=True,
            )
            # Until the reaper has ended it, the server may write to the probe's folder.
            with if_killed(reaper.wait_for_exit, process.pid):
                try:
                    yield _wait_until_ready(process, address, timeout_s)
                finally:
                    process.communicate()
    except _NotReady as problem:
        log.redact()
        error = ServerError(f"the server {problem}; its log is {log.path}")
        error.add_note(log_tail(output))
        raise error from None


def _wait_until_ready(
    process: subprocess.Popen[bytes], address: Address, timeout_s: float
) -> float:
    started = time.monotonic()
    while not _is_ready(address):
        if (status := process.poll()) is not None:
            raise _NotReady(f"exited with status {status} before it answered at {address.url}")
        if time.monotonic() - started > timeout_s:
            raise _NotReady(
                f"did not answer at {address.url} within {timeout_s:g} s; check its port, or "
                "raise --ready-timeout"
            )
        time.sleep(_POLL_S)
    return time.monotonic() - started


def _is_ready(address: Address) -> bool:
    reply = _get_models(address)
    return bool(
        reply and reply.status not in _LOADING_STATUSES and not is_warming_up(address, reply)
    )


def _get_models(address: Address) -> Reply | None:
    try:
        return address.get("/v1/models", timeout_s=2)
    except OSError:
        return None
