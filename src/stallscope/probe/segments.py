"""A probed process's spool directory, which keeps only the latest few segment files."""

import fcntl
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from stallscope.run.spool import COMMAND_FILE, LOCK_FILE, ProbeCommand, segment_path

SEGMENT_BYTES = 8 * 2**20
KEPT_SEGMENTS = 4

_PREFIX = "stallscope-probe-"
_LOCKED_WITHIN_S = 60


class Segments:
    def __init__(self, parent: Path) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(parent)
        self.directory = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self._lock = (self.directory / LOCK_FILE).open("wb")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._number = self._size_bytes = 0
        self._token = ""

    @property
    def full(self) -> bool:
        return self._size_bytes >= SEGMENT_BYTES

    def append(self, frame: bytes) -> None:
        if frame:
            with segment_path(self.directory, self._number).open("ab") as file:
                file.write(frame)
            self._size_bytes += len(frame)

    def begin_next(self, frame: bytes) -> None:
        self._number += 1
        self._size_bytes = 0
        segment_path(self.directory, self._number - KEPT_SEGMENTS).unlink(missing_ok=True)
        segment_path(self.directory, self._number).write_bytes(frame)

    def new_order(self) -> ProbeCommand | None:
        try:
            order = msgspec.json.decode(
                (self.directory / COMMAND_FILE).read_bytes(), type=ProbeCommand
            )
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        known, self._token = self._token, order.token
        return None if order.token == known else order

    def remove(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """A process that is killed leaves its directory behind, with the lock free."""
    for lock in parent.glob(f"{_PREFIX}*/{LOCK_FILE}"):
        with suppress(OSError), os.fdopen(os.open(lock, os.O_RDONLY | os.O_NONBLOCK)) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.time() - lock.stat().st_mtime > _LOCKED_WITHIN_S:
                shutil.rmtree(lock.parent)
