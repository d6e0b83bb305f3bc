"""The probe's own thread, which drains the collectors' buffers and writes their rows."""

import atexit
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from stallscope.probe.collector import Collector
from stallscope.probe.pauses import GcPauses
from stallscope.probe.segments import Segments
from stallscope.run.probe_tables import ProbeRow
from stallscope.run.spool import PROBE_VARIABLE, ProbeCommand, encode_frame

FLUSH_EVERY_S = 0.5


class Flusher(Collector):
    """If it fails, as on a full disk, it detaches every other collector too."""

    name = "writing"

    def __init__(self, parent: Path) -> None:
        super().__init__()
        self.collectors: list[Collector] = []
        self._recording = True
        self._notices_written = 0
        with self.guarded():
            self._segments = Segments(parent)

    def add(self, collector: Collector) -> None:
        collector.failed |= self.failed
        self.collectors.append(collector)
        if self._recording and not collector.failed:
            with collector.guarded():
                collector.attach()

    def start(self) -> None:
        if not self.failed:
            atexit.register(self._remove)
            threading.Thread(target=self._run, name="stallscope", daemon=True).start()

    def flush(self) -> None:
        with self.guarded():
            # Read first, so that all rows from before the order land in the current segment.
            order = self._segments.new_order()
            notices = [notice for collector in self.collectors for notice in collector.notices]
            rows = self._gather(lambda collector: collector.drain()) if self._recording else []
            self._segments.append(
                encode_frame([*rows, *notices * (len(notices) > self._notices_written)])
            )
            self._notices_written = len(notices)
            if order:
                self._apply(order)
            if order or self._segments.full:
                snapshot = self._gather(lambda collector: collector.snapshot())
                notices = [notice for collector in self.collectors for notice in collector.notices]
                self._segments.begin_next(encode_frame([*snapshot, *notices]))

    def detach(self) -> None:
        for collector in self.collectors:
            collector.failed = True
            collector.detach()

    def _run(self) -> None:
        while not self.failed:
            time.sleep(FLUSH_EVERY_S)
            self.flush()

    def _remove(self) -> None:
        # A forked child inherits the handler.
        if os.getpid() == self.pid:
            self.failed = True
            self._segments.remove()

    def _gather(self, source: Callable[[Collector], Iterable[ProbeRow]]) -> list[ProbeRow]:
        rows: list[ProbeRow] = []
        for collector in self._working():
            with collector.guarded():
                rows += source(collector)
        return rows

    def _apply(self, order: ProbeCommand) -> None:
        switched, self._recording = order.recording != self._recording, order.recording
        for collector in self._working():
            with collector.guarded():
                if switched:
                    collector.attach() if order.recording else collector.detach()
                collector.apply_order(order)

    def _working(self) -> list[Collector]:
        return [collector for collector in self.collectors if not collector.failed]


def flusher() -> Flusher:
    """One for each process: a thread does not survive a fork."""
    return _flusher_of(os.getpid())


@cache
def _flusher_of(pid: int) -> Flusher:
    value = os.environ[PROBE_VARIABLE]
    started = Flusher(Path(tempfile.gettempdir() if value == "1" else value))
    started.add(GcPauses())
    started.start()
    return started
