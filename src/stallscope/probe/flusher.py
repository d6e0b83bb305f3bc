"""The probe's own thread, which turns what the hooks noted into rows and writes them."""

import atexit
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from stallscope.probe.part import Part
from stallscope.probe.pauses import Collections
from stallscope.probe.segments import Segments
from stallscope.run.probe_tables import ProbeRow
from stallscope.run.spool import PROBE_VARIABLE, Order, encode_frame

FLUSH_EVERY_S = 0.5


class Flusher(Part):
    """If it fails, as on a full disk, it takes every other part off with it."""

    name = "writing"

    def __init__(self, parent: Path) -> None:
        super().__init__()
        self.parts: list[Part] = []
        self._recording = True
        self._told = 0
        with self.guarded():
            self._segments = Segments(parent)

    def add(self, part: Part) -> None:
        part.failed |= self.failed
        self.parts.append(part)
        if self._recording and not part.failed:
            with part.guarded():
                part.attach()

    def start(self) -> None:
        if not self.failed:
            atexit.register(self._remove)
            threading.Thread(target=self._run, name="stallscope", daemon=True).start()

    def flush(self) -> None:
        with self.guarded():
            # Read first, so that all that happened before the order is written before the answer.
            order = self._segments.new_order()
            notices = [notice for part in self.parts for notice in part.notices]
            rows = self._gather(lambda part: part.drain()) if self._recording else []
            self._segments.append(encode_frame([*rows, *notices * (len(notices) > self._told)]))
            self._told = len(notices)
            if order:
                self._follow(order)
            if order or self._segments.full:
                standing = self._gather(lambda part: part.standing())
                notices = [notice for part in self.parts for notice in part.notices]
                self._segments.begin_next(encode_frame([*standing, *notices]))

    def detach(self) -> None:
        for part in self.parts:
            part.failed = True
            part.detach()

    def _run(self) -> None:
        while not self.failed:
            time.sleep(FLUSH_EVERY_S)
            self.flush()

    def _remove(self) -> None:
        # A forked child inherits the handler.
        if os.getpid() == self.pid:
            self.failed = True
            self._segments.remove()

    def _gather(self, source: Callable[[Part], Iterable[ProbeRow]]) -> list[ProbeRow]:
        rows: list[ProbeRow] = []
        for part in self._working():
            with part.guarded():
                rows += source(part)
        return rows

    def _follow(self, order: Order) -> None:
        switched, self._recording = order.recording != self._recording, order.recording
        for part in self._working():
            with part.guarded():
                if switched:
                    part.attach() if order.recording else part.detach()
                part.obey(order)

    def _working(self) -> list[Part]:
        return [part for part in self.parts if not part.failed]


def flusher() -> Flusher:
    """This process's own: a thread does not survive a fork."""
    return _flusher_of(os.getpid())


@cache
def _flusher_of(pid: int) -> Flusher:
    value = os.environ[PROBE_VARIABLE]
    started = Flusher(Path(tempfile.gettempdir() if value == "1" else value))
    started.add(Collections())
    started.start()
    return started
