"""CUPTI's records of kernels and copies, through the library that PyTorch has loaded."""

import ctypes
import re
import struct
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from time import monotonic_ns
from typing import Any

from stallscope.probe import cuda_events
from stallscope.run.probe_tables import Kernel

# Never GRAPH_TRACE: enabled after the graphs were built, it crashes the server in cuGraphLaunch.
_MEMCPY, _CONCURRENT_KERNEL = 1, 10
_FORCED = 1
_BUFFER_BYTES = 8 * 2**20
_MAX_BUFFERS = 4
# The leading fields of CUpti_ActivityKernel9 and 10, and of CUpti_ActivityMemcpy5 and 6:
# start, end, device, stream, correlation and name; kind, bytes, start, end, device, stream, ...
_KERNEL = struct.Struct("<16xQQ8xI4xI40xI8xQ")
_COPY = struct.Struct("<4xB3xQQQI4xII")
_KNOWN_MAJORS = ("12", "13")
# That of CUDA 12.6. With an older one, attaching again crashes a process that has graphs.
_DETACHES_SINCE = 24
_DRIVER_DOMAIN, _DRIVER_GET_VERSION, _CALL_EXIT = 1, 2, 1
_COPY_NAMES = {1: "Memcpy HtoD", 2: "Memcpy DtoH", 8: "Memcpy DtoD", 10: "Memcpy PtoP"}

_SIZE, _POINTER = ctypes.c_size_t, ctypes.c_void_p
_Requested = ctypes.CFUNCTYPE(None, *map(ctypes.POINTER, (_POINTER, _SIZE, _SIZE)))
_Completed = ctypes.CFUNCTYPE(None, _POINTER, ctypes.c_uint32, _POINTER, _SIZE, _SIZE)
_Called = ctypes.CFUNCTYPE(None, _POINTER, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_int))


class CuptiError(Exception):
    pass


def find_library() -> str:
    found = re.search(r"/\S*libcupti\S*\.so\.(\d+)\S*", Path("/proc/self/maps").read_text())
    if not found:
        raise CuptiError("PyTorch has loaded no libcupti")
    if found[1] not in _KNOWN_MAJORS:
        raise CuptiError(f"the records of CUPTI {found[1]} are not known")
    return found[0]


class Cupti:
    """Start and stop it from the engine's own thread, between two steps, and never free it."""

    def __init__(self, library: str) -> None:
        self._library, self._driver = ctypes.CDLL(library), ctypes.CDLL(cuda_events.DRIVER)
        # With the GIL held, no thread can wait for CUPTI while it keeps the GIL from us.
        self._finalize = ctypes.PyDLL(library).cuptiFinalize
        self._buffers: dict[int, ctypes.Array[ctypes.c_uint64]] = {}
        self._filled: deque[tuple[int, int]] = deque()
        self._callbacks = _Requested(self._buffer_requested), _Completed(self._buffer_completed)
        self._on_driver_call = _Called(self._driver_called)
        self._offset_ns = self.clock_error_ns = 0
        self._call("cuptiGetVersion", ctypes.byref(version := ctypes.c_uint32()))
        if version.value < _DETACHES_SINCE:
            raise CuptiError("before CUDA 12.6, CUPTI would leave the server slower")

    def start(self) -> None:
        # Each time, since PyTorch's profiler registers its own.
        self._call("cuptiActivityRegisterCallbacks", *self._callbacks)
        for kind in (_CONCURRENT_KERNEL, _MEMCPY):
            self._call("cuptiActivityEnable", kind)
        self.clock_error_ns, self._offset_ns = min(self._compare_clocks() for _ in range(3))

    def stop(self, pid: int) -> list[Kernel]:
        """Reads the records first, since their names are CUPTI's memory."""
        self._driver.cuCtxSynchronize()
        for kind in (_CONCURRENT_KERNEL, _MEMCPY):
            self._call("cuptiActivityDisable", kind)
        self._call("cuptiActivityFlushAll", _FORCED)
        try:
            return list(self._records(pid))
        finally:
            self._detach()

    def _detach(self) -> None:
        """Graphs launch slower until then. It is only safe at the exit of a call to the driver."""
        subscriber = _POINTER()
        # It takes one subscriber. Another profiler has attached it then, and still needs it.
        if not self._library.cuptiSubscribe(ctypes.byref(subscriber), self._on_driver_call, None):
            self._call("cuptiEnableCallback", 1, subscriber, _DRIVER_DOMAIN, _DRIVER_GET_VERSION)
            self._driver.cuDriverGetVersion(ctypes.byref(ctypes.c_int()))

    def _driver_called(self, _user: int, _domain: int, _function: int, site: Any) -> None:
        if site[0] == _CALL_EXIT:
            self._finalize()

    def _records(self, pid: int) -> Iterator[Kernel]:
        name_at = cache(_name_at)
        while self._filled:
            address, size_bytes = self._filled.popleft()
            record = _POINTER()
            arguments = _POINTER(address), _SIZE(size_bytes), ctypes.byref(record)
            data = memoryview(self._buffers[address]).cast("B")
            while self._library.cuptiActivityGetNextRecord(*arguments) == 0:
                kernel = self._read(pid, data[(record.value or 0) - address :], name_at)
                if kernel and self._offset_ns < kernel.start_ns <= kernel.end_ns:
                    yield kernel
            del self._buffers[address]

    def _read(self, pid: int, data: memoryview, name_at: Callable[[int], str]) -> Kernel | None:
        kind, shift = int.from_bytes(data[:4], "little"), self._offset_ns
        if kind == _CONCURRENT_KERNEL:
            start, end, *place, name = _KERNEL.unpack_from(data)
            return Kernel(
                pid, name_at(name), place[0], place[1], place[2], start + shift, end + shift
            )
        if kind == _MEMCPY:
            direction, size_bytes, start, end, *place = _COPY.unpack_from(data)
            name = _COPY_NAMES.get(direction, "Memcpy")
            return Kernel(
                pid, name, place[0], place[1], place[2], start + shift, end + shift, size_bytes
            )
        return None

    def _compare_clocks(self) -> tuple[int, int]:
        cupti_ns, before_ns = ctypes.c_uint64(), monotonic_ns()
        self._call("cuptiGetTimestamp", ctypes.byref(cupti_ns))
        error_ns = (monotonic_ns() - before_ns) // 2
        return error_ns, before_ns + error_ns - cupti_ns.value

    def _buffer_requested(self, address: Any, *sizes: Any) -> None:
        """A null address makes CUPTI drop records."""
        address[0], sizes[0][0], sizes[1][0] = None, 0, 0
        if len(self._buffers) < _MAX_BUFFERS:
            buffer = (ctypes.c_uint64 * (_BUFFER_BYTES // 8))()
            self._buffers[ctypes.addressof(buffer)] = buffer
            address[0], sizes[0][0] = ctypes.addressof(buffer), _BUFFER_BYTES

    def _buffer_completed(
        self, _context: int, _stream: int, address: int, _size: int, valid: int
    ) -> None:
        if address in self._buffers:
            self._filled.append((address, valid))

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise CuptiError(f"{function} failed with status {status}")


def _name_at(address: int) -> str:
    """Demangled, as in a trace file."""
    name = ctypes.string_at(address) if address else b""
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = _POINTER
    if name.startswith(b"_Z") and (plain := demangle(name, None, None, None)):
        name = ctypes.string_at(plain)
        ctypes.CDLL(None).free(_POINTER(plain))
    return name.decode(errors="replace")
