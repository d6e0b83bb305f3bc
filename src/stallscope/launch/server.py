"""Runs a server command for the length of a `with` block."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

import psutil

from stallscope.engines.address import Address, Reply
from stallscope.engines.api_keys import secrets_of
from stallscope.engines.credentials import named_secrets
from stallscope.engines.discovery import is_warming_up
from stallscope.errors import InputError, ServerError
from stallscope.launch import reaper
from stallscope.launch.cleanup import if_killed
from stallscope.launch.log import PrivateLog, log_holds, log_tail
from stallscope.launch.plugin import probe_environment

DEFAULT_READY_TIMEOUT_S = 1800.0

_POLL_S = 0.25
_TIME_WAIT_S = 70.0
_CANNOT_BIND = re.compile(rb"(?i)address already in use|couldn't bind")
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
        with ExitStack() as stack:
            try:
                ready_s = stack.enter_context(_running(command, address, output, timeout_s))
            except _NotReady:
                # llama.cpp may exit before its log is written.
                may_be_port = log_holds(log.source, _CANNOT_BIND) or not log.source.stat().st_size
                if not (may_be_port and _waited_for_port(address)):
                    raise
                output.truncate(0)
                ready_s = stack.enter_context(_running(command, address, output, timeout_s))
            yield ready_s
    except _NotReady as problem:
        log.redact()
        error = ServerError(f"the server {problem}; its log is {log.path}")
        error.add_note(log_tail(output))
        raise error from None


@contextmanager
def _running(
    command: Sequence[str], address: Address, output: IO[bytes], timeout_s: float
) -> Iterator[float]:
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


def _waited_for_port(address: Address) -> bool:
    """An earlier server's closed connections hold its port for a minute, against a server with
    other socket options. Builds of llama.cpp differ in those."""
    deadline_s, waited = time.monotonic() + _TIME_WAIT_S, False
    while _has_closed_connections(address.port):
        if time.monotonic() > deadline_s:
            return False
        waited = True
        time.sleep(_POLL_S)
    return waited


def _has_closed_connections(port: int) -> bool:
    with suppress(psutil.Error):
        every = psutil.net_connections("tcp")
        return any(c.laddr and c.laddr.port == port and c.status == "TIME_WAIT" for c in every)
    return False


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
