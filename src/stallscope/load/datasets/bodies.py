"""Checks and edits the few fields that we need in a user's request body."""

from collections.abc import Mapping
from typing import Any

import msgspec

from stallscope.errors import InputError
from stallscope.load.checks import MAX_CHOICES, MAX_TOKENS

MAX_DEPTH = 64
_LENGTH_FIELDS = ("max_completion_tokens", "max_tokens")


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
    bounds = {"n": (1, MAX_CHOICES), **dict.fromkeys(_LENGTH_FIELDS, (-1, MAX_TOKENS))}
    checked = dict(fields)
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
    return next((body[name] for name in _LENGTH_FIELDS if (body.get(name) or 0) > 0), None)


def has_media(body: Mapping[str, Any]) -> bool:
    contents = (message.get("content") for message in body.get("messages", ()))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and part.get("type", "text") != "text" for part in parts)


def with_prompt_prefix(body: dict[str, Any], text: str) -> dict[str, Any]:
    """Puts `text` before the prompt. A prompt of token ids stays as it is."""
    if "messages" not in body:
        return body | {"prompt": text + body["prompt"]} if type(body["prompt"]) is str else body
    first, *rest = body["messages"]
    content = first.get("content") or ""
    parts = [{"type": "text", "text": text}, *content] if isinstance(content, list) else None
    return body | {"messages": [first | {"content": parts or f"{text}{content}"}, *rest]}
