"""Recognises each kind of server process by a method that only it calls, and probes it then."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from stallscope.probe.collector import Collector, Hook
from stallscope.probe.flusher import flusher


class EntryHook(NamedTuple):
    """`probe` gets the object whose `method` (`module:Class.name`) is about to be called."""

    collector_name: str
    method: str
    probe: Callable[[Any], None]


def install_entry_hooks(entries: Iterable[EntryHook], *, importing: bool = True) -> None:
    """A forked process inherits the hooks. Each acts once in a process.

    Without `importing`, a module is hooked only if and when the server imports it.
    """
    for entry in entries:
        _PendingHook(entry).install(importing)


class _PendingHook(Collector):
    def __init__(self, entry: EntryHook) -> None:
        super().__init__()
        self.name, self._entry = entry.collector_name, entry

    def install(self, importing: bool = True) -> None:
        module, _, path = self._entry.method.partition(":")
        owner, _, method = path.partition(".")
        with self.guarded():
            if importing or module in sys.modules or not importlib.util.find_spec(module):
                self.hook(getattr(importlib.import_module(module), owner), method, self._wrap)
            else:
                sys.meta_path.insert(0, _AfterImport(module, self.install))
        if self.failed:
            # Report it now: no other hook may ever fire in this process.
            flusher().add(self)

    def _wrap(self, original: Hook) -> Hook:
        probed: list[bool] = []

        @functools.wraps(original)
        def entered(owner: object, *args: Any, **kwargs: Any) -> Any:
            # The hook stays in place if another plugin has wrapped it since.
            if not probed:
                probed.append(True)
                self.detach()
                with self.guarded():
                    flusher().add(self)
                    self._entry.probe(owner)
            return original(owner, *args, **kwargs)

        return entered


class _AfterImport:
    """An import hook that calls `then` once `module` has been executed."""

    def __init__(self, module: str, then: Callable[[], None]) -> None:
        self._module, self._then, self._finding = module, then, False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._module or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self._then()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
