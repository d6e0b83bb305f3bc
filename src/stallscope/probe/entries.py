"""Waits for each kind of a server's process to show itself, by the method that it calls."""

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from stallscope.probe.courier import courier
from stallscope.probe.part import Hook, Part


class Entry(NamedTuple):
    """`probe` gets the object whose `method` (`module:Class.name`) is about to be called."""

    part: str
    method: str
    probe: Callable[[Any], None]


def enter_at(entries: Iterable[Entry]) -> None:
    """A forked process inherits the hooks. Each acts once in a process."""
    for part in [_Waiting(entry) for entry in entries]:
        with part.guarded():
            part.wait()
        if part.failed:
            # Now, since no other entry may fit either, and a recorder must hear of it.
            courier().add(part)


class _Waiting(Part):
    def __init__(self, entry: Entry) -> None:
        super().__init__()
        self.name, self._entry = entry.part, entry

    def wait(self) -> None:
        module, _, path = self._entry.method.partition(":")
        owner, _, method = path.partition(".")
        self.hook(getattr(importlib.import_module(module), owner), method, self._wrap)

    def _wrap(self, original: Hook) -> Hook:
        probed: list[bool] = []

        @functools.wraps(original)
        def entered(owner: object, *args: Any, **kwargs: Any) -> Any:
            # The hook stays in place if another plugin has wrapped it since.
            if not probed:
                probed.append(True)
                self.detach()
                with self.guarded():
                    courier().add(self)
                    self._entry.probe(owner)
            return original(owner, *args, **kwargs)

        return entered
