"""Asks a server for the logprobs of its outputs for fixed prompts."""

import re
import secrets
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import msgspec

from stallscope.engines.address import Address
from stallscope.engines.engine import Engine
from stallscope.engines.replies import decoded
from stallscope.load.words import Words
from stallscope.run.experiment import Answer, Position
from stallscope.run.manifest import POOLING

_ANSWER_TOKENS, _TOP_LOGPROBS = 12, 5
_PROMPTS = (
    "The three largest planets are Jupiter,",
    "def mean(values):\n    # The sum of the values over their number.\n    return",
    "A train leaves at nine and arrives at half past eleven. So the whole journey takes",
    "To bake bread, mix flour, water, salt and yeast. Knead the dough until it is smooth, cover it "
    "with a cloth, and let it rise in a warm place. When it has doubled in size,",
    "The lighthouse keeper climbed the stairs each evening to light the lamp. One night in winter "
    "the oil froze, and a ship was near the rocks. He carried the can down to the stove, warmed "
    "it, and ran up again as fast as he could. When he reached the top,",
    # Longer than a block of the KV cache, and than some engines' steps. It is not batched.
    f"Here is a list of words: {Words().text(270, 'answers')}. The list begins with the words",
)


class _Token(msgspec.Struct):
    token: str = ""
    logprob: float | None = None


class _Chosen(_Token):
    top_logprobs: list[_Token] | None = None


class _Logprobs(msgspec.Struct):
    """Chat's form, which llama.cpp uses throughout, or that of completions."""

    content: list[_Chosen] | None = None
    tokens: list[str] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Choice(msgspec.Struct):
    logprobs: _Logprobs | None = None


class _Reply(msgspec.Struct):
    choices: tuple[_Choice]


@dataclass(frozen=True)
class AnswerSampler:
    address: Address
    engine: Engine
    model: str
    endpoint: str
    timeout_s: float

    def ask_all(self) -> tuple[Answer, ...]:
        """Each prompt alone with a full prefill; then batched, with any prefix caching."""
        if self.endpoint in POOLING:
            # Such a model gives no logprobs, and is not asked to generate.
            return (Answer(0, False),)
        salt = secrets.token_hex(16)
        alone = [self._ask(number, False, salt) for number in range(len(_PROMPTS))]
        pool = ThreadPoolExecutor(len(_PROMPTS))
        try:
            together = pool.map(partial(self._ask, batched=True, salt=salt), range(len(alone) - 1))
            return (*alone, *together)
        finally:
            pool.shutdown(wait=False)

    def _ask(self, number: int, batched: bool, salt: str) -> Answer:
        engine, prompt = self.engine, _PROMPTS[number]
        body = {"model": self.model, "max_tokens": _ANSWER_TOKENS, "temperature": 0}
        body |= engine.full_length_fields
        if engine.cache_salt_field:
            body[engine.cache_salt_field] = salt
        if engine.cache_switch_field and not batched:
            body[engine.cache_switch_field] = False
        path = "/v1/completions"
        if self.endpoint == "chat":
            path, messages = "/v1/chat/completions", [{"role": "user", "content": prompt}]
            body |= {"messages": messages, "logprobs": True, "top_logprobs": _TOP_LOGPROBS}
        else:
            body |= {"prompt": prompt, "logprobs": _TOP_LOGPROBS}
        try:
            reply = self.address.post(path, self.timeout_s, msgspec.json.encode(body))
        except OSError:
            return Answer(number, batched, broke=True)
        if reply.status != 200:
            # vLLM reports a NaN logprob as a bad request.
            broke = reply.status == 500 or bool(re.search(rb"(?i)\bnan\b", reply.body))
            return Answer(number, batched, broke=broke)
        return Answer(number, batched, read_positions(reply.body))


def read_positions(body: bytes) -> tuple[Position, ...]:
    """Empty for a reply without logprobs."""
    reply = decoded(body.decode(errors="replace"), _Reply)
    if not (found := reply and reply.choices[0].logprobs):
        return ()
    pairs = [
        (item.token, [(other.token, other.logprob) for other in item.top_logprobs or ()])
        for item in found.content or ()
    ] or [
        (token, list((others or {}).items()))
        for token, others in zip(found.tokens or (), found.top_logprobs or (), strict=False)
    ]
    # Of tokens that print alike, such as parts of a character, the likeliest is kept.
    return tuple(
        Position(
            _checksum(token), {_checksum(t): logprob for t, logprob in others[:_TOP_LOGPROBS][::-1]}
        )
        for token, others in pairs[:_ANSWER_TOKENS]
    )


def _checksum(token: str) -> int:
    return zlib.crc32(token.encode())
