"""A chat's body in the forms of OpenAI's Responses API and Anthropic's Messages API."""

from collections.abc import Sequence
from typing import Any

from stallscope.load.datasets.bodies import LENGTH_FIELDS, asked_tokens
from stallscope.load.traffic.turns import DEFAULT_OUTPUT_TOKENS

Body = dict[str, Any]

_SYSTEM_ROLES = ("system", "developer")
_OF_CHATS = ("messages", "prompt", "stream_options", *LENGTH_FIELDS)


def chat_message(role: str, content: object) -> Body:
    return {"role": role, "content": content}


def with_images(body: Body, urls: Sequence[str]) -> Body:
    """After the first user's text, so that a shared prefix stays one."""
    messages = list(_messages(body))
    place = next((n for n, one in enumerate(messages) if one.get("role") == "user"), 0)
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    messages[place] = messages[place] | {"content": [*_parts(messages[place]), *images]}
    return {name: body[name] for name in body if name != "prompt"} | {"messages": messages}


def as_response(body: Body) -> Body:
    # llama.cpp takes an assistant's message only with its type.
    items = [{"type": "message", **one} for one in _messages(body)]
    for item in items:
        if isinstance(item.get("content"), list):
            item["content"] = [_response_part(part, item.get("role")) for part in item["content"]]
    length = {"max_output_tokens": tokens} if (tokens := asked_tokens(body)) else {}
    return _other_fields(body) | {"input": items, **length}


def as_message(body: Body) -> Body:
    """One that has this form already stays as it is."""
    system, messages = [], []
    for one in _messages(body):
        if one.get("role") in _SYSTEM_ROLES:
            system += _parts(one)
        elif isinstance(one.get("content"), list):
            messages.append(one | {"content": list(map(_message_part, one["content"]))})
        else:
            messages.append(one)
    own = {"messages": messages, "max_tokens": asked_tokens(body) or DEFAULT_OUTPUT_TOKENS}
    return _other_fields(body) | own | ({"system": system} if system else {})


def _other_fields(body: Body) -> Body:
    return {name: value for name, value in body.items() if name not in _OF_CHATS}


def _messages(body: Body) -> list[Body]:
    return body.get("messages") or [chat_message("user", body["prompt"])]


def _parts(message: Body) -> list[Any]:
    content = message.get("content") or ""
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _response_part(part: Any, role: object) -> Any:
    match part:
        case {"type": "text"}:
            return part | {"type": "output_text" if role == "assistant" else "input_text"}
        case {"type": "image_url", "image_url": {"url": url, **options}}:
            return {"type": "input_image", "image_url": url, "detail": "auto", **options}
    return part


def _message_part(part: Any) -> Any:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            media_type, inline, data = url.removeprefix("data:").partition(";base64,")
            source = {"type": "base64", "media_type": media_type, "data": data}
            return {"type": "image", "source": source if inline else {"type": "url", "url": url}}
    return part
