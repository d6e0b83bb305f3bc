"""The base of the probe's collectors: hooks, a bounded buffer, and detaching on an error."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from stallscope.run.probe_tables import EngineMember, ProbeNotice, ProbeRow
from stallscope.run.spool import ProbeCommand

# Many seconds' worth. It fills only if the disk stalls.
MAX_BUFFERED = 16_384

Hook = Callable[..., Any]

# Below vLLM's logger, so that it goes where the server's own messages go. SGLang uses the root.
_log = logging.getLogger("vllm.stallscope")

# Any other error's message may quote a request.
_SAFE_TO_QUOTE = (AttributeError, ImportError, OSError, TypeError)


class Collector:
    """Hooks run in the server's threads and only fill `buffer`. `drain` runs in the probe's."""

    name = ""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.buffer: deque[Any] = deque(maxlen=MAX_BUFFERED)
        self.notices: list[ProbeNotice] = []
        self.failed = False
        self._undo: list[Callable[[], object]] = []

    def attach(self) -> None:
        """Puts the hooks in place."""

    def drain(self) -> Iterable[ProbeRow]:
        return self.take()

    def snapshot(self) -> Iterable[ProbeRow]:
        """The earlier rows that a reader needs if it starts now. They open each new segment."""
        return ()

    def apply_order(self, order: ProbeCommand) -> None:
        """Acts on a recorder's request."""

    def detach(self) -> None:
        undo, self._undo = self._undo, []
        for step in reversed(undo):
            step()

    def on_detach(self, step: Callable[[], object]) -> None:
        self._undo.append(step)

    def hook(self, owner: object, name: str, wrap: Callable[[Hook], Hook]) -> None:
        original, own = getattr(owner, name), name in vars(owner)
        wrapper = wrap(original)
        setattr(owner, name, wrapper)

        def unhook() -> None:
            # If another plugin has wrapped ours since, ours must stay in the chain.
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, original) if own else delattr(owner, name)

        self.on_detach(unhook)

    def take(self) -> list[Any]:
        count = len(self.buffer)
        if count == MAX_BUFFERED:
            self.notify("its buffer overflowed, and rows were lost")
        return [self.buffer.popleft() for _ in range(count)]

    def fail(self, error: BaseException) -> None:
        if not self.failed:
            self.failed = True
            self.detach()
            detail = f": {str(error)[:200]}" if isinstance(error, _SAFE_TO_QUOTE) else ""
            self.notify(f"switched off after {type(error).__name__}{detail}")

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)

    def notify(self, reason: str) -> None:
        if (notice := ProbeNotice(self.pid, self.name, reason)) not in self.notices:
            self.notices.append(notice)
            _log.warning("stallscope probe, %s: %s. The server goes on.", self.name, reason)


class Unavailable(Collector):
    """A placeholder for a collector that cannot work on this server. It reports the reason."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__()
        self.name = name
        self.notify(reason)


class DataParallelRank(Collector):
    name = "data-parallel rank"

    def __init__(self, engine_rank: Callable[[], int]) -> None:
        super().__init__()
        self._engine_rank = engine_rank

    def snapshot(self) -> Iterable[ProbeRow]:
        return [EngineMember(self.pid, int(self._engine_rank()))]
