"""Python stacks from py-spy, taken while the load's streams are stalled."""

import os
import shutil
import subprocess
import sysconfig
from contextlib import closing

import msgspec

from stallscope.extras import install_command
from stallscope.observe import files
from stallscope.observe.deep.libraries import LibrarySampler
from stallscope.observe.poller import Poller
from stallscope.observe.procstat import parse_stat
from stallscope.run.clock import NS_PER_S, now_ns
from stallscope.run.deep_tables import Stack
from stallscope.run.tables import Chunk, Emit, Outcome, Request, Row

STACKS_SIGNAL = "Python stacks"

_STALL_NS = 150_000_000
_STALL_FACTOR = 5
_COOLDOWN_NS = 250_000_000
# For native frames py-spy stops a PyTorch process for most of a second, so only in a hang.
_NATIVE_AFTER_NS = 10 * NS_PER_S
_TIMEOUT_S = 5.0
_MAX_FRAMES = 64
_MAX_STACKS = 200


def find_py_spy() -> str | None:
    places = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return shutil.which("py-spy", path=places)


class StallDetector:
    """Passes the load's rows on to `emit`, and tracks how long no token has arrived."""

    def __init__(self, emit: Emit) -> None:
        self.last_ns = 0
        self._emit = emit
        self._open = 0
        self._usual_ns = 0.0

    def emit(self, row: Row) -> None:
        self._emit(row)
        if type(row) is Chunk:
            # Weighted towards long gaps: those between the tokens of one step are near zero.
            gap_ns = (time_ns := now_ns()) - self.last_ns
            self._usual_ns += (gap_ns - self._usual_ns) / (8 if gap_ns > self._usual_ns else 64)
            self.last_ns = time_ns
        elif type(row) is Request:
            self.last_ns = self.last_ns if self._open else now_ns()
            self._open += 1
        elif type(row) is Outcome:
            self._open -= 1

    def stalled_ns(self) -> int:
        silent_ns = now_ns() - self.last_ns if self._open > 0 else 0
        return silent_ns if silent_ns > max(_STALL_NS, _STALL_FACTOR * self._usual_ns) else 0


class _Frame(msgspec.Struct):
    name: str
    filename: str
    short_filename: str | None = None
    line: int = 0


class _Thread(msgspec.Struct):
    frames: list[_Frame]
    os_thread_id: int | None = None
    thread_name: str | None = None


class Stacks(Poller):
    every_s = 0.05

    def __init__(self, pids: list[int], stall_detector: StallDetector) -> None:
        super().__init__()
        self._pids, self._stall_detector = pids, stall_detector
        self._program = find_py_spy() or ""
        self._taken = self._next_dump_ns = self._native_in_ns = 0

    def open(self) -> bool:
        if not self._program:
            self.note_missing(STACKS_SIGNAL, "py-spy is missing", install_command("deep"))
            return False
        problems = {pid: self._dump(pid, native=False) for pid in self._pids}
        self._pids = [pid for pid, result in problems.items() if isinstance(result, Stack)]
        if not self._pids:
            reason = f"py-spy says: {next(iter(problems.values()), 'no process')}"
            self.note_missing(
                STACKS_SIGNAL, reason, "they need a Python engine, and root or CAP_SYS_PTRACE"
            )
        return bool(self._pids)

    def poll(self, emit: Emit) -> None:
        stalled_ns, began_ns = self._stall_detector.stalled_ns(), self._stall_detector.last_ns
        if not stalled_ns or now_ns() < self._next_dump_ns or self._taken >= _MAX_STACKS:
            return
        native = stalled_ns > _NATIVE_AFTER_NS and began_ns != self._native_in_ns
        self._native_in_ns = began_ns if native else self._native_in_ns
        for pid in self._pids:
            if isinstance(stack := self._dump(pid, native), Stack):
                self._taken += 1
                emit(stack)
        self._next_dump_ns = now_ns() + max(_COOLDOWN_NS, stalled_ns // 4)

    def _dump(self, pid: int, native: bool) -> Stack | str:
        """A string says why there is no stack."""
        command = [self._program, "dump", "--json", "--pid", str(pid)]
        stat, start_ns = parse_stat(files.read(f"/proc/{pid}/task/{pid}/stat")), now_ns()
        try:
            with closing(LibrarySampler(pid)) as sampler:
                done = subprocess.run(
                    [*command, "--native" if native else "--nonblocking"],
                    capture_output=True,
                    timeout=_TIMEOUT_S,
                    check=False,
                )
                library = sampler.busiest()
            if done.returncode:
                return done.stderr.decode(errors="replace").strip().partition("\n")[0][:200]
            threads = msgspec.json.decode(done.stdout, type=list[_Thread])
        except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
            return type(error).__name__
        main = [t for t in threads if t.os_thread_id == pid or t.thread_name == "MainThread"]
        frames = "\n".join(map(_line, main[0].frames[:_MAX_FRAMES])) if main else ""
        on_cpu = bool(stat and stat.state == "R")
        return Stack(pid, start_ns, now_ns(), on_cpu, library, native, frames)


def _line(frame: _Frame) -> str:
    """Without the directories, which may name the user."""
    file = "/".join((frame.short_filename or frame.filename).split("/")[-2:])
    return f"{frame.name[:200]} ({file}{f':{frame.line}' if frame.line else ''})"
