"""A source that is read again and again, on a thread of its own."""

import threading

from stallscope.run.manifest import MissingSignal
from stallscope.run.tables import Emit


class Poller:
    every_s = 1.0
    # How long `stop` waits for the last poll.
    join_s: float | None = 10.0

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
        if thread := self._thread:
            self._thread = None
            thread.join(self.join_s)

    def note_missing(self, signal: str, reason: str, unlock: str) -> None:
        if all(spot.signal != signal for spot in self.missing):
            self.missing.append(MissingSignal(signal, reason, unlock))

    def _pause_s(self) -> float:
        return self.every_s

    def _run(self, emit: Emit) -> None:
        try:
            while not self._stopping.wait(self._pause_s()):
                self.poll(emit)
        finally:
            self.close(emit)
