"""Reads each host's clock now and then, between two readings of our own."""

import threading

import numpy as np

from stallscope.fleet.actor_link import ActorLink
from stallscope.fleet.recording_actor import HEARTBEAT_TIMEOUT_S, RecordingActor
from stallscope.run.clock import now_ns
from stallscope.run.clock_map import ClockMap, fit_clock
from stallscope.run.fleet_tables import ClockReading
from stallscope.run.tables import Emit

# Only the fastest outbound and inbound trips count, and on a busy host few are fast.
_READINGS_AT_ENDS = 40
_READINGS_PER_ROUND = 5


class HostClock:
    """The clock of one host, read through the first of its `links` that still answers."""

    def __init__(self, links: list[ActorLink], emit: Emit, every_s: float) -> None:
        self._links, self._emit, self._every_s = links, emit, every_s
        self._readings: list[ClockReading] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_reading, daemon=True)

    def start(self) -> None:
        self._read(_READINGS_AT_ENDS)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.ident:
            self._thread.join()
            self._read(_READINGS_AT_ENDS)

    def current_map(self) -> ClockMap | None:
        """The latest offset, without drift: so short a span cannot estimate that."""
        if not (latest := self._readings[-8:]):
            return None
        times = np.array([(row.asked_ns, row.time_ns, row.shown_ns) for row in latest]).T
        fitted = fit_clock(*times)
        at_ns = latest[-1].time_ns
        return ClockMap(at_ns, fitted.on_host(at_ns) - at_ns, 0.0, fitted.error_ns)

    def _keep_reading(self) -> None:
        while not self._stopping.wait(self._every_s):
            self._read(_READINGS_PER_ROUND)

    def _read(self, count: int) -> None:
        readings = []
        for _ in range(count):
            if not (link := next((link for link in self._links if not link.lost), None)):
                break
            asked_ns = now_ns()
            shown_ns = link.result(link.call(RecordingActor.read_clock), HEARTBEAT_TIMEOUT_S)
            if shown_ns is not None:
                readings.append(ClockReading(link.host, asked_ns, now_ns(), shown_ns))
        if readings:
            outbound = min(readings, key=lambda row: row.shown_ns - row.asked_ns)
            inbound = min(readings, key=lambda row: row.time_ns - row.shown_ns)
            for row in dict.fromkeys((outbound, inbound)):
                self._readings.append(row)
                self._emit(row)
