"""The fields that we add to a request for its measurement, and finding those that are refused."""

from collections.abc import Awaitable, Callable, Collection
from typing import Any

import msgspec

from stallscope.load.datasets.bodies import with_opening
from stallscope.load.traffic.caching import mark_for
from stallscope.load.wire.client import Post

REFUSING_STATUSES = (400, 422)

_TRIAL_PROMPT = "Hello"


def optional_fields(ours: dict[str, Any]) -> tuple[str, ...]:
    """An object goes with its first member, and each further member may go by itself."""
    names = [name for name in ours if name != "stream"]
    members = [
        f"{name}.{member}"
        for name in names
        if isinstance(ours[name], dict)
        for member in list(ours[name])[1:]
    ]
    return (*names, *members)


def without(post: Post, refused: Collection[str]) -> Post:
    """Where a field kept the prompt out of the prefix cache, some opening words do."""
    if not (left_out := [name for name in post.optional if name in refused]):
        return post
    body = msgspec.json.decode(post.body)
    for name in left_out:
        holder, _, member = name.rpartition(".")
        (body.get(holder, {}) if holder else body).pop(member, None)
    if post.isolated_by in left_out:
        body = with_opening(body, mark_for(post.salt))
    kept = tuple(name for name in post.optional if name not in left_out)
    return msgspec.structs.replace(post, body=msgspec.json.encode(body), optional=kept)


async def find_refused(post: Post, is_refused: Callable[[Post], Awaitable[bool]]) -> list[str]:
    """By requests of a word and a token. Empty if the server refused `post` for another reason."""
    trial = _shortened(post)
    if not await is_refused(trial) or await is_refused(without(trial, post.optional)):
        return []
    refused: list[str] = []
    for place, name in enumerate(post.optional):
        if await is_refused(without(trial, (*refused, *post.optional[place + 1 :]))):
            refused.append(name)
    return refused


def _shortened(post: Post) -> Post:
    body = msgspec.json.decode(post.body)
    if "messages" in body:
        body["messages"] = [{"role": "user", "content": _TRIAL_PROMPT}]
    else:
        body["prompt"] = _TRIAL_PROMPT
    body["max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"] = 1
    encoded = msgspec.json.encode(body)
    return Post(post.path, encoded, output_tokens=1, choices=post.choices, optional=post.optional)
