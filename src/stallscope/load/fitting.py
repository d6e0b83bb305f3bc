"""A short load that shows what a step costs at each batch size, context and prompt length.

Each round has some streams, and single prompts that are prefilled beside them. Lengths follow the
speed that the server has shown so far, so the rounds suit a CPU as well as a GPU. The last rounds
keep the server busy with the load's own lengths, which is where its capacity is decided.
"""

import asyncio
import itertools
import math
import random
import time
from dataclasses import dataclass
from statistics import fmean

from msgspec.structs import replace

from stallscope.engines.engine import Engine
from stallscope.load.mix import Source
from stallscope.load.plan import Plan
from stallscope.load.sender import LoadPhase, Sender
from stallscope.load.traffic.conversation import Conversation
from stallscope.load.traffic.schedule import Scheduled
from stallscope.load.traffic.turns import Turn, turns_of
from stallscope.run.clock import now_ns
from stallscope.run.tables import Purpose

_ROUNDS = 16
_STEADY_SHARE = 0.3
_FEW_STREAMS, _MOST_STREAMS = 16, 256
_SHORT_PROMPT, _LONGEST_PROMPT = 8, 20_000
_LEAST_STEPS, _MOST_STEPS = 8, 128
# Of the context and of the KV cache, which leaves room for a template and for other clients.
_CONTEXT_SHARE, _KV_SHARE = 0.8, 0.6
_PHASE = LoadPhase("fitting", Purpose.LOAD, stage=0)


@dataclass(frozen=True)
class Room:
    """What the server says that it holds."""

    slots: int | None
    kv_tokens: int | None
    context_tokens: int | None


class _RefusedError(Exception):
    """The server failed a request for another reason than its length."""


class FittingLoad:
    def __init__(self, sender: Sender, engine: Engine, plan: Plan, room: Room) -> None:
        self._sender, self._engine, self._plan, self._room = sender, engine, plan, room
        self._draws, self._ordinals = random.Random(0), itertools.count()
        self._kv_tokens = _KV_SHARE * (room.kv_tokens or math.inf)
        context = min(_CONTEXT_SHARE * (room.context_tokens or math.inf), self._kv_tokens)
        self._most_steps = min(_MOST_STEPS, context / 3)
        self._longest = min(context - self._most_steps, _LONGEST_PROMPT)
        self._token_s, self._template_tokens = math.inf, 0
        self._completes = engine.owner is not None
        self._step_s: dict[int, float] = {}

    async def run(self, budget_s: float) -> None:
        end_s, round_s = time.monotonic() + budget_s, budget_s / _ROUNDS
        try:
            async with asyncio.timeout(budget_s):
                await self._rounds(end_s - _STEADY_SHARE * budget_s, round_s)
                most = self._levels(round_s)[-1]
                await self._steady(most, 0.4, (end_s - time.monotonic()) / 2)
                await self._steady(most, 0.1, end_s - time.monotonic())
        except* (TimeoutError, _RefusedError):
            pass

    async def _rounds(self, end_s: float, round_s: float) -> None:
        await self._time_alone(round_s)
        for number in itertools.count():
            if not number or self._prefill_s(self._longest) < round_s / 4:
                await self._longest_prompt(round_s)
            for place, streams in enumerate(self._levels(round_s)):
                if (left_s := end_s - time.monotonic()) < round_s / 2:
                    return
                long, at_once = (number + place) % 2 == 1, (number + place) % 4 > 1
                await self._round(streams, min(round_s, left_s / 2), long, at_once)

    async def _time_alone(self, round_s: float) -> None:
        steps, tokens = _LEAST_STEPS, 4 * _SHORT_PROMPT
        prompt_s = min([await self._send(_SHORT_PROMPT, 1) for _ in range(2)])
        took_s = await self._send(_SHORT_PROMPT, steps + 1)
        self._step_s[1] = max(took_s - prompt_s, took_s / 4) / steps
        while True:
            took_s = await self._send(tokens, 1)
            if (tokens := 4 * tokens) > self._longest or took_s > round_s / 8:
                return

    async def _longest_prompt(self, round_s: float) -> None:
        """The pauses of a stream beside it show how many tokens a step takes."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._send(_SHORT_PROMPT, 4 * _LEAST_STEPS))
            await asyncio.sleep(4 * self._step_s[1] + self._prefill_s(_SHORT_PROMPT))
            await self._send(round_s / self._token_s, 2)

    def _levels(self, round_s: float) -> list[int]:
        most = min(
            self._room.slots or _MOST_STREAMS,
            _MOST_STREAMS,
            max(round_s / self._prefill_s(4 * _SHORT_PROMPT), 8),
            self._kv_tokens / (8 * _SHORT_PROMPT),
        )
        sizes = [*(2**power for power in range(9)), *((3, 6) if most <= _FEW_STREAMS else ())]
        return sorted({max(min(size, int(most)), 1) for size in sizes})

    async def _round(self, streams: int, round_s: float, long: bool, at_once: bool) -> None:
        step_s = self._step_s.get(streams) or 1.4 * self._step_s[max(self._step_s)]
        room = self._kv_tokens / streams
        steps = min(max(round_s / 2 / step_s, _LEAST_STEPS), self._most_steps, room / 2)
        prompt = min(round_s / 3 / self._token_s / streams, room - steps, self._longest / 1.5)
        prompt = max(prompt if long else min(prompt / 4, 8 * _SHORT_PROMPT), _SHORT_PROMPT)
        prefill_s = streams * self._prefill_s(prompt)
        spread_s = 0.0 if at_once else prefill_s + steps * step_s / 4

        async def stream(place: int) -> float:
            await asyncio.sleep(spread_s * place / streams)
            lengths = prompt * self._draws.uniform(0.5, 1.5), steps * self._draws.uniform(0.7, 1)
            return await self._send(*lengths)

        began_s, beside_s = time.monotonic(), 0.0
        async with asyncio.TaskGroup() as group:
            every = [group.create_task(stream(place)) for place in range(streams)]
            _, going = await asyncio.wait(every, timeout=max(spread_s, prefill_s) + 2 * step_s)
            while going and beside_s < round_s / 6 and streams < (self._room.slots or math.inf):
                most = min(round_s / 6 / self._token_s, self._longest, self._kv_tokens / 3)
                tokens = _SHORT_PROMPT * (most / _SHORT_PROMPT) ** self._draws.random()
                await self._send(tokens, 2, bare=tokens < self._template_tokens)
                beside_s += self._prefill_s(tokens) + step_s
                _, going = await asyncio.wait(going, timeout=self._draws.uniform(2, 6) * step_s)
        took_s = time.monotonic() - began_s
        self._step_s[streams] = max(took_s - prefill_s - beside_s, took_s / 4) / steps

    async def _steady(self, most: float, share: float, span_s: float) -> None:
        """`share` of the `most` streams each send a request soon after their last has ended."""
        first, end_s = self._plan.sources[0], time.monotonic() + span_s

        def drawn() -> Turn:
            return next(turns_of(self._plan, Scheduled(first, self._draws.randrange(2**30), 1)))

        def prompt() -> float:
            return min(drawn().tokens, span_s / 10 / self._token_s, self._longest)

        usual = fmean(prompt() for _ in range(20))
        most = min(
            most, self._kv_tokens / (usual + self._most_steps), span_s / 3 / self._prefill_s(usual)
        )
        streams = max(round(most * (share if most > _FEW_STREAMS else share**0.5)), 1)
        step_s = self._step_s[min(self._step_s, key=lambda level: abs(level - streams))]
        asked = fmean(drawn().output_tokens for _ in range(20))
        steps = max(min(asked, self._most_steps, span_s / 8 / step_s), 3)
        request_s = steps * step_s + streams * self._prefill_s(usual)

        async def stream() -> None:
            await asyncio.sleep(self._draws.random() * request_s)
            took_s = request_s
            while time.monotonic() + 1.2 * took_s < end_s:
                took_s = await self._send(prompt(), steps * self._draws.uniform(0.5, 1.5))
                await asyncio.sleep(self._draws.random() * step_s)

        async with asyncio.TaskGroup() as group:
            for _ in range(streams):
                group.create_task(stream())

    def _prefill_s(self, tokens: float) -> float:
        return (tokens + self._template_tokens) * self._token_s

    async def _send(
        self, prompt_tokens: float, output_tokens: float, *, bare: bool = False
    ) -> float:
        """With the fields of the load's first class, since sampling has its cost.

        A `bare` prompt has no chat template, which would hide what the shortest prompts cost.
        """
        first = self._plan.sources[0]
        tokens = max(int(min(prompt_tokens, self._longest)), 1)
        lengths = {"input_tokens": str(tokens), "output_tokens": str(max(round(output_tokens), 1))}
        spec = replace(first.spec, **lengths, prefix_tokens=0, turns=1, dataset=None, stream=True)
        if bare := bare and self._completes:
            spec = replace(spec, endpoint="completions")
        one = Scheduled(Source(spec, first.extra_body, None), next(self._ordinals), 1)
        post = Conversation(self._plan, self._engine, one, _PHASE.name).next_post()
        began_s = time.monotonic()
        reply = await self._sender.send(post, _PHASE, now_ns(), spec.name)
        if bare:
            self._completes = not reply.failure
            return time.monotonic() - began_s
        if reply.failure and reply.failure.kind != "empty":
            if reply.status not in (400, 413) or tokens <= 8 * _SHORT_PROMPT:
                raise _RefusedError
            self._longest = min(self._longest, tokens / 2)
            return self._prefill_s(tokens)
        if tokens == _SHORT_PROMPT:
            self._template_tokens = max(reply.prompt_tokens - tokens, 0)
        took_s = time.monotonic() - began_s
        # The least, since a kernel that compiles at first use would shrink every later prompt.
        self._token_s = min(self._token_s, took_s / (tokens + self._template_tokens))
        return took_s
