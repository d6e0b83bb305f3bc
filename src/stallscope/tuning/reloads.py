"""Notices that a server has new weights, so that what was made from the old ones is made anew."""

import functools
from collections.abc import Callable
from typing import Any

# These may write a weight in place, which no loader sees.
_WRITERS = ("reload_weights", "update_weights", "finish_weight_update")


class Reloads:
    def __init__(self, worker: Any) -> None:
        self._worker, self._pending = worker, False
        # From then on CUDA graphs hold the addresses of the weights.
        self.started = False

    def note(self) -> None:
        """For a loader, since a trainer's own code may call it past the worker."""
        self._pending = self.started

    def follow(self, refresh: Callable[[], None]) -> None:
        """It runs before the next step. Its errors pass, since the answers would be wrong."""

        def before_step(scheduler_output: Any, *_: Any, **__: Any) -> None:
            # A sleeping server, whose weights are not mapped, may take a step without tokens.
            if self._pending and scheduler_output.total_num_scheduled_tokens:
                refresh()
                self._pending = False

        def start(*_: Any, **__: Any) -> None:
            self.started = True

        # Ray's executor steps the runner past its worker.
        _precede(self._worker.model_runner, "execute_model", before_step)
        _precede(self._worker, "compile_or_warm_up_model", start)
        for name in _WRITERS:
            if hasattr(self._worker, name):
                _precede(self._worker, name, lambda *_, **__: self.note())


def _precede(owner: Any, name: str, first: Callable[..., None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def both(*arguments: Any, **named: Any) -> Any:
        first(*arguments, **named)
        return method(*arguments, **named)

    setattr(owner, name, both)
