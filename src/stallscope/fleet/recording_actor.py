"""The base of the actors that record: each writes run parts locally, for the driver to fetch."""

import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from stallscope.load.tally import Tally
from stallscope.run.catalogue import TABLES
from stallscope.run.clock import map_wall_clock, now_ns
from stallscope.run.manifest import MANIFEST_FILE, Ending, Manifest, MissingSignal
from stallscope.run.schema import file_name
from stallscope.run.writer import RunWriter

# After this long without contact, the driver and an actor each consider the other lost.
HEARTBEAT_TIMEOUT_S = 10.0
_FLUSH_EVERY_S = 0.5
TABLE_FILES = tuple(map(file_name, TABLES))

# A part's number, and a file's name in it.
File = tuple[int, str]


@dataclass(frozen=True)
class FileUpdates:
    """The bytes appended to each table's file, and each new manifest.

    `error` says why nothing more will come. `tally` is that of a worker's latest stage.
    """

    files: dict[File, bytes] = field(default_factory=dict)
    error: str = ""
    tally: Tally | None = None
    sending: bool = False


class RecordingActor:
    def __init__(self) -> None:
        self._folder: Path | None = None
        self._writers: dict[int, RunWriter] = {}
        self._lock = threading.RLock()
        self._silent_s, self._closed, self._error = 0.0, False, ""

    def read_clock(self) -> int:
        return now_ns()

    def folder(self) -> str:
        return str(self._folder or "")

    def read_updates(self, sizes: Mapping[File, int]) -> FileUpdates:
        """`sizes` is what the driver has, so a lost reply does no harm."""
        self._silent_s = 0.0
        with self._lock:
            self._flush()
            files = (
                read_new_bytes(self._folder, self._writers, sizes, self._closed)
                if self._folder
                else {}
            )
            return FileUpdates(files, self._error)

    def close(self, ending: Ending) -> None:
        with self._lock:
            if not self._closed:
                self._closed, missing = True, self._stop()
                for number, writer in self._writers.items():
                    writer.close(ending, missing.get(number, ()))

    def clear(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _open_part(self, number: int, manifest: Manifest) -> RunWriter:
        with self._lock:
            if not self._folder:
                self._folder = Path(tempfile.mkdtemp(prefix="stallscope-parts-"))
                threading.Thread(target=self._keep_flushing, daemon=True).start()
            own = replace(manifest, started_ns=now_ns(), wall_clock=map_wall_clock())
            self._writers[number] = RunWriter(self._folder / str(number), own)
            return self._writers[number]

    def _stop(self) -> dict[int, tuple[MissingSignal, ...]]:
        """Ends all that emits rows. Returns what each part could not see."""
        return {}

    def _flush(self) -> None:
        with self._lock:
            for writer in () if self._closed else self._writers.values():
                writer.flush()
                if writer.error:
                    self._error = f"it cannot write to {self._folder}: {writer.error.strerror}"

    def _keep_flushing(self) -> None:
        """Ray ends an actor whose driver dies, but needs a minute to notice a network partition."""
        while self._silent_s < HEARTBEAT_TIMEOUT_S and not self._closed:
            time.sleep(_FLUSH_EVERY_S)
            self._silent_s += _FLUSH_EVERY_S
            if self._silent_s > _FLUSH_EVERY_S:
                self._flush()
        if not self._closed:
            self._error = (
                f"it stopped after {HEARTBEAT_TIMEOUT_S:g} s without contact from the driver"
            )
            self.close(Ending.RECORDER_GONE)


def read_new_bytes(
    folder: Path, parts: Iterable[int], sizes: Mapping[File, int], closed: bool
) -> dict[File, bytes]:
    """In the order to write them: a manifest must come after the rows that it describes."""
    files = {}
    for part in parts:
        present = {path.name for path in (folder / str(part)).iterdir()}
        for name in filter(present.__contains__, TABLE_FILES):
            with (folder / str(part) / name).open("rb") as file:
                file.seek(sizes.get((part, name), 0))
                if gained := file.read():
                    files[part, name] = gained
        if closed or (part, MANIFEST_FILE) not in sizes:
            files[part, MANIFEST_FILE] = (folder / str(part) / MANIFEST_FILE).read_bytes()
    return files
