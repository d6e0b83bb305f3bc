"""CUDA events, put on the host's clock some steps later and without waiting for the device."""

import ctypes
import threading
from collections import deque
from contextlib import suppress
from time import monotonic_ns
from typing import Any

_EVENTS_IN_SET = 3
_ANCHOR_POLLS = 30
# Above the drift between two crystals, and the rounding of a 32-bit count of milliseconds.
_DRIFT = 50e-6
_RELAXED_CAPTURE = 2


class DeviceClock:
    """Events are measured from an anchor: one on an idle stream, which completes at once.

    Hold `lock` while calling anything but `take`.
    """

    def __init__(self, cuda: Any) -> None:
        self.lock = threading.Lock()
        self.stream = cuda.current_stream()
        self._cuda = cuda
        self._side_stream = cuda.Stream()
        self._free: deque[tuple[Any, ...]] = deque()
        self._anchor, self._spare = self._event(), self._event()
        self._anchor_ns = self._anchor_error_ns = 0
        self._prepared = False

    def take(self) -> tuple[Any, ...]:
        if self._free:
            return self._free.pop()
        return tuple(self._event() for _ in range(_EVENTS_IN_SET))

    def give_back(self, events: tuple[Any, ...]) -> None:
        self._free.append(events)

    def anchor(self) -> int | None:
        """Renews the anchor if that makes it closer. Returns its error, or None without one."""
        if not self._prepared:
            self._prepare_thread()
        before_ns = monotonic_ns()
        self._spare.record(self._side_stream)
        done = any(self._spare.query() for _ in range(_ANCHOR_POLLS))
        after_ns = monotonic_ns()
        error_ns = (after_ns - before_ns) // 2
        old_error_ns = self._anchor_error_ns + int((after_ns - self._anchor_ns) * _DRIFT)
        if done and (not self._anchor_ns or error_ns <= old_error_ns):
            self._anchor, self._spare = self._spare, self._anchor
            self._anchor_ns, self._anchor_error_ns = before_ns + error_ns, error_ns
            return error_ns
        return old_error_ns if self._anchor_ns else None

    def times_ns(self, events: tuple[Any, ...]) -> list[int]:
        """The events must have completed."""
        since_ms, anchor_ns = self._anchor.elapsed_time, self._anchor_ns
        return [anchor_ns + int(since_ms(event) * 1e6) for event in events]

    def _event(self) -> Any:
        return self._cuda.Event(enable_timing=True)

    def _prepare_thread(self) -> None:
        self._prepared = True
        self._cuda.set_device(self.stream.device)
        # Otherwise a query from this thread would invalidate a graph that another is capturing.
        with suppress(OSError):
            mode = ctypes.c_int(_RELAXED_CAPTURE)
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
