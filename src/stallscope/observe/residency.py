"""Which pages of a file are in the page cache. Checking reads none of them."""

import ctypes
import mmap
import os
from functools import cache

# At most this many windows of this many pages are sampled, evenly spread over the file.
_WINDOWS = 512
_WINDOW_PAGES = 256
_LOWEST_BIT = bytes(value & 1 for value in range(256))


def resident_pages(path: str | os.PathLike[str]) -> bytes | None:
    """1 for each sampled page that is resident, else 0. Raises OSError.

    None where Linux would call every page resident: for a file that we neither own nor may write.
    """
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if os.geteuid() not in (0, status.st_uid) and not os.access(path, os.W_OK):
            return None
        return _mincore(descriptor, status.st_size) if status.st_size else b""
    finally:
        os.close(descriptor)


def _mincore(descriptor: int, size_bytes: int) -> bytes:
    libc, pages = _libc(), -(-size_bytes // mmap.PAGESIZE)
    # Python's own mmap gives the address of a writable mapping only.
    address = libc.mmap(None, size_bytes, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise _last_error()
    try:
        flags, found = ctypes.create_string_buffer(_WINDOW_PAGES), bytearray()
        for first in range(0, pages, max(-(-pages // _WINDOWS), _WINDOW_PAGES)):
            count = min(_WINDOW_PAGES, pages - first)
            if libc.mincore(address + first * mmap.PAGESIZE, count * mmap.PAGESIZE, flags):
                raise _last_error()
            found += flags.raw[:count]
        return bytes(found.translate(_LOWEST_BIT))
    finally:
        libc.munmap(address, size_bytes)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = pointer, size, number, number, number, ctypes.c_long
    libc.mmap.restype = pointer
    libc.mincore.argtypes = pointer, size, pointer
    libc.munmap.argtypes = pointer, size
    return libc


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
