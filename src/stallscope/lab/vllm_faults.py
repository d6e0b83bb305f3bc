"""Faults that run inside the lab's own vLLM servers, which load them by name."""

import gc
import mmap
import os
import random
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

BLOCK_HEADER = "X-Lab-Block-Ms"

_HEAP_OBJECTS = "2000000"
_ROW_BYTES = 4096
_COLLECT_EVERY_S = 0.3


class WorkerFaults:
    """Mixed into vLLM's worker. Each fault runs after the sampler, as a user's extension might."""

    model_runner: Any

    def synchronise_in_sampler(self) -> None:
        """Reads the sampled tokens back at once, as a logits processor that calls `item` does."""
        self._after_sampler(lambda output: output.sampled_token_ids.tolist())

    def collect_large_heap(self, objects: str = _HEAP_OBJECTS) -> None:
        """A large cache of small objects, which every full collection has to walk."""
        heap: list[list[int]] = [[] for _ in range(int(objects))]
        due = time.monotonic()

        def collect(_: object) -> None:
            nonlocal due
            if heap and time.monotonic() > due:
                gc.collect()
                due = time.monotonic() + _COLLECT_EVERY_S

        self._after_sampler(collect)

    def gather_rows(self, path: str, count: str, prefetch: str = "") -> None:
        """Looks up random rows of a cold, mapped table in every step, one after the other.

        With `prefetch`, it asks for the next step's rows, which then load behind the model's work.
        """
        with Path(path).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            table = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        table.madvise(mmap.MADV_RANDOM)
        rows = _random_rows(len(table), int(count))

        def gather(_: object) -> None:
            nonlocal rows
            for start in rows:
                table[start : start + _ROW_BYTES]
            rows = _random_rows(len(table), int(count))
            for start in rows if prefetch else ():
                table.madvise(mmap.MADV_WILLNEED, start, _ROW_BYTES)

        self._after_sampler(gather)

    def use_disk(self, path: str, count: str, how: str) -> None:
        """Reads rows past the page cache in every step, or writes them through it."""
        row = mmap.mmap(-1, _ROW_BYTES)
        flags = os.O_DIRECT if how == "read" else os.O_DSYNC

        def transfer(_: object) -> None:
            with os.fdopen(os.open(path, os.O_RDWR | flags), "rb+", buffering=0) as file:
                for start in _random_rows(os.fstat(file.fileno()).st_size, int(count)):
                    (os.preadv if how == "read" else os.pwritev)(file.fileno(), [row], start)

        self._after_sampler(transfer)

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


def _random_rows(size_bytes: int, count: int) -> list[int]:
    return random.sample(range(0, size_bytes, _ROW_BYTES), count)


class BlockingMiddleware:
    """Holds the event loop for as long as a header says, as a synchronous key lookup would."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], *channels: object) -> None:
        if ms := dict(scope.get("headers", ())).get(BLOCK_HEADER.lower().encode()):
            time.sleep(float(ms) / 1000)
        await self._app(scope, *channels)
