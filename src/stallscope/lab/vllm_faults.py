"""Faults that run inside the lab's own vLLM servers, which load them by name."""

import gc
import mmap
import os
import secrets
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from stallscope.lab.page_cache import ROW_BYTES, random_rows, transfer_rows
from stallscope.lab.slow_functions import SlowFunctions

BLOCK_HEADER = "X-Lab-Block-Ms"

_HEAP_OBJECTS = "2000000"
_COLLECT_EVERY_S = 0.3


class WorkerFaults(SlowFunctions):
    """Mixed into vLLM's worker. Most run after the sampler, as a user's extension might."""

    model_runner: Any

    def synchronise_in_sampler(self) -> None:
        """Reads the sampled tokens back at once, as a logits processor that calls `item` does."""
        self._after_sampler(lambda output: output.sampled_token_ids.tolist())

    def collect_large_heap(self, objects: str = _HEAP_OBJECTS) -> None:
        """A large cache of small objects, which every full collection has to walk."""
        heap: list[list[int]] = [[] for _ in range(int(objects))]
        self._periodically(lambda: heap and gc.collect(), _COLLECT_EVERY_S)

    def compile_anew(self, every_s: str) -> None:
        """Calls a Triton kernel with a constant that changes now and then."""
        from stallscope.lab.recompiling_kernel import stamp

        self._periodically(lambda: stamp(secrets.randbelow(2**31)), float(every_s))

    def gather_rows(self, path: str, count: str, prefetch: str = "") -> None:
        """Looks up random rows of a cold, mapped table in every step, one after the other.

        With `prefetch`, it asks for the next step's rows, which then load behind the model's work.
        """
        with Path(path).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            table = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        table.madvise(mmap.MADV_RANDOM)
        rows = random_rows(len(table), int(count))

        def gather(_: object) -> None:
            nonlocal rows
            for start in rows:
                table[start : start + ROW_BYTES]
            rows = random_rows(len(table), int(count))
            for start in rows if prefetch else ():
                table.madvise(mmap.MADV_WILLNEED, start, ROW_BYTES)

        self._after_sampler(gather)

    def use_disk(self, path: str, count: str, how: str) -> None:
        self._after_sampler(lambda _: transfer_rows(Path(path), int(count), how))

    def end_fault(self) -> None:
        sampler = self.model_runner.sampler
        sampler.__class__ = type(sampler).__base__
        # A class is part of a cycle, and this one holds the fault's heap.
        gc.collect()

    def _periodically(self, fault: Callable[[], object], pause_s: float) -> None:
        due = time.monotonic()

        def when_due(_: object) -> None:
            nonlocal due
            if time.monotonic() > due:
                fault()
                due = time.monotonic() + pause_s

        self._after_sampler(when_due)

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
