"""Runs a workload: the warm-up, then each stage in a closed or an open loop."""

import asyncio
import itertools
from collections.abc import Iterator

from stallscope.engines.address import Address
from stallscope.engines.engine import Engine
from stallscope.load.arrivals import arrival_offsets_s
from stallscope.load.client import UNREACHABLE, Client, Failure
from stallscope.load.options import MAX_IN_FLIGHT
from stallscope.load.prompts import Post, Posts
from stallscope.run.clock import NS_PER_S, now_ns
from stallscope.run.manifest import Stage, Workload
from stallscope.run.tables import UNKNOWN, Purpose, Request
from stallscope.run.writer import Emit

# A stream rests after a failure, so that a server that refuses at once is not flooded.
_REST_AFTER_FAILURE_S = 0.1
# A stage with no fixed count gives up after this many failures if nothing has worked yet.
_HOPELESS_FAILURES = 8
# Not 1: engines run a step of one token as a decode step, on a faster path.
_PROBE_PROMPT_TOKENS = (2, 10)
_PROBE_ROUNDS = 8
_LEAST_PROBE_ROUNDS = 3
_PROBE_BUDGET_S = 4.0


class Driver:
    """One use. Other threads may read the counts while it runs."""

    def __init__(self, address: Address, engine: Engine, workload: Workload, emit: Emit) -> None:
        self.ok = 0
        self.failed = 0
        self.first_failure: Failure | None = None
        self.server_gone = False
        self.overlapped = False
        self._workload = workload
        self._emit = emit
        self._client = Client(address, workload.timeout_s, emit)
        self._posts = Posts(workload, engine)
        self._ids = itertools.count()
        self._in_flight = 0

    async def warm_up(self) -> None:
        """Send the warm-up requests, as many at once as the widest stage will."""
        workload = self._workload
        indices = iter(range(workload.warmup))

        async def stream() -> None:
            for index in indices:
                post = self._posts.of_workload(f"warmup/{index}")
                if await self._send(post, UNKNOWN, Purpose.WARMUP, now_ns()):
                    return

        width = max(stage.concurrency or 1 for stage in workload.stages)
        await asyncio.gather(*(stream() for _ in range(min(width, workload.warmup))))

    async def run_stages(self) -> None:
        for number, stage in enumerate(self._workload.stages):
            if stage.rate_per_s:
                await self._open_loop(number, stage, stage.rate_per_s)
            else:
                await self._closed_loop(number, stage)
        # A server that died during the last requests has refused none yet.
        if self.failed and not self.server_gone:
            self.server_gone = not await self._client.is_listening()

    async def probe_batch_cost(self) -> None:
        """Time prompts of two tiny sizes, which shows what a larger batch would cost.

        The replay needs that for batch sizes that the server's slots never let the run reach.
        """
        started_ns = now_ns()
        for index, tokens in itertools.product(range(_PROBE_ROUNDS), _PROBE_PROMPT_TOKENS):
            post = self._posts.sized(f"probe/{index}/{tokens}", "completions", tokens, 1)
            failure = await self._send(post, UNKNOWN, Purpose.BATCH_PROBE, now_ns())
            budget_s = _PROBE_BUDGET_S * (1 if index >= _LEAST_PROBE_ROUNDS else 4)
            if now_ns() - started_ns > budget_s * NS_PER_S or (failure and failure.kind != "empty"):
                return

    async def _closed_loop(self, number: int, stage: Stage) -> None:
        indices = self._indices(stage)
        end_ns = _end_ns(stage, now_ns())

        async def stream() -> None:
            for index in indices:
                post = self._posts.of_workload(f"{number}/{index}")
                if await self._send(post, number, Purpose.LOAD, now_ns()):
                    await asyncio.sleep(_REST_AFTER_FAILURE_S)
                if now_ns() >= end_ns:
                    return

        await asyncio.gather(*(stream() for _ in range(stage.concurrency or 1)))

    async def _open_loop(self, number: int, stage: Stage, rate_per_s: float) -> None:
        places = asyncio.Semaphore(stage.concurrency or MAX_IN_FLIGHT)
        offsets_s = arrival_offsets_s(self._workload.arrival, rate_per_s, self._workload.seed)
        start_ns = now_ns()
        async with asyncio.TaskGroup() as group:
            for index, offset_s in zip(self._indices(stage), offsets_s, strict=False):
                due_ns = start_ns + round(offset_s * NS_PER_S)
                if due_ns >= _end_ns(stage, start_ns):
                    break
                post = self._posts.of_workload(f"{number}/{index}")
                await _sleep_until(due_ns)
                await places.acquire()
                task = group.create_task(self._send(post, number, Purpose.LOAD, due_ns))
                task.add_done_callback(lambda _: places.release())

    def _indices(self, stage: Stage) -> Iterator[int]:
        def worth_sending(index: int) -> bool:
            if stage.requests:
                return index < stage.requests and not self.server_gone
            return not self.server_gone and (self.ok > 0 or self.failed < _HOPELESS_FAILURES)

        return itertools.takewhile(worth_sending, itertools.count())

    async def _send(self, post: Post, stage: int, purpose: Purpose, due_ns: int) -> Failure | None:
        request = next(self._ids)
        self._emit(Request(request, stage, purpose, due_ns, now_ns()))
        self._in_flight += 1
        self.overlapped |= self._in_flight > 1
        failure = await self._client.send(request, post)
        self._in_flight -= 1
        if purpose is Purpose.LOAD:
            self.ok += failure is None
            self.failed += failure is not None
        if failure and purpose is not Purpose.BATCH_PROBE:
            self.first_failure = self.first_failure or failure
            self.server_gone |= failure.kind == UNREACHABLE
        return failure


def _end_ns(stage: Stage, start_ns: int) -> float:
    return start_ns + stage.duration_s * NS_PER_S if stage.duration_s else float("inf")


async def _sleep_until(due_ns: int) -> None:
    await asyncio.sleep(0)
    # The loop's timers count whole milliseconds, and may fire a little early.
    while (left_ns := due_ns - now_ns()) > 0:
        await asyncio.sleep(left_ns / NS_PER_S)
