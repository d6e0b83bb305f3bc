"""Runs a coroutine on an event loop of its own, so that the caller's thread stays free."""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from concurrent import futures
from contextlib import suppress
from typing import Any, Self

if sys.platform == "win32":
    from asyncio import SelectorEventLoop as new_event_loop
else:
    from uvloop import new_event_loop


class Background:
    """Leaving the `with` block cancels the work if it still runs, and raises what it raised."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._loop = new_event_loop()
        self._task = self._loop.create_task(work())
        self._executor = futures.ThreadPoolExecutor(1, thread_name_prefix="load")

    def __enter__(self) -> Self:
        self._future = self._executor.submit(self._run)
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._task.done():
            with suppress(RuntimeError):  # The work may have ended, and the loop closed, just now.
                self._loop.call_soon_threadsafe(self._task.cancel)
        self._executor.shutdown()
        self._future.result()

    def wait(self, timeout_s: float) -> bool:
        """Whether the work ended within the time."""
        return bool(futures.wait([self._future], timeout_s).done)

    def _run(self) -> None:
        async def finish() -> None:
            await self._task

        with (
            suppress(asyncio.CancelledError),
            asyncio.Runner(loop_factory=lambda: self._loop) as runner,
        ):
            runner.run(finish())
