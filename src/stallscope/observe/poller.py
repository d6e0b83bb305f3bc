"""A source that needs a thread of its own, because reading it can take long."""

import threading

from stallscope.run.manifest import MissingSignal
from stallscope.run.tables import Emit

_JOIN_S = 10.0


class Poller:
    every_s = 1.0

    def __init__(self) -> None:
        self.missing: list[MissingSignal] = []
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def open(self) -> bool:
        """Whether there is anything to poll. If not, `missing` says why."""
        return True

    def poll(self, emit: Emit) -> None:
        raise NotImplementedError

    def close(self, emit: Emit) -> None:
        """Runs after the last poll."""

    def start(self, emit: Emit) -> None:
        if self.open():
            name = type(self).__name__
            self._thread = threading.Thread(target=self._run, args=(emit,), name=name, daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join(_JOIN_S)

    def note_missing(self, signal: str, reason: str, unlock: str) -> None:
        if all(spot.signal != signal for spot in self.missing):
            self.missing.append(MissingSignal(signal, reason, unlock))

    def _run(self, emit: Emit) -> None:
        try:
            while not self._stopping.wait(self.every_s):
                self.poll(emit)
        finally:
            self.close(emit)
