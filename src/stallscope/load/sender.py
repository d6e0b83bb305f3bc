"""Sends one request of a load: chooses its engine, its optional fields and its number."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass

from msgspec.structs import replace

from stallscope.engines.engine import Engine
from stallscope.load.plan import Plan
from stallscope.load.tally import Tally
from stallscope.load.traffic.optional import REFUSING_STATUSES, find_refused, without
from stallscope.load.wire.client import UNREACHABLE, Client, Post, Reply
from stallscope.run.clock import now_ns
from stallscope.run.tables import UNKNOWN, Purpose, Refusal, Request


@dataclass(frozen=True)
class LoadPhase:
    """A stage, or an unmeasured phase such as the warm-up. It may send to just one `engine`."""

    name: str
    purpose: Purpose
    stage: int = UNKNOWN
    end_ns: float = float("inf")
    max_tokens: int | None = None
    engine: int | None = None
    trial: int = UNKNOWN
    closed_loop: bool = False


_FIELD_CHECK = LoadPhase("", Purpose.FIELD_CHECK)
# A check that is turned away says nothing of its fields.
_FIELD_CHECK_TRIES = 3


class Sender:
    """Process number `worker` takes every `workers`-th request number."""

    def __init__(
        self, client: Client, engine: Engine, plan: Plan, tally: Tally, worker: int, workers: int
    ) -> None:
        self._client, self._tally, self._emit = client, tally, client.emit
        self._engine, self._pinned = engine, plan.pinned
        self._tag = plan.workload.request_tag
        self._worker, self._workers = worker, workers
        self._in_flight, self._in_flight_by_engine = 0, [0] * plan.engines
        self._last_engine = worker - 1
        # For each kind of request, the search for the rejected fields. None once one succeeded.
        self._searches: dict[Hashable, asyncio.Task[list[str]] | None] = {}
        self._refused: dict[Hashable, list[str]] = {}
        self._ignored = plan.ignored_fields

    async def send(
        self, post: Post, phase: LoadPhase, due_ns: int, class_name: str = "", turn: int = 0
    ) -> Reply:
        if id_field := self._id_field(post):
            post = replace(post, optional=(*post.optional, id_field))
        sent = without(post, (*self._ignored, *self._refused.get(post.kind, ())))
        request, reply = await self._send(sent, phase, due_ns, class_name, turn)
        if reply.failure is None:
            self._searches.setdefault(post.kind, None)
        elif reply.status in REFUSING_STATUSES and (refused := await self._find_refused(sent)):
            for field in refused:
                self._emit(Refusal(request, field))
            _, reply = await self._send(without(sent, refused), phase, now_ns(), class_name, turn)
        self._count(reply, phase.purpose, now_ns() - due_ns)
        return reply

    async def _find_refused(self, post: Post) -> list[str]:
        """Requests that are refused meanwhile wait for the one search."""

        async def is_refused(trial: Post) -> bool:
            for _ in range(_FIELD_CHECK_TRIES):
                reply = (await self._send(trial, _FIELD_CHECK, now_ns(), "", 0))[1]
                if not reply.rate_limited:
                    break
                await asyncio.sleep(reply.rest_s)
            return reply.status in REFUSING_STATUSES

        if post.optional and post.kind not in self._searches:
            self._searches[post.kind] = asyncio.create_task(find_refused(post, is_refused))
        if search := self._searches.get(post.kind):
            self._refused[post.kind] = search.result() if search.done() else await search
        return [field for field in self._refused.get(post.kind, ()) if field in post.optional]

    async def _send(
        self, post: Post, phase: LoadPhase, due_ns: int, class_name: str, turn: int
    ) -> tuple[int, Reply]:
        tally = self._tally
        request = tally.next_request + self._worker
        tally.next_request += self._workers
        name = f"{self._tag}{request}"
        if (id_field := self._id_field(post)) and id_field in post.optional:
            post = post.with_id(id_field, name)
        engine = self._least_busy() if self._pinned and phase.engine is None else phase.engine
        label = "" if engine is None else str(engine)
        what = phase.stage, phase.purpose, due_ns, now_ns(), class_name, turn
        lengths = post.input_tokens, post.shared_tokens, post.output_tokens, post.choices
        sent_as = len(post.body), label, phase.trial, post.conversation
        self._emit(Request(request, *what, *lengths, *sent_as, post.streamed, post.inputs))
        self._count_in_flight(engine, 1)
        tally.overlapped |= self._in_flight > 1 and phase.engine is None
        named = {self._engine.request_id_header: name, self._engine.rank_header: label}
        headers = {header: value for header, value in named.items() if header and value}
        reply = await self._client.send(request, post, headers)
        self._count_in_flight(engine, -1)
        return request, reply

    def _id_field(self, post: Post) -> str | None:
        engine = self._engine
        return engine.response_id_field if post.endpoint == "responses" else engine.request_id_field

    def _least_busy(self) -> int:
        """Ties are broken round-robin."""
        count = len(self._in_flight_by_engine)
        in_turn = ((self._last_engine + step) % count for step in range(1, count + 1))
        self._last_engine = min(in_turn, key=self._in_flight_by_engine.__getitem__)
        return self._last_engine

    def _count_in_flight(self, engine: int | None, change: int) -> None:
        self._in_flight += change
        if engine is not None:
            self._in_flight_by_engine[engine] += change

    def _count(self, reply: Reply, purpose: Purpose, took_ns: int) -> None:
        tally, failure = self._tally, reply.failure
        tally.drafted |= reply.drafted
        if purpose is Purpose.LOAD:
            tally.ok += failure is None
            tally.request_ns += took_ns * (failure is None)
            tally.failed += failure is not None
            tally.rate_limited += reply.rate_limited
        if failure and purpose in (Purpose.LOAD, Purpose.WARMUP):
            tally.first_failure = tally.first_failure or failure
            tally.timed_out += failure.kind == "timeout"
            tally.server_gone |= failure.kind == UNREACHABLE
