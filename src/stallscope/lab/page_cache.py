"""Files for the paging and disk faults. Only their own pages are ever evicted."""

import ctypes
import mmap
import os
import random
import re
import shutil
import time
from functools import cache
from pathlib import Path

from stallscope.errors import InputError

TABLE_BYTES = 2**31
ROW_BYTES = 4096

_TIMED_ROWS = 300
_PROCESS_MADVISE = 440
_MADV_PAGEOUT = 21


def private_copy(source: Path, target: Path) -> Path:
    """A page that another process maps, or that is dirty, cannot be paged out."""
    shutil.copyfile(source, target)
    with target.open("rb") as file:
        os.fsync(file.fileno())
    return target


def write_table(target: Path) -> Path:
    with target.open("wb") as file:
        block = os.urandom(2**20)
        for _ in range(TABLE_BYTES // len(block)):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
    return target


def random_rows(size_bytes: int, count: int) -> list[int]:
    return random.sample(range(0, size_bytes, ROW_BYTES), count)


def transfer_rows(table: Path, count: int, how: str) -> None:
    """Reads rows past the page cache, or writes them through it."""
    row, flags = mmap.mmap(-1, ROW_BYTES), os.O_DIRECT if how == "read" else os.O_DSYNC
    with os.fdopen(os.open(table, os.O_RDWR | flags), "rb+", buffering=0) as file:
        for start in random_rows(TABLE_BYTES, count):
            (os.preadv if how == "read" else os.pwritev)(file.fileno(), [row], start)


@cache
def rows_per_s(table: Path, how: str) -> float:
    """Disks differ by a factor of a hundred, so a fault is drawn as a time."""
    start_s = time.monotonic()
    transfer_rows(table, _TIMED_ROWS, how)
    return _TIMED_ROWS / (time.monotonic() - start_s)


def page_out(pid: int, file: Path) -> None:
    """Evicts a file that the process maps, which POSIX_FADV_DONTNEED would leave resident."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    libc, handle = ctypes.CDLL(None, use_errno=True), os.pidfd_open(pid)
    try:
        for low, high in re.findall(rf"^(\w+)-(\w+) .* {re.escape(str(file))}$", maps, re.M):
            span = (ctypes.c_size_t * 2)(int(low, 16), int(high, 16) - int(low, 16))
            if libc.syscall(_PROCESS_MADVISE, handle, span, 1, _MADV_PAGEOUT, 0) < 0:
                raise InputError(f"cannot page out {file}: {os.strerror(ctypes.get_errno())}")
    finally:
        os.close(handle)
