"""Faults that run inside the lab's own vLLM servers, which load them by name."""

import gc
import time
from collections.abc import Awaitable, Callable
from typing import Any

BLOCK_HEADER = "X-Lab-Block-Ms"

_HEAP_OBJECTS = 2_000_000
_COLLECT_EVERY_S = 0.3


class WorkerFaults:
    """Mixed into vLLM's worker. Each fault runs after the sampler, as a user's extension might."""

    model_runner: Any

    def synchronise_in_sampler(self) -> None:
        """Reads the sampled tokens back at once, as a logits processor that calls `item` does."""
        self._after_sampler(lambda output: output.sampled_token_ids.tolist())

    def collect_large_heap(self) -> None:
        """A large cache of small objects, which every full collection has to walk."""
        heap: list[list[int]] = [[] for _ in range(_HEAP_OBJECTS)]
        due = time.monotonic()

        def collect(_: object) -> None:
            nonlocal due
            if heap and time.monotonic() > due:
                gc.collect()
                due = time.monotonic() + _COLLECT_EVERY_S

        self._after_sampler(collect)

    def end_fault(self) -> None:
        sampler = self.model_runner.sampler
        sampler.__class__ = type(sampler).__base__
        # A class is part of a cycle, and this one holds the fault's heap.
        gc.collect()

    def _after_sampler(self, fault: Callable[[Any], object]) -> None:
        sampler = self.model_runner.sampler
        plain = type(sampler)

        def sample(*args: Any, **kwargs: Any) -> Any:
            output = plain.__call__(*args, **kwargs)
            fault(output)
            return output

        sampler.__class__ = type(plain.__name__, (plain,), {"__call__": sample})


class BlockingMiddleware:
    """Holds the event loop for as long as a header says, as a synchronous key lookup would."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], *channels: object) -> None:
        if ms := dict(scope.get("headers", ())).get(BLOCK_HEADER.lower().encode()):
            time.sleep(float(ms) / 1000)
        await self._app(scope, *channels)
