"""Samples the Python stacks of a server without the probe, through py-spy. It pauses nothing."""

import itertools
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from stallscope.observe.deep.stacks import find_py_spy
from stallscope.observe.poller import Poller
from stallscope.run.clock import now_ns
from stallscope.run.probe_tables import StackFrame, StackSample
from stallscope.run.spool import MOST_STACKS_S
from stallscope.run.tables import UNKNOWN, Emit, Row

_RATE_PER_S = 50
_TIMEOUT_S = 8.0
_MAX_NAME = 160
_INSTALLED = re.compile(r".*/(?:site-packages|dist-packages|lib/python3\.\d+t?)/(.+)")
_ENGINE_SOURCE = re.compile(r".*/((?:vllm|sglang)/.+)")
# From outside, a hardware plugin can be told only by its name.
_PLATFORMS = ("vllm_", "sglang_")


class _Place(msgspec.Struct):
    filename: str


class _Event(msgspec.Struct):
    """A frame begins or ends, `ts` microseconds after the start."""

    name: str
    ph: str
    ts: float
    tid: int
    args: _Place


class SampledStacks(Poller):
    def __init__(self, pids: list[int]) -> None:
        super().__init__()
        self._pids, self._stack = pids, ExitStack()
        self._running: list[tuple[int, int, Path, subprocess.Popen[bytes]]] = []

    def open(self) -> bool:
        if not (program := find_py_spy()):
            return False
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        for pid in self._pids:
            file, quiet = folder / f"{pid}.json", subprocess.DEVNULL
            command = [
                *(program, "record", f"--pid={pid}", f"--output={file}", "--format=chrometrace"),
                *(f"--rate={_RATE_PER_S}", f"--duration={MOST_STACKS_S:.0f}"),
                *("--nonblocking", "--idle", "--nolineno"),
            ]
            process = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
            self._running.append((pid, now_ns(), file, process))
        return True

    def poll(self, emit: Emit) -> None:
        """py-spy writes its file when it ends."""

    def close(self, emit: Emit) -> None:
        with self._stack:
            for *_, process in self._running:
                process.send_signal(signal.SIGINT)
            for pid, start_ns, file, process in self._running:
                with suppress(OSError, subprocess.TimeoutExpired, msgspec.DecodeError):
                    process.wait(_TIMEOUT_S)
                    for row in rows_of(pid, start_ns, file.read_bytes()):
                        emit(row)
                process.kill()
                process.wait()


def rows_of(pid: int, start_ns: int, trace: bytes) -> Iterator[Row]:
    """Of the main thread, which is the one that `threading` did not start."""
    events = msgspec.json.decode(trace, type=list[_Event])
    roots = {event.tid: event.args.filename for event in reversed(events)}
    main = next((tid for tid, file in roots.items() if not file.endswith("threading.py")), None)
    numbers: dict[tuple[int, str, str], int] = {}
    stack, since_ns = [UNKNOWN], start_ns
    for ts, changes in itertools.groupby((e for e in events if e.tid == main), lambda e: e.ts):
        time_ns = start_ns + round(ts * 1000)
        if len(stack) > 1:
            yield StackSample(pid, since_ns, time_ns, stack[-1])
        since_ns = time_ns
        for event in changes:
            if event.ph != "B":
                del stack[max(len(stack) - 1, 1) :]
                continue
            module = _module(event.args.filename)
            if (key := (stack[-1], module, event.name[:_MAX_NAME])) not in numbers:
                numbers[key] = len(numbers)
                yield StackFrame(pid, numbers[key], *key, module.startswith(_PLATFORMS))
            stack.append(numbers[key])


def _module(filename: str) -> str:
    """Of a file outside an installation, only the name: its directories may name the user."""
    if filename.startswith("<"):
        return ""
    path = filename.removesuffix(".py").removesuffix("/__init__")
    installed = _INSTALLED.search(path) or _ENGINE_SOURCE.search(path)
    return (installed[1] if installed else path.rpartition("/")[2]).replace("/", ".")[:_MAX_NAME]
