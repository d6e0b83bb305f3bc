"""Follows llama.cpp's slots from line to line, and makes a `Request` of each task."""

import re
from collections import deque
from dataclasses import dataclass

from stallscope.engines.logs.tally import Tally
from stallscope.run.served import Request

_MAX_SLOTS, _MAX_WAITING = 1024, 4096
_NUMBER = r"(\d{1,9}(?:\.\d{1,9})?)"
_MESSAGE = re.compile(
    "|".join(
        f"(?P<{name}>{wording})".replace("<N>", _NUMBER)
        for name, wording in {
            "launched": r"processing task",
            "released": r"stop processing: n_(?:tokens|past) = <N>",
            "similar": r"selected slot by (?:LCP|lcp) similarity, (?:f_)?sim_best = <N>",
            "prompt": r"new prompt, .{0,80}(?:task\.n_tokens|n_prompt_tokens) = <N>",
            "matched": r"n_past = <N>, (?:slot\.prompt\.|cache_)tokens\.size",
            "prefilling": r"prompt processing, n_tokens = +<N>, progress = <N>, t = +<N> s",
            "decoding": r"n_(?:decoded|gen) = +<N>, tg = +<N> t/s",
        }.items()
    ),
    re.ASCII,
)


@dataclass
class _Task:
    """`similar` is the part of its prompt that the slot held, and `matched` the same in tokens."""

    prefill_s: float = 0
    prefilled: float = 0
    decode_s: float = 0
    output: float = 0
    prompt: float = 0
    similar: float = 0
    matched: float = 0
    waited_s: float = 0
    batch: int = 0
    done: bool = False
    end_s: float | None = None

    def request(self) -> Request:
        shared = self.matched or self.similar * self.prompt
        reread = shared - (self.prompt - self.prefilled) if self.prompt else 0
        return Request(
            prefill_s=round(self.prefill_s, 6),
            prefilled_tokens=self.prefilled,
            decode_s=round(self.decode_s, 6),
            output_tokens=self.output,
            waited_s=round(self.waited_s, 3),
            prompt_tokens=max(self.prompt, self.prefilled),
            reread_tokens=round(min(max(reread, 0), self.prefilled)),
            batch=self.batch,
            end_s=self.end_s and round(self.end_s, 3),
        )


@dataclass
class _Arrival:
    """`at_s` is None until a log without times shows during which request it came."""

    at_s: float | None
    # Another request ended while it was not running.
    passed: bool = False


class Slots:
    def __init__(self) -> None:
        self._tasks: dict[int, _Task] = {}
        self._similar: dict[int, float] = {}
        self._arrivals: deque[_Arrival] = deque(maxlen=_MAX_WAITING)
        self._last = 0
        # For a log without times: how long the engine has worked.
        self._worked_s = 0.0

    def at(self, slot: str | None) -> int:
        """A line of times without a slot belongs to the line before it."""
        if slot is not None:
            self._last = int(slot) % _MAX_SLOTS
        return self._last

    def arrive(self, now_s: float | None) -> None:
        self._arrivals.append(_Arrival(now_s))

    def idle(self) -> None:
        """A request that was refused never gets a slot."""
        self._arrivals.clear()

    def note(self, slot: int, message: str, now_s: float | None, tally: Tally) -> None:
        if not (found := _MESSAGE.match(message)):
            return
        numbers = [float(text) for text in found.groups()[found.lastindex :] if text]
        if found.lastgroup == "similar":
            self._similar[slot] = numbers[0]
            return
        if found.lastgroup == "launched":
            self._launch(slot, now_s, tally)
            return
        if found.lastgroup == "prompt" and slot in self._tasks and self._tasks[slot].done:
            self._end(slot, tally)
        task = self._tasks.setdefault(slot, _Task())
        match found.lastgroup, numbers:
            case "prompt", [tokens]:
                task.prompt = tokens
            case "matched", [tokens]:
                task.matched = tokens
            case "prefilling", [tokens, _, seconds]:
                task.prefilled, task.prefill_s = tokens, seconds
            case "decoding", [tokens, rate] if rate:
                task.output, task.decode_s = tokens, tokens / rate
            case "released", [tokens]:
                if task.done and "truncated = 1" not in message:
                    task.prompt = task.prompt or max(tokens - task.output + 1, 0)
                self._end(slot, tally)

    def prefilled(self, slot: int, seconds: float, tokens: int, tally: Tally) -> None:
        if slot in self._tasks and self._tasks[slot].done:
            self._end(slot, tally)
        task = self._tasks.setdefault(slot, _Task())
        task.prefill_s, task.prefilled = seconds, tokens

    def decoded(
        self, slot: int, seconds: float, tokens: int, now_s: float | None, tally: Tally
    ) -> None:
        if slot in self._tasks and self._tasks[slot].done:
            self._end(slot, tally)
        task = self._tasks.setdefault(slot, _Task())
        task.decode_s, task.output, task.done, task.end_s = seconds, tokens, True, now_s
        own_s = (task.prefill_s + seconds) / max(task.batch, 1)
        self._worked_s += own_s
        for arrival in reversed(self._arrivals):
            if arrival.passed:
                break
            arrival.passed = True
            if arrival.at_s is None:
                arrival.at_s = max(self._worked_s - own_s / 2, 0)

    @property
    def has_timed(self) -> bool:
        return any(task.done for task in self._tasks.values())

    def close(self, tally: Tally) -> None:
        """A request that was still running counts as far as it had got."""
        for slot in list(self._tasks):
            self._end(slot, tally)

    def _launch(self, slot: int, now_s: float | None, tally: Tally) -> None:
        self._end(slot, tally)
        task = self._tasks[slot] = _Task(similar=self._similar.pop(slot, 0))
        if self._arrivals and (arrival := self._arrivals.popleft()).passed:
            task.waited_s = max(
                (self._worked_s if now_s is None else now_s) - (arrival.at_s or 0), 0
            )
        running = [one for one in self._tasks.values() if not one.done]
        for one in running:
            one.batch = max(one.batch, len(running))

    def _end(self, slot: int, tally: Tally) -> None:
        if (task := self._tasks.pop(slot, None)) and (task.prefill_s or task.decode_s):
            tally.request(task.request())
