"""Keeps a watch under its cap on disk: the quiet segments go first, the costliest stalls last."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stallscope.run.watch import segment_name

# While one segment closes the next is open, and the summary and the page need room too.
SEGMENT_SHARE = 0.125
_CLOSED_SHARE = 0.55
_MAX_SEGMENTS = 2000
_BLOCK_BYTES = 4096


@dataclass
class _Kept:
    size_bytes: int
    priority: float


class Retention:
    def __init__(self, watch: Path, cap_bytes: int) -> None:
        self._watch, self._room_bytes = watch, cap_bytes * _CLOSED_SHARE
        self._kept: dict[int, _Kept] = {}
        self._last_cost_s = 0.0

    def add(self, number: int, cost_s: float) -> None:
        """`cost_s` is what its stalls took. The segments on both sides show how one came about."""
        if before := self._kept.get(number - 1):
            before.priority = max(before.priority, cost_s / 2)
        size_bytes = disk_bytes(self._watch / segment_name(number))
        self._kept[number] = _Kept(size_bytes, max(cost_s, self._last_cost_s / 2))
        self._last_cost_s = cost_s
        while self._kept and self._too_much():
            # The newest may yet turn out to lie before a stall.
            lowest = min(self._kept, key=lambda n: (n == number, self._kept[n].priority, n))
            del self._kept[lowest]
            shutil.rmtree(self._watch / segment_name(lowest), ignore_errors=True)

    def _too_much(self) -> bool:
        size_bytes = sum(kept.size_bytes for kept in self._kept.values())
        return size_bytes > self._room_bytes or len(self._kept) > _MAX_SEGMENTS


def disk_bytes(directory: Path) -> int:
    """In whole blocks, since a segment is many small files."""
    blocks = 1
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            size_bytes = disk_bytes(Path(entry)) if entry.is_dir() else entry.stat().st_size
            blocks += -(-size_bytes // _BLOCK_BYTES)
    return blocks * _BLOCK_BYTES
