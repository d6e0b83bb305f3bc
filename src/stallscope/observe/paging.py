"""The host's free memory, its disks, and the files that the server's page faults come from."""

import os
import re
from contextlib import suppress
from pathlib import Path

from stallscope.observe import files
from stallscope.observe.residency import resident_pages
from stallscope.observe.threads import Threads
from stallscope.observe.tree import ProcessTree
from stallscope.run.clock import NS_PER_S, now_ns
from stallscope.run.memory_tables import Disk, HostMemory, MappedFile
from stallscope.run.tables import UNKNOWN, Emit

_MEMORY_FIELDS = ("MemAvailable", "Cached", "Unevictable", "Shmem")
_MAPPING = re.compile(r"^(\w+)-(\w+) \S+ \S+ (?!00:00)\S+ [1-9]\d* +(/(?!dev/).*)$", re.MULTILINE)
_MIN_MAPPED_BYTES = 8 * 2**20
_MAX_FILES = 64
_NOTABLE_FAULTS = 3
_LIST_EVERY_NS = 30 * NS_PER_S
# The next scan waits this many times the duration of the last.
_BACKOFF_FACTOR = 100


def sample_free_memory(emit: Emit) -> None:
    sizes = files.sizes(files.read("/proc/meminfo"))
    emit(HostMemory(now_ns(), *(sizes.get(name, UNKNOWN) for name in _MEMORY_FIELDS)))


class Disks:
    """A row for each disk that did something since its last."""

    def __init__(self) -> None:
        self._counts: dict[str, tuple[int, int]] = {}
        self._names: set[str] = set()
        with suppress(OSError):
            self._names = {disk.name for disk in Path("/sys/block").iterdir()}

    def sample(self, emit: Emit) -> None:
        for line in files.read("/proc/diskstats").splitlines():
            _, _, name, *fields = line.split()
            if name in self._names:
                # Reads, writes and, since Linux 5.5, flushes.
                done = sum(int(fields[at]) for at in (0, 4, 15) if at < len(fields))
                took_ms = sum(int(fields[at]) for at in (3, 7, 16) if at < len(fields))
                if done and self._counts.get(name) != (done, took_ms):
                    self._counts[name] = done, took_ms
                    emit(Disk(now_ns(), name, done, took_ms * 1_000_000))


class MappedFiles:
    """Page-cache residency of mapped files, scanned only while the server takes major faults."""

    def __init__(self, tree: ProcessTree, threads: Threads) -> None:
        self._tree, self._threads = tree, threads
        self._faults = self._next_scan_ns = self._list_again_ns = 0
        self._files: dict[str, Path] = {}
        self._pages: dict[str, bytes] = {}

    def sample(self, emit: Emit) -> None:
        started_ns = now_ns()
        if self._threads.major_faults - self._faults < _NOTABLE_FAULTS:
            return
        if started_ns < self._next_scan_ns:
            return
        self._faults = self._threads.major_faults
        if started_ns >= self._list_again_ns:
            self._files, self._list_again_ns = self._list(), started_ns + _LIST_EVERY_NS
            self._pages = {path: self._pages[path] for path in self._files.keys() & self._pages}
        listed_ns, compared = now_ns(), bool(self._pages)
        for path, file in self._files.items():
            with suppress(OSError):
                self._scan(path, file, emit)
        # A first scan shows no change, so the second does not wait.
        self._next_scan_ns = listed_ns + (now_ns() - listed_ns) * _BACKOFF_FACTOR * compared

    def _list(self) -> dict[str, Path]:
        """Each file as the server names it, and as we reach it if it is in a container."""
        mapped: dict[str, tuple[int, Path]] = {}
        for pid in self._tree.engine_pids():
            for start, end, path in _MAPPING.findall(files.read_all(f"/proc/{pid}/maps")):
                size = int(end, 16) - int(start, 16) + mapped.get(path, (0,))[0]
                mapped[path] = size, Path(f"/proc/{pid}/root{path}")
        largest = sorted(mapped, key=lambda path: -mapped[path][0])[:_MAX_FILES]
        return {
            path: mapped[path][1]
            for path in largest
            if mapped[path][0] >= _MIN_MAPPED_BYTES and os.path.isfile(mapped[path][1])  # noqa: PTH113
        }

    def _scan(self, path: str, file: Path, emit: Emit) -> None:
        if not (pages := resident_pages(file)):
            return
        before, self._pages[path] = self._pages.get(path, pages), pages
        loaded = (int.from_bytes(pages) & ~int.from_bytes(before)).bit_count()
        size = file.stat().st_size
        resident, loaded = (count * size // len(pages) for count in (pages.count(1), loaded))
        emit(MappedFile(now_ns(), path, size, resident, loaded))
