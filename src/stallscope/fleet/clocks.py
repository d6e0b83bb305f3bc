"""Reads each host's clock now and then, between two readings of our own."""

import threading

import numpy as np

from stallscope.fleet.link import Link
from stallscope.fleet.recording_actor import SILENCE_S, RecordingActor
from stallscope.run.clock import now_ns
from stallscope.run.clock_map import ClockMap, fit_clock
from stallscope.run.fleet_tables import ClockReading
from stallscope.run.tables import Emit

# Only the quickest way there and the quickest way back count, and a busy host offers few.
_AT_THE_ENDS = 40
_MEANWHILE = 5


class Clock:
    """The clock of one host, read through the first of its `links` that still answers."""

    def __init__(self, links: list[Link], emit: Emit, every_s: float) -> None:
        self._links, self._emit, self._every_s = links, emit, every_s
        self._readings: list[ClockReading] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_reading, daemon=True)

    def start(self) -> None:
        self._read(_AT_THE_ENDS)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.ident:
            self._thread.join()
            self._read(_AT_THE_ENDS)

    def so_far(self) -> ClockMap | None:
        """For the near future, to which no drift is carried that a short span only allows."""
        if not (latest := self._readings[-8:]):
            return None
        times = np.array([(row.asked_ns, row.time_ns, row.shown_ns) for row in latest]).T
        fitted = fit_clock(*times)
        at_ns = latest[-1].time_ns
        return ClockMap(at_ns, fitted.on_host(at_ns) - at_ns, 0.0, fitted.error_ns)

    def _keep_reading(self) -> None:
        while not self._stopping.wait(self._every_s):
            self._read(_MEANWHILE)

    def _read(self, count: int) -> None:
        readings = []
        for _ in range(count):
            if not (link := next((link for link in self._links if not link.lost), None)):
                break
            asked_ns = now_ns()
            shown_ns = link.result(link.call(RecordingActor.read_clock), SILENCE_S)
            if shown_ns is not None:
                readings.append(ClockReading(link.host, asked_ns, now_ns(), shown_ns))
        if readings:
            there = min(readings, key=lambda row: row.shown_ns - row.asked_ns)
            back = min(readings, key=lambda row: row.time_ns - row.shown_ns)
            for row in dict.fromkeys((there, back)):
                self._readings.append(row)
                self._emit(row)
