"""Lag in the API server's event loop, which every request and every token passes through."""

import asyncio
from time import monotonic_ns, thread_time_ns

from stallscope.probe.collector import Collector, Unavailable
from stallscope.run.clock import NS_PER_S
from stallscope.run.probe_tables import LoopTick

_TICK_NS = 20_000_000
# An idle loop writes nothing. Its timers count whole milliseconds.
_MIN_RUN_NS = 1_000_000
_MIN_LATE_NS = 3_000_000


class LoopLag(Collector):
    name = "event loop lag"

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._loop = loop

    def attach(self) -> None:
        ticking = [True]

        def arm() -> None:
            self._loop.call_later(_TICK_NS / NS_PER_S, tick, monotonic_ns(), thread_time_ns())

        def tick(since_ns: int, ran_ns: int) -> None:
            time_ns, run_ns = monotonic_ns(), thread_time_ns() - ran_ns
            late_ns = max(time_ns - since_ns - _TICK_NS, 0)
            if run_ns >= _MIN_RUN_NS or late_ns >= _MIN_LATE_NS:
                self.buffer.append(LoopTick(self.pid, since_ns, time_ns, late_ns, run_ns))
            if ticking:
                arm()

        self._loop.call_soon_threadsafe(arm)
        self.on_detach(ticking.clear)


def unavailable_loop_lag() -> Collector:
    return Unavailable(LoopLag.name, "the Rust front end has no Python event loop to watch")
