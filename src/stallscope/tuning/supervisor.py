"""Keeps a worker alive for the search, and outlives it."""

import os
import select
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any, TypeVar

import msgspec

from stallscope.errors import InputError
from stallscope.run.tuning import Fault
from stallscope.tuning.worker.protocol import Answer, Open, Opened, Request

T = TypeVar("T")

_START_S = 600.0


class WorkerLost(Exception):
    """The request took the worker with it. The next one gets a new worker."""

    def __init__(self, fault: Fault, detail: str) -> None:
        super().__init__(f"it {fault}: {detail}")
        self.fault, self.detail = fault, detail

    def __reduce__(self) -> tuple[type, tuple[Fault, str]]:
        return WorkerLost, (self.fault, self.detail)


class Worker:
    def __init__(
        self, command: list[str], environment: Mapping[str, str], log: IO[bytes], opening: Open
    ) -> None:
        self._command, self._environment, self._log = command, environment, log
        self._opening = opening
        self._process: subprocess.Popen[bytes] | None = None

    def open(self) -> Opened:
        try:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=self._environment,
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(f"cannot run {self._command[0]}: {error.strerror}") from error
        return self.ask(self._opening, Opened, _START_S)

    def ask(self, request: Request, kind: type[T], patience_s: float) -> T:
        if not self._process:
            try:
                self.open()
            except WorkerLost as lost:
                raise InputError(f"the worker does not start again; {lost}") from None
        try:
            answer = self._exchange(request, patience_s)
        except BaseException:
            self.close()
            raise
        if not answer.problem:
            return msgspec.convert(answer.value, kind)
        self.close()
        if answer.refused:
            raise InputError(answer.problem)
        raise WorkerLost(Fault.CRASHED, answer.problem)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(BrokenPipeError), process:
                pass

    def _exchange(self, request: Request, patience_s: float) -> Answer:
        process: Any = self._process
        with suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(request) + b"\n")
            process.stdin.flush()
        if not select.select([process.stdout], [], [], patience_s)[0]:
            raise WorkerLost(Fault.HUNG, f"no answer in {patience_s:.0f} s")
        try:
            return msgspec.json.decode(process.stdout.readline(), type=Answer)
        except msgspec.DecodeError:
            raise WorkerLost(Fault.CRASHED, "the worker ended without an answer") from None
