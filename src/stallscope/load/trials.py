"""Short rounds after the load that vary its requests, to time what each difference costs.

A round has no more streams than the load had on average, and rounds keep below its rate.
"""

import asyncio
import itertools
import math
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

from stallscope.engines.engine import Engine
from stallscope.engines.fields import ADAPTER, group_fields
from stallscope.load.plan import Plan
from stallscope.load.sender import LoadPhase, Sender
from stallscope.load.tally import Tally
from stallscope.load.traffic.conversation import Conversation, Variation, short_prompt
from stallscope.load.traffic.schedule import stage_schedule
from stallscope.load.wire.client import Post
from stallscope.run.clock import NS_PER_S, now_ns
from stallscope.run.tables import Emit, Purpose, TrialKind, TrialRound

BUDGET_S = 20.0

# A round that is under way is cancelled this long after the budget.
_GRACE_S = 5.0
_ROUND_S = 1.5
_MAX_STREAMS = 256
_MAX_TOKENS = 256
_LEAST_PAIRS, _MOST_PAIRS = 2, 3
_NOTICEABLE = 1.08
# The gain that needs no further pair, after one and after more.
_CLEAR = (1.7, 1.35)
_SHORT_PROMPT_TOKENS, _SHORT_OUTPUT_TOKENS = 4, 9
_FIELD_NAME = re.compile(r"[A-Za-z_]\w{0,63}")

Groups = list[frozenset[str]]


@dataclass(frozen=True)
class Questions:
    """`load_s` is how long the load took. `base_model` is that of the adapter that it asked for.

    With `shapes`, rounds of short prompts show what the batch and the context add to a step.
    """

    load_s: float
    base_model: str | None
    shapes: bool


class Trials:
    def __init__(
        self,
        sender: Sender,
        engine: Engine,
        plan: Plan,
        emit: Emit,
        tally: Tally,
        questions: Questions,
    ) -> None:
        self._sender, self._engine, self._plan, self._emit = sender, engine, plan, emit
        self._questions, stages = questions, plan.workload.stages
        request_s = tally.request_ns / NS_PER_S
        most = min(max(stage.concurrency or _MAX_STREAMS for stage in stages), _MAX_STREAMS)
        in_flight = request_s / questions.load_s
        closed = all(stage.closed_loop for stage in stages)
        streams = min(max(math.ceil(in_flight) if closed else int(in_flight), 1), most, tally.ok)
        self._scheduled = list(itertools.islice(stage_schedule(plan, stages[-1]), streams))
        self._scale = min(_ROUND_S * tally.ok / request_s, 1.0)
        self._spacing_s = 0.0 if closed else questions.load_s / tally.ok
        self._numbers = itertools.count()
        self._deadline_s = time.monotonic() + BUDGET_S
        self._free_at_s = self._last_s = 0.0

    async def run(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(BUDGET_S + _GRACE_S):
                await self._vary_fields()
                if self._engine.owner and any(
                    s.spec.endpoint != "completions" for s in self._plan.sources
                ):
                    chat = short_prompt(self._plan, self._engine, "template", 1, chat=True)
                    await self._round(TrialKind.TEMPLATE, [chat], self._next_phase())
                if self._questions.shapes:
                    await self._vary_shape()

    async def _vary_fields(self) -> None:
        """With and without all of them. If that differs, halves are left out to find which."""
        if not (groups := self._field_groups()):
            return
        as_sent_s, bare_s = list[float](), list[float]()
        while len(bare_s) < _MOST_PAIRS:
            if not await self._pair(groups, as_sent_s, bare_s):
                return
            gain = sum(as_sent_s) / sum(bare_s)
            if len(bare_s) >= _LEAST_PAIRS and gain < _NOTICEABLE:
                return
            # Slow rounds must leave time to tell the fields apart.
            if len(groups) > 1 and gain > _CLEAR[len(bare_s) >= _LEAST_PAIRS]:
                break
        between_s, several = fmean(as_sent_s + bare_s), len(groups) > 1
        while len(groups) > 1:
            half, rest = groups[: len(groups) // 2], groups[len(groups) // 2 :]
            if (token_s := await self._without(half)) is None:
                return
            groups = half if token_s < between_s else rest
        for _ in range(_LEAST_PAIRS * several):
            await self._pair(groups, as_sent_s, bare_s)

    async def _pair(self, groups: Groups, as_sent_s: list[float], bare_s: list[float]) -> bool:
        """Adds to both lists, in the other order than the pair before. Returns whether it ended."""
        sides = [(as_sent_s, groups[:0]), (bare_s, groups)]
        for times_s, without in reversed(sides) if len(bare_s) % 2 else sides:
            if (token_s := await self._without(without)) is None:
                return False
            times_s.append(token_s)
        return True

    def _field_groups(self) -> Groups:
        names = {ADAPTER} if self._questions.base_model else set()
        for one in self._scheduled:
            given = (one.entry and one.entry.body) or {}
            fields = given | one.source.extra_body
            names |= {n for n in filter(_FIELD_NAME.fullmatch, fields) if fields[n] is not None}
        return group_fields(names)

    async def _without(self, groups: Groups) -> float | None:
        fields = frozenset[str]().union(*groups)
        model = self._questions.base_model if ADAPTER in fields else None
        variation, phase = Variation(_MAX_TOKENS, self._scale, fields, model), self._next_phase()
        posts = [
            Conversation(self._plan, self._engine, one, phase.name, variation).next_post()
            for one in self._scheduled
        ]
        return await self._round(TrialKind.FIELDS, posts, phase, fields)

    async def _vary_shape(self) -> None:
        sizes = {1: TrialKind.ONE_STREAM, len(self._scheduled): TrialKind.SHORT_PROMPTS}
        lengths = _SHORT_PROMPT_TOKENS, _SHORT_OUTPUT_TOKENS
        for streams, kind in sizes.items():
            phase = self._next_phase()
            posts = [
                short_prompt(self._plan, self._engine, f"{phase.name}/{number}", *lengths)
                for number in range(streams)
            ]
            await self._round(kind, posts, phase)

    def _next_phase(self) -> LoadPhase:
        number = next(self._numbers)
        return LoadPhase(f"trial-{number}", Purpose.TRIAL, trial=number)

    async def _round(
        self, kind: TrialKind, posts: Sequence[Post], phase: LoadPhase, without: Iterable[str] = ()
    ) -> float | None:
        """Its time for each token of a choice. None if it failed, or would not end in time."""
        start_s = max(time.monotonic(), self._free_at_s)
        if start_s + self._last_s * (kind is TrialKind.FIELDS) > self._deadline_s:
            return None
        await asyncio.sleep(start_s - time.monotonic())
        self._emit(TrialRound(phase.trial, kind.value, " ".join(sorted(without))))
        replies = await asyncio.gather(*(self._sender.send(p, phase, now_ns()) for p in posts))
        self._last_s = time.monotonic() - start_s
        self._free_at_s = start_s + self._spacing_s * len(posts)
        if failures := [reply.failure for reply in replies if reply.failure]:
            # A server that is overloaded or gone gets no more. A refused field is no such sign.
            refused = all(reply.status in (200, 400, 404, 422) for reply in replies)
            timed_out = any(failure.kind == "timeout" for failure in failures)
            self._deadline_s *= refused and not timed_out
            return None
        tokens = sum(r.tokens / post.choices for r, post in zip(replies, posts, strict=True))
        return self._last_s / max(tokens, 1)
