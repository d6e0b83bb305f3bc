"""Takes the lab's own files out of the page cache. The host's other caches stay as they are."""

import ctypes
import os
import re
import shutil
from pathlib import Path

from stallscope.errors import InputError

TABLE_BYTES = 512 * 2**20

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
