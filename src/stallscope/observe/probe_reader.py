"""Copies what the probe writes in the server's processes into the run."""

import threading
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from stallscope.observe import files
from stallscope.observe.poller import Poller
from stallscope.run.probe_tables import (
    EngineMember,
    EngineSetting,
    Memory,
    ProbeNotice,
    ProbeRow,
    Sequence,
)
from stallscope.run.spool import (
    LOCK_FILE,
    MAX_FRAME_BYTES,
    MOST_STACKS_S,
    ProbeCommand,
    segment_numbers,
    segment_path,
    send_command,
    take_frames,
)
from stallscope.run.tables import Emit

PROBE_SIGNAL = "some of the probe's records"

_ANSWER_WITHIN_S = 3.0
# Each segment repeats them.
_SNAPSHOT_ROWS = (EngineMember, EngineSetting, Memory, ProbeNotice, Sequence)


class Spool:
    """The directory of one probed process."""

    def __init__(self, pid: int, directory: Path) -> None:
        self.pid, self.directory = pid, directory
        self._number = self._offset = self._newest = 0
        self._buffer = bytearray()
        self._snapshot_rows: set[ProbeRow] = set()

    def order(self, order: ProbeCommand) -> None:
        self._newest = max(segment_numbers(self.directory), default=0)
        self._number = self._number or self._newest + 1
        send_command(self.directory, order)

    def answered(self) -> bool:
        return segment_path(self.directory, self._newest + 1).exists()

    def read(self) -> list[ProbeRow]:
        """Raises OSError if a segment was gone before it was read, and ValueError for a bad one."""
        rows: list[ProbeRow] = []
        # Listed first: a segment that has a successor is whole.
        numbers = [n for n in segment_numbers(self.directory) if n >= self._number]
        for number in range(self._number, max(numbers, default=0) + 1):
            if number > self._number:
                self._number, self._offset, self._buffer = number, 0, bytearray()
            if not (path := segment_path(self.directory, number)).is_file():
                self._number, self._offset, self._buffer = numbers[-1], 0, bytearray()
                raise FileNotFoundError("the recorder fell behind the probe")
            with path.open("rb") as file:
                file.seek(self._offset)
                self._buffer += file.read(MAX_FRAME_BYTES)
                self._offset = file.tell()
            rows += filter(self._is_new, take_frames(self._buffer))
        # In a container the process knows itself by another id.
        return [r if r.pid == self.pid else msgspec.structs.replace(r, pid=self.pid) for r in rows]

    def _is_new(self, row: ProbeRow) -> bool:
        if not isinstance(row, _SNAPSHOT_ROWS):
            return True
        known = row in self._snapshot_rows
        self._snapshot_rows.add(row)
        return not known


def find_spools(pids: Iterable[int]) -> list[Spool]:
    # A forked child holds its parent's lock too. Parents come first, and keep it.
    owners: dict[str, int] = {}
    for pid in pids:
        for path in files.opened_by(pid):
            if path.endswith(f"/{LOCK_FILE}"):
                owners.setdefault(path, pid)
    return [Spool(pid, Path(f"/proc/{pid}/root{path}").parent) for path, pid in owners.items()]


class ProbeReader(Poller):
    every_s = 0.25

    def __init__(self, spools: list[Spool], *, stacks: bool = False) -> None:
        super().__init__()
        self._spools, self._stacks_s = spools, MOST_STACKS_S * stacks
        self._lock = threading.Lock()

    def open(self) -> bool:
        self.order(ProbeCommand(stacks_s=self._stacks_s))
        return True

    def ask_for_kernels(self, when: str) -> None:
        """Stacks are sampled only while the load runs, which it does not for a window `now`."""
        self.order(ProbeCommand(kernels=when, stacks_s=self._stacks_s * (when != "now")))

    def order(self, order: ProbeCommand) -> None:
        """Returns once every process has flushed its rows so far and applied the order."""
        with self._lock:
            waiting = [spool for spool in self._spools if self._send(spool, order)]
            deadline = time.monotonic() + _ANSWER_WITHIN_S
            while waiting and time.monotonic() < deadline:
                time.sleep(0.002)
                waiting = [s for s in waiting if not s.answered() and s.directory.exists()]
            for spool in waiting:
                self._note_loss(spool, "its probe does not answer, as after a full disk")

    def poll(self, emit: Emit) -> None:
        for spool in self._spools:
            try:
                for row in spool.read():
                    emit(row)
            except (OSError, ValueError) as error:
                self._note_loss(spool, getattr(error, "strerror", None) or str(error))

    def close(self, emit: Emit) -> None:
        # This order also cancels kernel windows that are still pending.
        self.order(ProbeCommand())
        self.poll(emit)

    def _send(self, spool: Spool, order: ProbeCommand) -> bool:
        try:
            spool.order(order)
        except OSError as error:
            self._note_loss(spool, f"cannot write to its directory: {error.strerror}")
            return False
        return True

    def _note_loss(self, spool: Spool, reason: str) -> None:
        self.note_missing(PROBE_SIGNAL, f"process {spool.pid}: {reason}", "see the server's log")
