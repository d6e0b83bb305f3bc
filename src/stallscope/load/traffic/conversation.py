"""Makes the request bodies of one conversation, each from the replies so far."""

from typing import Any

import msgspec

from stallscope.engines.engine import Engine
from stallscope.load.datasets.bodies import asked_tokens, with_prompt_prefix
from stallscope.load.datasets.entries import Entry
from stallscope.load.plan import Plan
from stallscope.load.traffic.caching import Isolation, isolate
from stallscope.load.traffic.optional import optional_fields
from stallscope.load.traffic.schedule import Scheduled
from stallscope.load.traffic.turns import DEFAULT_OUTPUT_TOKENS, length_draws, output_tokens
from stallscope.load.wire.client import Post, Reply
from stallscope.run.tables import UNKNOWN

_LEAST_SCALED_TOKENS = 10
_PATHS = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}
_STREAMING = {"stream": True, "stream_options": {"include_usage": True}}


class _Prompt(msgspec.Struct, frozen=True):
    text: str
    tokens: int
    shared_tokens: int


class Variation(msgspec.Struct, frozen=True):
    """How an unmeasured request differs from the load's.

    `scale` shortens the output and a made-up prompt. `model` replaces an adapter.
    """

    max_tokens: int | None = None
    scale: float = 1.0
    without: frozenset[str] = frozenset()
    model: str | None = None

    def scaled(self, tokens: int) -> int:
        return min(max(round(tokens * self.scale), _LEAST_SCALED_TOKENS), tokens)

    def kept(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if name not in self.without}


_AS_IN_LOAD = Variation()


class Conversation:
    """Lengths depend only on the seed and the ordinal, so every stage gets the same ones.

    `phase` names the stage or the warm-up.
    """

    def __init__(
        self,
        plan: Plan,
        engine: Engine,
        scheduled: Scheduled,
        phase: str,
        variation: Variation = _AS_IN_LOAD,
    ) -> None:
        self._plan, self._engine, self._scheduled, self._phase = plan, engine, scheduled, phase
        self._source, self._entry = scheduled.source, scheduled.entry or Entry()
        self._variation = variation
        self._spec = spec = scheduled.source.spec
        workload = plan.workload
        self._draws = length_draws(plan, scheduled)
        seed = plan.nonce if workload.seed is None else workload.seed
        self._key = f"{seed}/{'' if workload.cache == 'warm' else phase}/{spec.name}"
        self._messages = [_message("system", self._entry.system)] if self._entry.system else []
        self._history_tokens = self._turn = 0

    def next_post(self) -> Post:
        dataset = self._source.dataset
        cycle = self._scheduled.ordinal // len(dataset.entries) if dataset else 0
        name = f"{self._phase}/{self._spec.name}"
        request = f"{name}/{self._scheduled.ordinal}/{self._turn}"
        isolation = isolate(self._plan, self._engine, self._source, f"{name}/{cycle}", request)
        if self._entry.body is not None:
            return self._post(self._whole_body(self._entry.body), isolation, UNKNOWN, 0)
        prompt = self._prompt()
        self._messages.append(_message("user", prompt.text))
        tokens = UNKNOWN if prompt.tokens == UNKNOWN else self._history_tokens + prompt.tokens
        shared_tokens = self._history_tokens + prompt.shared_tokens
        self._history_tokens += max(prompt.tokens, 0)
        return self._post(self._own_body(), isolation, tokens, shared_tokens)

    def add_reply(self, reply: Reply) -> None:
        """After a failure the conversation goes on, so that the stage sends what was asked."""
        self._turn += 1
        self._messages.append(_message("assistant", reply.text or "..."))
        self._history_tokens += reply.tokens // (self._source.extra_body.get("n") or 1)

    def _prompt(self) -> _Prompt:
        own, spec, words = self._own_prompt(), self._spec, self._plan.words
        if self._turn or not spec.prefix_tokens:
            return own
        key = f"{self._key}/prefix/{self._scheduled.ordinal % spec.prefixes}"
        tokens = UNKNOWN if own.tokens == UNKNOWN else own.tokens + spec.prefix_tokens
        text = words.text(spec.prefix_tokens, key) + own.text
        return _Prompt(text, tokens, spec.prefix_tokens + own.shared_tokens)

    def _own_prompt(self) -> _Prompt:
        entry, words, dataset = self._entry, self._plan.words, self._source.dataset
        follows = self._spec.prefix_tokens > 0 and not self._turn
        if entry.turns:
            return _Prompt(" " * follows + entry.turns[self._turn], UNKNOWN, 0)
        drawn = entry.input_tokens or self._source.input_tokens.draw(self._draws)
        tokens = left = self._variation.scaled(drawn)
        pieces: list[str] = []
        for block in entry.blocks:
            if size := min((dataset and dataset.block_tokens) or 0, left):
                key = f"{self._key}/block/{block}"
                pieces.append(words.text(size, key, follows=follows or bool(pieces)))
                left -= size
        if left:
            # Behind a shared prefix the rest is new in every stage, also with a warm cache.
            phase = self._phase if self._spec.prefix_tokens else ""
            key = f"{self._key}/{phase}/{self._scheduled.ordinal}/{self._turn}"
            pieces.append(words.text(left, key, follows=follows or bool(pieces)))
        return _Prompt("".join(pieces), tokens, tokens - left)

    def _output_tokens(self) -> int | None:
        return output_tokens(self._plan, self._scheduled, self._turn, self._draws)

    def _own_body(self) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": self._spec.model or self._plan.workload.model,
            "max_tokens": self._output_tokens() or DEFAULT_OUTPUT_TOKENS,
        }
        if self._spec.endpoint == "completions":
            return body | {"prompt": "\n".join(m["content"] for m in self._messages)}
        return body | {"messages": self._messages}

    def _whole_body(self, given: dict[str, Any]) -> dict[str, Any]:
        model = self._spec.model or given.get("model") or self._plan.workload.model
        body = {**self._variation.kept(given), "model": model, "stream": True}
        if asked_tokens(body) is None and (tokens := self._output_tokens()):
            body["max_tokens"] = tokens
        return body

    def _post(
        self, body: dict[str, Any], isolation: Isolation, input_tokens: int, shared_tokens: int
    ) -> Post:
        ours: dict[str, Any] = {**_STREAMING, **self._engine.counting_fields, **isolation.fields}
        variation = self._variation
        extra = variation.kept(self._source.extra_body)
        # A logged request has the length that its answer had.
        if self._entry.body is None or self._entry.output_tokens:
            ours |= self._engine.full_length_fields
            if extra.get("n") in (None, 1):  # Engines refuse several greedy choices.
                ours["temperature"] = 0
        unasked = {name: ours[name] for name in ours if name not in body and name not in extra}
        if isinstance(options := body.get("stream_options"), dict):
            body["stream_options"] = ours["stream_options"] | options
        body = _with_extra(ours | body, extra)
        if variation.max_tokens:
            tokens = variation.scaled(asked_tokens(body) or variation.max_tokens)
            body.pop("max_completion_tokens", None)
            body["max_tokens"] = min(tokens, variation.max_tokens)
        if variation.model:
            body["model"] = variation.model
        return Post(
            _PATHS["chat" if "messages" in body else "completions"],
            msgspec.json.encode(
                with_prompt_prefix(body, isolation.prefix) if isolation.prefix else body
            ),
            input_tokens=input_tokens,
            shared_tokens=shared_tokens,
            output_tokens=asked_tokens(body) or UNKNOWN,
            choices=body.get("n") or 1,
            keep_text=self._turn + 1 < self._scheduled.turns,
            optional=optional_fields(unasked),
            isolated_by=next(iter(isolation.fields)) if isolation.salt else "",
            salt=isolation.salt,
            conversation=self._scheduled.ordinal,
        )


def short_prompt(
    plan: Plan, engine: Engine, key: str, tokens: int, output_tokens: int = 1, *, chat: bool = False
) -> Post:
    """A prompt of that many tokens that no cache holds, without any field of the load's."""
    ours = {
        **_STREAMING,
        **engine.counting_fields,
        **engine.full_length_fields,
        **({engine.cache_switch_field: False} if engine.cache_switch_field else {}),
        "temperature": 0,
    }
    text = plan.words.text(tokens, f"{plan.nonce}/{key}/{tokens}")
    prompt = {"messages": [_message("user", text)]} if chat else {"prompt": text}
    body = ours | {"model": plan.workload.model, **prompt, "max_tokens": output_tokens}
    return Post(
        _PATHS["chat" if chat else "completions"],
        msgspec.json.encode(body),
        tokens,
        output_tokens=output_tokens,
        optional=optional_fields(ours),
    )


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _with_extra(body: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    """A null removes a field. A number of logprobs is converted to the chat endpoint's form."""
    for name, value in extra.items():
        if value is None:
            body.pop(name, None)
        elif name == "logprobs" and type(value) is int and "messages" in body:
            body |= {"logprobs": True, "top_logprobs": value}
        else:
            body[name] = value
    return body
