"""Checks and edits the few fields that we need in a user's request body."""

from collections.abc import Mapping
from typing import Any

import msgspec

from stallscope.errors import InputError
from stallscope.load.checks import MAX_CHOICES, MAX_TOKENS

MAX_DEPTH = 64
LENGTH_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


def checked_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Fields that can be sent as JSON, with a usable length and number of choices."""
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        members = (value.values() if isinstance(value, Mapping) else value for value in level)
        level = [item for items in members for item in items if isinstance(item, dict | list)]
        if not level:
            break
    else:
        raise InputError(f"the request is nested over the limit of {MAX_DEPTH} levels")
    # llama.cpp takes -1 for an answer without a limit.
    bounds = {"n": (1, MAX_CHOICES), **dict.fromkeys(LENGTH_FIELDS, (-1, MAX_TOKENS))}
    checked = dict(fields)
    if not isinstance(stream := checked.get("stream"), bool | None):
        raise InputError(f"stream must be true or false, not {stream!r:.40}")
    for name, (low, high) in bounds.items():
        if isinstance(value := checked.get(name), float) and value.is_integer():
            value = checked[name] = int(value)
        if value is not None and not (type(value) is int and value and low <= value <= high):
            raise InputError(f"{name} must be a whole number from 1 to {high:,}, not {value!r:.40}")
    try:
        msgspec.json.encode(checked)
    except (TypeError, ValueError) as error:
        raise InputError(f"the request cannot be sent as JSON: {error}") from error
    return checked


def asked_tokens(body: Mapping[str, Any]) -> int | None:
    return next((body[name] for name in LENGTH_FIELDS if (body.get(name) or 0) > 0), None)


def prompt_field(body: Mapping[str, Any]) -> str:
    return next(name for name in ("messages", "prompt", "input", "query") if name in body)


def has_media(body: Mapping[str, Any]) -> bool:
    contents = (message.get("content") for message in body.get("messages", ()))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and part.get("type", "text") != "text" for part in parts)


def with_prompt_prefix(body: dict[str, Any], text: str) -> dict[str, Any]:
    """Puts `text` before the prompt. A prompt of token ids stays as it is."""
    name = prompt_field(body)
    if type(body[name]) is str:
        return body | {name: text + body[name]}
    if name == "prompt":
        return body
    first, *rest = body[name]
    if type(first) is str:
        return body | {name: [text + one for one in body[name]]}
    content = first.get("content") or ""
    part = {"type": "text" if name == "messages" else "input_text", "text": text}
    content = [part, *content] if isinstance(content, list) else f"{text}{content}"
    return body | {name: [first | {"content": content}, *rest]}
