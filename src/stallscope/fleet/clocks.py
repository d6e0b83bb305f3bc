"""Reads each host's clock now and then, between two readings of our own."""

import numpy as np

from stallscope.fleet.actor_link import ActorLink
from stallscope.fleet.recording_actor import HEARTBEAT_TIMEOUT_S, RecordingActor
from stallscope.observe.poller import Poller
from stallscope.run.clock import now_ns
from stallscope.run.clock_map import ClockMap, fit_clock
from stallscope.run.fleet_tables import ClockReading
from stallscope.run.tables import Emit

# Only the fastest outbound and inbound trips count, and on a busy host few are fast.
_READINGS_AT_ENDS = 40
_READINGS_PER_ROUND = 5


class HostClock(Poller):
    """The clock of one host, read through the first of its `links` that still answers."""

    join_s = None

    def __init__(self, links: list[ActorLink], every_s: float) -> None:
        super().__init__()
        self._links, self.every_s = links, every_s
        self._readings: list[ClockReading] = []

    def start(self, emit: Emit) -> None:
        self._read(_READINGS_AT_ENDS, emit)
        super().start(emit)

    def poll(self, emit: Emit) -> None:
        self._read(_READINGS_PER_ROUND, emit)

    def close(self, emit: Emit) -> None:
        self._read(_READINGS_AT_ENDS, emit)

    def current_map(self) -> ClockMap | None:
        """The latest offset, without drift: so short a span cannot estimate that."""
        if not (latest := self._readings[-8:]):
            return None
        times = np.array([(row.asked_ns, row.time_ns, row.shown_ns) for row in latest]).T
        fitted = fit_clock(*times)
        at_ns = latest[-1].time_ns
        return ClockMap(at_ns, fitted.on_host(at_ns) - at_ns, 0.0, fitted.error_ns)

    def _read(self, count: int, emit: Emit) -> None:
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
                emit(row)
