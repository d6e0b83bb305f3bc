"""The optional request fields that we add for measuring, and finding those a server rejects."""

from collections.abc import Awaitable, Callable, Collection
from typing import Any

import msgspec

from stallscope.load.datasets.bodies import with_prompt_prefix
from stallscope.load.traffic.caching import unique_prefix
from stallscope.load.wire.client import Post

REFUSING_STATUSES = (400, 422)

_TRIAL_PROMPT = "Hello"


def optional_fields(ours: dict[str, Any]) -> tuple[str, ...]:
    """An object is dropped with its first member; each further member can be dropped alone."""
    names = [name for name in ours if name != "stream"]
    members = [
        f"{name}.{member}"
        for name in names
        if isinstance(ours[name], dict)
        for member in list(ours[name])[1:]
    ]
    return (*names, *members)


def without(post: Post, refused: Collection[str]) -> Post:
    """If a dropped field kept the prompt out of the prefix cache, a unique prefix replaces it."""
    if not (left_out := [name for name in post.optional if name in refused]):
        return post
    body = msgspec.json.decode(post.body)
    for name in left_out:
        holder, _, member = name.rpartition(".")
        (body.get(holder, {}) if holder else body).pop(member, None)
    if post.isolated_by in left_out:
        body = with_prompt_prefix(body, unique_prefix(post.salt))
    kept = tuple(name for name in post.optional if name not in left_out)
    return msgspec.structs.replace(post, body=msgspec.json.encode(body), optional=kept)


async def find_refused(post: Post, is_refused: Callable[[Post], Awaitable[bool]]) -> list[str]:
    """Tries one-word requests. Empty if the server rejected `post` for another reason."""
    trial = _shortened(post)
    if not await is_refused(trial) or await is_refused(without(trial, post.optional)):
        return []
    refused: list[str] = []
    for index, name in enumerate(post.optional):
        if await is_refused(without(trial, (*refused, *post.optional[index + 1 :]))):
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
