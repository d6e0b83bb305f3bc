"""A minimal `perf_event_open` binding: events that share one ring buffer."""

import ctypes
import errno
import fcntl
import mmap
import os
import platform
import struct
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

SOFTWARE, CPU_CLOCK, CONTEXT_SWITCHES, DUMMY = 1, 0, 3, 9
SAMPLE_IP, SAMPLE_TID, SAMPLE_TIME = 1, 1 << 1, 1 << 2
SAMPLE_CALLCHAIN, SAMPLE_IDENTIFIER = 1 << 5, 1 << 16
SAMPLE_ID_ALL, EXCLUDE_CALLCHAIN_USER, SWITCH_RECORDS = 1 << 18, 1 << 22, 1 << 26
RECORD_LOST, RECORD_SAMPLE, RECORD_SWITCH_CPU_WIDE = 2, 9, 15

_SYSCALLS = {"x86_64": 298, "aarch64": 241}
_USE_CLOCKID = 1 << 25
_CLOSE_ON_EXEC = 8
_SET_OUTPUT, _GET_ID = 0x2405, 0x80082407
# type, size, config, period, sample type, flags, config1, config2, clock
_ATTRIBUTES = struct.Struct("<IIQQQ8xQ8xQQ20xi16x")
_HEADER = struct.Struct("<IHH")
_HEAD_AT, _TAIL_AT = 1024, 1032


@dataclass(frozen=True)
class Event:
    """For a uprobe, `path` and `offset` say where it sits."""

    source: int
    config: int
    sample: int
    flags: int = 0
    path: str = ""
    offset: int = 0
    period: int = 1


class Ring:
    """The events of one thread, or of one CPU. A full ring drops records and never blocks."""

    def __init__(self, size_bytes: int, *, tid: int = -1, cpu: int = -1) -> None:
        self._size_bytes, self._where = size_bytes, (tid, cpu)
        self._descriptors: list[int] = []
        self._map: mmap.mmap | None = None

    def add(self, event: Event) -> int:
        """Returns the id that the event's samples carry."""
        self._descriptors.append(descriptor := _open(event, *self._where))
        if self._map:
            fcntl.ioctl(descriptor, _SET_OUTPUT, self._descriptors[0])
        else:
            self._map = mmap.mmap(descriptor, mmap.PAGESIZE + self._size_bytes)
        return int.from_bytes(fcntl.ioctl(descriptor, _GET_ID, bytes(8)), "little")

    def take(self) -> bytes:
        if not self._map:
            return b""
        with memoryview(self._map) as view, view.cast("Q") as words:
            head, tail = words[_HEAD_AT // 8], words[_TAIL_AT // 8]
            start = mmap.PAGESIZE + tail % self._size_bytes
            data = self._map[start : start + head - tail]
            data += self._map[mmap.PAGESIZE : mmap.PAGESIZE + head - tail - len(data)]
            words[_TAIL_AT // 8] = head
        return data

    def close(self) -> None:
        if self._map:
            self._map.close()
        # The kernel waits out a grace period for each uprobe, and several can share one.
        with ThreadPoolExecutor(max(len(self._descriptors), 1)) as pool:
            pool.map(os.close, self._descriptors)
        self._descriptors.clear()


def records(data: bytes) -> Iterator[tuple[int, int]]:
    """The kind of each record, and where its body starts."""
    at = 0
    while at < len(data):
        kind, _, size = _HEADER.unpack_from(data, at)
        yield kind, at + _HEADER.size
        at += max(size, _HEADER.size)


def explain_error(error: OSError) -> tuple[str, str]:
    """Why perf events could not be opened, and what the user can do about it."""
    if error.errno in (errno.EACCES, errno.EPERM):
        return "perf events are not allowed", "run as root; in a container, add CAP_SYS_ADMIN"
    reason = f"this kernel refuses them: {error.strerror}"
    return reason, "use a kernel with perf events and uprobes, outside a sandbox such as gVisor"


def _open(event: Event, tid: int, cpu: int) -> int:
    if platform.machine() not in _SYSCALLS:
        raise OSError(errno.ENOSYS, f"no perf events on {platform.machine()}")
    path = ctypes.create_string_buffer(os.fsencode(event.path))
    attributes = _ATTRIBUTES.pack(
        *(event.source, _ATTRIBUTES.size, event.config, event.period, event.sample),
        event.flags | _USE_CLOCKID,
        ctypes.addressof(path) if event.path else 0,
        event.offset,
        time.CLOCK_MONOTONIC,
    )
    numbers = map(ctypes.c_long, (tid, cpu, -1, _CLOSE_ON_EXEC))
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    descriptor: int = syscall(ctypes.c_long(_SYSCALLS[platform.machine()]), attributes, *numbers)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
