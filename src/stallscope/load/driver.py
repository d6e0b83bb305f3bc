"""Runs a plan in one process: the warm-up, and its share of each stage."""

import asyncio
import itertools
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass

from stallscope.engines.address import Address
from stallscope.engines.engine import Engine
from stallscope.load.fitting import FittingLoad, Room
from stallscope.load.options import MAX_IN_FLIGHT
from stallscope.load.plan import Plan
from stallscope.load.sender import LoadPhase, Sender
from stallscope.load.tally import Tally
from stallscope.load.traffic.conversation import Conversation, Variation, short_prompt
from stallscope.load.traffic.schedule import (
    Scheduled,
    priming_schedule,
    stage_schedule,
    warm_up_schedule,
)
from stallscope.load.trials import Questions, Trials
from stallscope.load.wire.client import Client, Post
from stallscope.load.wire.pool import Pool
from stallscope.run.clock import NS_PER_S, now_ns
from stallscope.run.manifest import Stage
from stallscope.run.tables import ClientTime, Emit, Purpose

_CHECK_CLIENT_EVERY_S = 0.1
# The loop's timers count whole milliseconds.
_TIMER_NS = 1_000_000
# Not 1: engines run a step of one token as a decode step, on a faster path.
_PROBE_PROMPT_TOKENS = (2, 10)
_PROBE_ROUNDS = 8
_MIN_PROBE_ROUNDS = 3
_PROBE_BUDGET_S = 4.0
_WINDOW_TOKENS = 24


@dataclass(frozen=True)
class WorkerShare:
    """The part of a stage that falls to process number `worker` of `workers`."""

    worker: int = 0
    workers: int = 1

    def max_in_flight(self, stage: Stage) -> int:
        return len(range(self.worker, stage.concurrency or MAX_IN_FLIGHT, self.workers))

    def of(self, stage: Stage, every: Iterator[Scheduled]) -> Iterator[Scheduled]:
        """This worker's requests, in proportion to its concurrency, whatever the server does."""
        width = stage.concurrency or self.workers
        return (o for i, o in enumerate(every) if i % width % self.workers == self.worker)


_WHOLE = WorkerShare()


class Driver:
    """Each coroutine may run on an event loop of its own, one after the other."""

    def __init__(
        self,
        address: Address,
        engine: Engine,
        plan: Plan,
        emit: Emit,
        tally: Tally,
        share: WorkerShare = _WHOLE,
    ) -> None:
        self.tally = tally
        self._engine, self._plan, self._emit, self._share = engine, plan, emit, share
        self._pool = Pool(address, plan.workload.keep_alive)
        count_tokens = plan.words.count if plan.words.tokenizer else None
        self._client = Client(address, self._pool, plan.workload.timeout_s, emit, count_tokens)
        self._sender = Sender(self._client, engine, plan, tally, share.worker, share.workers)
        _allow_many_sockets()

    async def warm_up(self) -> None:
        """Sends at the highest concurrency of any stage, then primes a warm cache."""

        async def warm(engine: int | None) -> None:
            phase = LoadPhase("warmup", Purpose.WARMUP, engine=engine)
            await self._unmeasured(warm_up_schedule(self._plan), phase)
            if self._plan.workload.cache == "warm":
                phase = LoadPhase("", Purpose.PRIMING, max_tokens=1, engine=engine)
                await self._unmeasured(priming_schedule(self._plan), phase)

        await self._on_each_engine(warm)

    async def fill_kernel_window(self) -> None:
        """One more round of the last stage's requests with short outputs, to trace kernels."""
        phase = LoadPhase("kernels", Purpose.KERNEL_WINDOW, max_tokens=_WINDOW_TOKENS)
        every = stage_schedule(self._plan, self._plan.workload.stages[-1])
        with closing(self._pool):
            await self._unmeasured(itertools.islice(every, self._max_concurrency), phase)

    async def short_round(self, number: int) -> None:
        """A stage whose requests have short outputs, and are all sent at once."""
        phase = LoadPhase(f"round-{number}", Purpose.LOAD, number, max_tokens=_WINDOW_TOKENS)
        with closing(self._pool):
            await self._unmeasured(
                stage_schedule(self._plan, self._plan.workload.stages[number]), phase
            )

    async def run_stage(self, number: int, stage: Stage, start_ns: int | None = None) -> None:
        """`start_ns` is the moment that several processes have agreed on."""
        ours = itertools.takewhile(
            lambda _: not self.tally.gives_up(counted=stage.requests is not None),
            self._share.of(stage, stage_schedule(self._plan, stage)),
        )
        streams = min(self._share.max_in_flight(stage), stage.requests or MAX_IN_FLIGHT)
        with closing(self._pool):
            await self._pool.fill(streams if stage.closed_loop else 1)
            await _sleep_until(start_ns := start_ns or now_ns())
            end_ns = start_ns + (stage.duration_s or float("inf")) * NS_PER_S
            phase = LoadPhase(
                str(number), Purpose.LOAD, number, end_ns, closed_loop=stage.closed_loop
            )
            async with self._monitoring_client(number):
                if stage.closed_loop:
                    await asyncio.gather(*(self._stream(ours, phase) for _ in range(streams)))
                else:
                    await self._open_loop(ours, phase, start_ns, self._share.max_in_flight(stage))

    async def run_fitting(self, room: Room, budget_s: float) -> None:
        with closing(self._pool):
            async with self._monitoring_client(0):
                await FittingLoad(self._sender, self._engine, self._plan, room).run(budget_s)

    async def check_server(self) -> None:
        """Detects a server that died during the last requests, before any was refused."""
        if self.tally.failed and not self.tally.server_gone:
            self.tally.server_gone = not await self._client.is_listening()

    async def probe_batch_cost(self) -> None:
        """Times prefills of two tiny sizes, which shows what a larger batch would cost.

        The replay needs that for batch sizes that the server's concurrency limit kept the run from
        reaching.
        """

        async def probe(engine: int | None) -> None:
            started_ns, phase = now_ns(), LoadPhase("probe", Purpose.BATCH_PROBE, engine=engine)
            for index, tokens in itertools.product(range(_PROBE_ROUNDS), _PROBE_PROMPT_TOKENS):
                post = short_prompt(self._plan, self._engine, f"probe/{index}", tokens)
                failure = (await self._sender.send(post, phase, now_ns())).failure
                budget_s = _PROBE_BUDGET_S * (1 if index >= _MIN_PROBE_ROUNDS else 4)
                if now_ns() - started_ns > budget_s * NS_PER_S or (
                    failure and failure.kind != "empty"
                ):
                    return

        await self._on_each_engine(probe)

    async def run_trials(self, questions: Questions) -> None:
        trials = Trials(self._sender, self._engine, self._plan, self._emit, self.tally, questions)
        with closing(self._pool):
            await trials.run()

    async def _on_each_engine(self, work: Callable[[int | None], Awaitable[None]]) -> None:
        engines: Iterable[int | None] = range(self._plan.engines) or [None]
        with closing(self._pool):
            await asyncio.gather(*map(work, engines))

    @property
    def _max_concurrency(self) -> int:
        return max(stage.concurrency or 1 for stage in self._plan.workload.stages)

    async def _unmeasured(self, waiting: Iterator[Scheduled], phase: LoadPhase) -> None:
        async def stream() -> None:
            for scheduled in waiting:
                post = self._begin(scheduled, phase).next_post()
                failure = (
                    await self._sender.send(post, phase, now_ns(), scheduled.source.spec.name)
                ).failure
                if failure and failure.kind != "empty":
                    return

        await asyncio.gather(*(stream() for _ in range(self._max_concurrency)))

    async def _stream(self, waiting: Iterator[Scheduled], phase: LoadPhase) -> None:
        always_free, rested_ns = asyncio.Semaphore(0), 0
        for scheduled in waiting:
            await _sleep_until(rested_ns)
            conversation = self._begin(scheduled, phase)
            post = conversation.next_post()
            rested_ns = await self._run_conversation(
                conversation, post, scheduled, phase, now_ns(), always_free
            )
            if rested_ns >= phase.end_ns:
                return

    async def _open_loop(
        self, waiting: Iterator[Scheduled], phase: LoadPhase, start_ns: int, max_in_flight: int
    ) -> None:
        free = asyncio.Semaphore(max_in_flight)
        async with asyncio.TaskGroup() as group:
            for scheduled in waiting:
                due_ns = start_ns + round(scheduled.offset_s * NS_PER_S)
                conversation = self._begin(scheduled, phase)
                post = conversation.next_post()
                await _sleep_until(due_ns)
                self.tally.overlapped |= free.locked()
                await free.acquire()
                group.create_task(
                    self._run_conversation(conversation, post, scheduled, phase, due_ns, free)
                )
                # Lets the request leave before the next prompt is made.
                await asyncio.sleep(0)

    async def _run_conversation(
        self,
        conversation: Conversation,
        post: Post,
        scheduled: Scheduled,
        phase: LoadPhase,
        due_ns: int,
        free: asyncio.Semaphore,
    ) -> int:
        """Sends each turn. It starts holding the semaphore, and releases it during think time.

        Returns when a stream has rested from the last one.
        """
        for turn in itertools.count():
            reply = await self._sender.send(post, phase, due_ns, scheduled.source.spec.name, turn)
            free.release()
            rest_s = reply.rest_s * phase.closed_loop
            due_ns = now_ns() + round(max(scheduled.source.spec.think_s, rest_s) * NS_PER_S)
            if turn + 1 == scheduled.turns or due_ns >= phase.end_ns or self.tally.server_gone:
                break
            conversation.add_reply(reply)
            post = conversation.next_post()
            await _sleep_until(due_ns)
            await free.acquire()
        return now_ns() + round(rest_s * NS_PER_S)

    def _begin(self, scheduled: Scheduled, phase: LoadPhase) -> Conversation:
        variation = Variation(phase.max_tokens)
        return Conversation(self._plan, self._engine, scheduled, phase.name, variation)

    @asynccontextmanager
    async def _monitoring_client(self, number: int) -> AsyncIterator[None]:
        """Records whether this process keeps up, which no request's own times can show."""

        async def check() -> None:
            then_ns, ran_ns = now_ns(), time.process_time_ns()
            while True:
                await asyncio.sleep(_CHECK_CLIENT_EVERY_S)
                elapsed_ns, run_ns = now_ns() - then_ns, time.process_time_ns() - ran_ns
                then_ns, ran_ns = then_ns + elapsed_ns, ran_ns + run_ns
                late_ns = max(elapsed_ns - round(_CHECK_CLIENT_EVERY_S * NS_PER_S), 0)
                self._emit(
                    ClientTime(then_ns, number, self._share.worker, elapsed_ns, run_ns, late_ns)
                )

        task = asyncio.create_task(check())
        try:
            yield
        finally:
            task.cancel()


async def _sleep_until(due_ns: int) -> None:
    while (left_ns := due_ns - now_ns()) > _TIMER_NS:
        await asyncio.sleep(max(left_ns // _TIMER_NS - 1, 1) * _TIMER_NS / NS_PER_S)
    if left_ns > 0:
        # Blocking is harmless: data that arrives meanwhile has a kernel timestamp.
        time.sleep(left_ns / NS_PER_S)


def _allow_many_sockets() -> None:
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2 * MAX_IN_FLIGHT if hard < 0 else min(2 * MAX_IN_FLIGHT, hard)
        if 0 <= soft < wanted:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
