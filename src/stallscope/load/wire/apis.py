"""Each endpoint's path, and its answers read as the events of a chat."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from stallscope.load.wire.events import (
    Choice,
    CompletionDetails,
    Decode,
    Delta,
    Event,
    PromptDetails,
    Tokens,
    Usage,
    decode_event,
)
from stallscope.run.manifest import Endpoint

_NOTHING = Event()


@dataclass(frozen=True)
class Api:
    """`document` decodes an answer that is not streamed."""

    path: str
    event: Decode
    document: Decode
    length_field: str = "max_tokens"
    headers: Mapping[str, str] = field(default_factory=dict)


def _one(delta: Delta | None, finish: str | None = None, usage: Usage | None = None) -> Event:
    return Event([Choice(delta=delta, finish_reason=finish)], usage)


def _chat_document(body: bytes) -> Event:
    event = decode_event(body)
    for choice in event.choices or ():
        choice.delta, choice.finish_reason = choice.message, choice.finish_reason or "stop"
    return event


class _Part(msgspec.Struct, gc=False):
    type: str = ""
    text: str | None = None


def _said(parts: list[_Part], text_type: str) -> Delta:
    """Any other part is a call of a tool, or reasoning."""
    text = "".join(part.text or "" for part in parts if part.type == text_type)
    return Delta(text, tool_calls=bool(parts and not text))


class _ResponseUsage(msgspec.Struct, gc=False):
    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    input_tokens_details: PromptDetails | None = None
    output_tokens_details: CompletionDetails | None = None


class _Item(msgspec.Struct, gc=False):
    content: list[_Part] | None = None


class _Response(msgspec.Struct, gc=False):
    status: str | None = None
    error: object = None
    output: list[_Item] | None = None
    usage: _ResponseUsage | None = None

    def ending(self, delta: Delta | None) -> Event:
        if self.error or self.status in ("failed", "cancelled"):
            return Event(error=True)
        usage = Usage(*msgspec.structs.astuple(self.usage)) if self.usage else None
        ended = self.status in ("completed", "incomplete")
        return _one(delta, self.status, usage) if ended else _NOTHING


class _ResponseEvent(msgspec.Struct, gc=False):
    type: str = ""
    delta: object = None
    response: _Response | None = None
    error: object = None


_decode_response = msgspec.json.Decoder(_Response).decode
_decode_response_event = msgspec.json.Decoder(_ResponseEvent).decode


def _response_event(payload: bytes) -> Event:
    event = _decode_response_event(payload)
    if event.type == "response.output_text.delta":
        return _one(Delta(event.delta))
    if event.type == "response.reasoning_text.delta":
        return _one(Delta(reasoning=event.delta))
    # A summary of the reasoning is not the tokens that were generated.
    if event.delta and "summary" not in event.type:
        return _one(Delta(tool_calls=True))
    if event.error or event.type == "error":
        return Event(error=True)
    return event.response.ending(None) if event.response else _NOTHING


def _response_document(body: bytes) -> Event:
    response = _decode_response(body)
    parts = [part for item in response.output or () for part in item.content or [_Part()]]
    return response.ending(_said(parts, "output_text"))


class _MessageUsage(msgspec.Struct, gc=False):
    """`input_tokens` leaves out those that a cache gave or took."""

    input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    cache_read_input_tokens: Tokens | None = None
    cache_creation_input_tokens: Tokens | None = None

    def as_chat(self, *, ended: bool) -> Usage:
        cached = self.cache_read_input_tokens
        prompt = (self.input_tokens or 0) + (cached or 0) + (self.cache_creation_input_tokens or 0)
        return Usage(prompt, self.output_tokens if ended else None, PromptDetails(cached))


class _Message(msgspec.Struct, gc=False):
    content: list[_Part] | None = None
    stop_reason: str | None = None
    usage: _MessageUsage | None = None
    error: object = None


class _MessageDelta(msgspec.Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _MessageEvent(msgspec.Struct, gc=False):
    delta: _MessageDelta | None = None
    message: _Message | None = None
    usage: _MessageUsage | None = None
    error: object = None


_decode_message = msgspec.json.Decoder(_Message).decode
_decode_message_event = msgspec.json.Decoder(_MessageEvent).decode


def _message_event(payload: bytes) -> Event:
    event = _decode_message_event(payload)
    if delta := event.delta:
        said = Delta(delta.text, reasoning=delta.thinking, tool_calls=delta.partial_json)
        usage = event.usage.as_chat(ended=True) if event.usage else None
        return _one(said, delta.stop_reason, usage)
    if event.message and event.message.usage:
        return Event(usage=event.message.usage.as_chat(ended=False))
    return Event(error=event.error)


def _message_document(body: bytes) -> Event:
    message = _decode_message(body)
    if message.error or message.content is None:
        return Event(error=message.error)
    usage = message.usage.as_chat(ended=True) if message.usage else None
    return _one(_said(message.content, "text"), message.stop_reason or "stop", usage)


class _PooledUsage(msgspec.Struct, gc=False):
    prompt_tokens: Tokens | None = None
    total_tokens: Tokens | None = None


class _Ranked(msgspec.Struct, gc=False):
    meta_info: _PooledUsage | None = None


class _Pooled(msgspec.Struct, gc=False):
    data: list[msgspec.Raw] | None = None
    results: list[msgspec.Raw] | None = None
    usage: _PooledUsage | None = None
    error: object = None


# SGLang ranks in a bare list, with each document's tokens.
_decode_pooled = msgspec.json.Decoder(_Pooled | list[_Ranked]).decode


def _pooled_document(body: bytes) -> Event:
    if isinstance(pooled := _decode_pooled(body), list):
        has_results, usages = bool(pooled), [one.meta_info for one in pooled]
    elif pooled.error:
        return Event(error=True)
    else:
        has_results, usages = bool(pooled.data or pooled.results), [pooled.usage]
    tokens = sum(usage.prompt_tokens or usage.total_tokens or 0 for usage in usages if usage)
    return _one(None, "stop", Usage(tokens)) if has_results else _NOTHING


APIS: dict[Endpoint, Api] = {
    "chat": Api("/v1/chat/completions", decode_event, _chat_document),
    "completions": Api("/v1/completions", decode_event, _chat_document),
    "responses": Api("/v1/responses", _response_event, _response_document, "max_output_tokens"),
    "messages": Api(
        "/v1/messages",
        _message_event,
        _message_document,
        headers={"anthropic-version": "2023-06-01"},
    ),
    "embeddings": Api("/v1/embeddings", _pooled_document, _pooled_document),
    "rerank": Api("/v1/rerank", _pooled_document, _pooled_document),
}
