"""Makes the request bodies of one conversation, each from the replies so far."""

from typing import Any

import msgspec

from stallscope.engines.engine import Engine
from stallscope.load.datasets.bodies import LENGTH_FIELDS, asked_tokens, with_prompt_prefix
from stallscope.load.datasets.entries import Entry
from stallscope.load.matching import text_of
from stallscope.load.plan import Plan
from stallscope.load.traffic.caching import Isolation, isolate
from stallscope.load.traffic.forms import Body, as_message, as_response, chat_message, with_images
from stallscope.load.traffic.images import image_url
from stallscope.load.traffic.optional import optional_fields
from stallscope.load.traffic.schedule import Scheduled
from stallscope.load.traffic.turns import DEFAULT_OUTPUT_TOKENS, length_draws, output_tokens
from stallscope.load.wire.apis import APIS
from stallscope.load.wire.client import Post, Reply
from stallscope.run.manifest import POOLING, Endpoint
from stallscope.run.tables import UNKNOWN

_LEAST_SCALED_TOKENS = 10
_QUERY_TOKENS = 16
_FORMS = {"responses": as_response, "messages": as_message}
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
        self._messages = [chat_message("system", self._entry.system)] if self._entry.system else []
        self._history_tokens = self._turn = 0

    def next_post(self) -> Post:
        dataset = self._source.dataset
        row = self._scheduled.ordinal * (self._spec.inputs or 1)
        cycle = row // len(dataset.entries) if dataset else 0
        name = f"{self._phase}/{self._spec.name}"
        request = f"{name}/{self._scheduled.ordinal}/{self._turn}"
        isolation = isolate(self._plan, self._engine, self._source, f"{name}/{cycle}", request)
        if self._spec.inputs:
            body, *lengths = self._pooling_body()
            return self._post(body, isolation, *lengths)
        if self._entry.body is not None:
            return self._post(self._whole_body(self._entry.body), isolation, UNKNOWN, 0)
        prompt = self._prompt()
        self._messages.append(chat_message("user", prompt.text))
        tokens = UNKNOWN if prompt.tokens == UNKNOWN else self._history_tokens + prompt.tokens
        shared_tokens = self._history_tokens + prompt.shared_tokens
        self._history_tokens += max(prompt.tokens, 0)
        return self._post(self._own_body(), isolation, tokens, shared_tokens)

    def add_reply(self, reply: Reply) -> None:
        """After a failure the conversation goes on, so that the stage sends what was asked."""
        self._turn += 1
        self._messages.append(chat_message("assistant", reply.text or "..."))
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
        if entry.body is not None:
            return _Prompt(" " * follows + text_of(entry), UNKNOWN, 0)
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

    def _own_body(self) -> Body:
        body: Body = {
            "model": self._spec.model or self._plan.workload.model,
            "max_tokens": self._output_tokens() or DEFAULT_OUTPUT_TOKENS,
        }
        if self._spec.endpoint == "completions":
            return body | {"prompt": "\n".join(m["content"] for m in self._messages)}
        return body | {"messages": self._messages}

    def _whole_body(self, given: Body) -> Body:
        model = self._spec.model or given.get("model") or self._plan.workload.model
        body = {**self._variation.kept(given), "model": model}
        if asked_tokens(body) is None and (tokens := self._output_tokens()):
            body["max_tokens"] = tokens
        return body

    def _pooling_body(self) -> tuple[Body, int, int]:
        """With its tokens and the shared ones. Each input is a prompt, or a dataset's next row."""
        spec, first = self._spec, self._scheduled.ordinal * self._spec.inputs
        each = (Scheduled(self._source, first + n, 1) for n in range(spec.inputs))
        inputs = [Conversation(self._plan, self._engine, o, self._phase)._prompt() for o in each]
        texts, tokens = [one.text for one in inputs], [one.tokens for one in inputs]
        body: Body = {"input": texts}
        if spec.endpoint == "rerank":
            query = self._plan.words.text(_QUERY_TOKENS, f"{self._key}/query/{first}")
            body = {"query": query, "documents": texts}
            tokens.append(_QUERY_TOKENS * spec.inputs)
        body["model"] = spec.model or self._plan.workload.model
        total = UNKNOWN if UNKNOWN in tokens else sum(tokens)
        return body, total, sum(one.shared_tokens for one in inputs)

    def _in_form(self, body: Body) -> tuple[Endpoint, Body]:
        """Between chat and completions, a dataset's body decides."""
        spec = self._spec
        if spec.inputs:
            return spec.endpoint, body
        if size := spec.image_size:
            keys = (f"{self._key}/image/{self._scheduled.ordinal}/{n}" for n in range(spec.images))
            body = with_images(body, [image_url(size, key) for key in keys])
        body["stream"] = self._source.streams(self._entry)
        if not body["stream"]:
            body.pop("stream_options", None)
        if form := _FORMS.get(spec.endpoint):
            return spec.endpoint, form(body)
        return "chat" if "messages" in body else "completions", body

    def _our_fields(self, endpoint: Endpoint, streamed: bool, extra: Body) -> Body:
        ours: Body = {"store": False} if endpoint == "responses" else {}
        if streamed and endpoint not in _FORMS:
            ours |= {**_STREAMING, **self._engine.counting_fields}
        # A logged request has the length that its answer had.
        if (self._entry.body is None or self._entry.output_tokens) and endpoint not in POOLING:
            ours |= {} if endpoint == "messages" else self._engine.full_length_fields
            if extra.get("n") in (None, 1):  # Engines refuse several greedy choices.
                ours["temperature"] = 0
        return ours

    def _post(
        self, body: Body, isolation: Isolation, input_tokens: int, shared_tokens: int
    ) -> Post:
        variation, (endpoint, body) = self._variation, self._in_form(body)
        extra, streamed = variation.kept(self._source.extra_body), body.get("stream", False)
        ours: Body = self._our_fields(endpoint, streamed, extra) | isolation.fields
        unasked = {name: ours[name] for name in ours if name not in body and name not in extra}
        if isinstance(options := body.get("stream_options"), dict):
            body["stream_options"] = ours["stream_options"] | options
        if asked_tokens(extra):
            body = _without_length(body)
        body = _with_extra(ours | body, extra)
        if variation.max_tokens and endpoint not in POOLING:
            tokens = variation.scaled(asked_tokens(body) or variation.max_tokens)
            length = {APIS[endpoint].length_field: min(tokens, variation.max_tokens)}
            body = _without_length(body) | length
        if variation.model:
            body["model"] = variation.model
        return Post(
            endpoint,
            msgspec.json.encode(
                with_prompt_prefix(body, isolation.prefix) if isolation.prefix else body
            ),
            input_tokens=input_tokens,
            shared_tokens=shared_tokens,
            output_tokens=asked_tokens(body) or UNKNOWN,
            choices=body.get("n") or 1,
            keep_text=self._turn + 1 < self._scheduled.turns,
            optional=optional_fields(unasked, endpoint, body),
            isolated_by=next(iter(isolation.fields)) if isolation.salt else "",
            salt=isolation.salt,
            conversation=self._scheduled.ordinal,
            streamed=streamed,
            inputs=self._spec.inputs,
            model=str(body.get("model")),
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
    prompt = {"messages": [chat_message("user", text)]} if chat else {"prompt": text}
    body = ours | {"model": plan.workload.model, **prompt, "max_tokens": output_tokens}
    endpoint: Endpoint = "chat" if chat else "completions"
    return Post(
        endpoint,
        msgspec.json.encode(body),
        tokens,
        output_tokens=output_tokens,
        optional=optional_fields(ours, endpoint, body),
        model=plan.workload.model,
    )


def _without_length(body: Body) -> Body:
    return {name: value for name, value in body.items() if name not in LENGTH_FIELDS}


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
