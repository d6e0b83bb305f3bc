"""Short windows in which every kernel and copy is recorded."""

import threading
from collections import deque
from collections.abc import Iterator
from time import monotonic_ns

from stallscope.probe.collector import Collector
from stallscope.probe.cupti import Cupti, find_library
from stallscope.run.probe_tables import Kernel, KernelWindow, Pause, PauseKind, ProbeRow
from stallscope.run.spool import ProbeCommand

_STEPS = 16
_LONGEST_NS = 500_000_000
_WINDOWS_AT_STALLS = 3
# A stall begins with a step that takes this many times the usual, and this long.
_STALL_FACTOR = 5
_STALL_NS = 50_000_000
_COOLDOWN_NS = 2_000_000_000


class KernelWindows(Collector):
    """Costs nothing until it is `armed`. `lock` keeps the probe's thread out of CUDA meanwhile.

    A CUDA call there may hold the GIL while it waits for a launch, whose callback needs the GIL.
    """

    name = "kernel windows"

    def __init__(self, lock: threading.Lock) -> None:
        super().__init__()
        self.armed = False
        self._lock = lock
        self._cupti: Cupti | None = None
        # A deep model's window has more rows than the buffer holds.
        self._kernels: deque[list[Kernel]] = deque(maxlen=_WINDOWS_AT_STALLS)
        self._trigger, self._wanted = "", 0
        self._opened_ns = self._closed_ns = self._steps = 0
        self._last_ns, self._usual_ns = 0, 0.0

    def apply_order(self, order: ProbeCommand) -> None:
        self._wanted = {"now": 1, "stalls": _WINDOWS_AT_STALLS}.get(order.kernels, 0)
        if self._wanted:
            self._trigger, self._last_ns, self.armed = order.kernels, 0, True

    def drain(self) -> Iterator[ProbeRow]:
        rows = self.take()
        while self._kernels:
            yield from self._kernels.popleft()
        yield from rows

    def between_steps(self, has_work: bool) -> None:
        """In the engine's thread. An engine that runs out of work takes one more, empty, step."""
        with self.guarded():
            time_ns = monotonic_ns()
            if self._opened_ns:
                self._steps += 1
                if not has_work or self._steps > _STEPS or time_ns - self._opened_ns > _LONGEST_NS:
                    self._close(time_ns)
            elif has_work and self._wanted and self._is_due(time_ns):
                self._open(time_ns)
            self._last_ns = monotonic_ns() if has_work else 0
        self.armed = not self.failed and bool(self._opened_ns or self._wanted)

    def _is_due(self, time_ns: int) -> bool:
        if self._trigger == "now" or not self._last_ns:
            return self._trigger == "now"
        took_ns, usual_ns = time_ns - self._last_ns, self._usual_ns
        if usual_ns and took_ns > max(_STALL_FACTOR * usual_ns, _STALL_NS):
            return time_ns - self._closed_ns > _COOLDOWN_NS
        self._usual_ns += (took_ns - usual_ns) / 16 if usual_ns else took_ns
        return False

    def _open(self, time_ns: int) -> None:
        self._cupti = self._cupti or Cupti(find_library())
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._cupti.start()
        except Exception:
            self._lock.release()
            raise
        self._wanted, self._steps, self._opened_ns = self._wanted - 1, 0, monotonic_ns()
        self.buffer.append(Pause(self.pid, PauseKind.PROBE, "CUPTI", time_ns, self._opened_ns))

    def _close(self, time_ns: int) -> None:
        assert self._cupti
        try:
            self._kernels.append(self._cupti.stop(self.pid))
        finally:
            opened_ns, self._opened_ns, self._closed_ns = self._opened_ns, 0, monotonic_ns()
            self._lock.release()
        error_ns = self._cupti.clock_error_ns
        self.buffer.append(KernelWindow(self.pid, self._trigger, opened_ns, time_ns, error_ns))
        self.buffer.append(Pause(self.pid, PauseKind.PROBE, "CUPTI", time_ns, self._closed_ns))
