"""CUDA events, put on the host's clock some steps later and without waiting for the device.

The driver is called directly: PyTorch's events make several driver calls for each of these.
"""

import ctypes
import threading
from collections import deque
from ctypes import byref, c_void_p
from time import monotonic_ns

DRIVER = "libcuda.so.1"

Events = tuple[c_void_p, ...]

_EVENTS_IN_SET = 3
_ANCHOR_POLLS = 40
# Above the drift between two crystals, and the rounding of a 32-bit count of milliseconds.
_DRIFT = 50e-6
_NOT_READY = 600
_NON_BLOCKING_STREAM = 1
_RELAXED_CAPTURE = 2


class CudaError(Exception):
    pass


class DeviceClock:
    """Events are measured from an anchor: one on an idle stream, which completes at once.

    The engine's thread creates the clock, and may `take` and `record`. Hold `lock` for the rest.
    """

    def __init__(self, stream: int) -> None:
        self.lock = threading.Lock()
        self.stream = c_void_p(stream)
        # These calls keep the GIL: handing it over would cost more than they do.
        self._driver = ctypes.PyDLL(DRIVER)
        self.record = self._driver.cuEventRecord
        self._context, self._side_stream = c_void_p(), c_void_p()
        self._call("cuCtxGetCurrent", byref(self._context))
        self._call("cuStreamCreate", byref(self._side_stream), _NON_BLOCKING_STREAM)
        self._free: deque[Events] = deque()
        self._anchor, self._spare = self._event(), self._event()
        self._anchor_ns = self._anchor_error_ns = 0
        self._ms = ctypes.c_float()

    def take(self) -> Events:
        if self._free:
            return self._free.pop()
        return tuple(self._event() for _ in range(_EVENTS_IN_SET))

    def release(self, events: Events) -> None:
        self._free.append(events)

    def is_done(self, event: c_void_p) -> bool:
        if (status := self._driver.cuEventQuery(event)) not in (0, _NOT_READY):
            raise CudaError(f"cuEventQuery failed with status {status}")
        return not status

    def anchor(self) -> int | None:
        """Renews the anchor if that lowers its error. Returns the error, or None if unset."""
        self._call("cuCtxSetCurrent", self._context)
        # Otherwise a query from this thread would invalidate a graph that another is capturing.
        self._call("cuThreadExchangeStreamCaptureMode", byref(ctypes.c_int(_RELAXED_CAPTURE)))
        before_ns = monotonic_ns()
        self._call("cuEventRecord", self._spare, self._side_stream)
        done = any(self.is_done(self._spare) for _ in range(_ANCHOR_POLLS))
        after_ns = monotonic_ns()
        error_ns = (after_ns - before_ns) // 2
        old_error_ns = self._anchor_error_ns + int((after_ns - self._anchor_ns) * _DRIFT)
        if done and (not self._anchor_ns or error_ns <= old_error_ns):
            self._anchor, self._spare = self._spare, self._anchor
            self._anchor_ns, self._anchor_error_ns = before_ns + error_ns, error_ns
            return error_ns
        return old_error_ns if self._anchor_ns else None

    def times_ns(self, events: Events) -> list[int]:
        """The events must be done."""
        elapsed, ms, times_ns = self._driver.cuEventElapsedTime, self._ms, []
        for event in events:
            if status := elapsed(byref(ms), self._anchor, event):
                raise CudaError(f"cuEventElapsedTime failed with status {status}")
            times_ns.append(self._anchor_ns + int(ms.value * 1e6))
        return times_ns

    def _event(self) -> c_void_p:
        event = c_void_p()
        self._call("cuEventCreate", byref(event), 0)
        return event

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            raise CudaError(f"{function} failed with status {status}")
