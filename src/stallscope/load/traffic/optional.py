"""The optional request fields that we add for measuring, and finding those a server rejects."""

from collections.abc import Awaitable, Callable, Collection
from typing import Any

import msgspec

from stallscope.load.datasets.bodies import LENGTH_FIELDS, prompt_field, with_prompt_prefix
from stallscope.load.traffic.caching import unique_prefix
from stallscope.load.wire.apis import APIS
from stallscope.load.wire.client import Post
from stallscope.run.manifest import Endpoint
from stallscope.run.tables import UNKNOWN

REFUSING_STATUSES = (400, 422)

_TRIAL_PROMPT = "Hello"
_LEAST_WHOLE_TOKENS = 16
# Reasoning models refuse the old name of a chat's length, so it is not dropped but renamed.
_OLD_LENGTH, _NEW_LENGTH = "max_tokens", "max_completion_tokens"


def optional_fields(
    ours: dict[str, Any], endpoint: Endpoint, body: dict[str, Any]
) -> tuple[str, ...]:
    """An object is dropped with its first member; each further member can be dropped alone."""
    names = [name for name in ours if name != "stream"]
    members = [
        f"{name}.{member}"
        for name in names
        if isinstance(ours[name], dict)
        for member in list(ours[name])[1:]
    ]
    return (*names, *members, *[_OLD_LENGTH] * (endpoint == "chat" and _OLD_LENGTH in body))


def without(post: Post, refused: Collection[str]) -> Post:
    """If a dropped field kept the prompt out of the prefix cache, a unique prefix replaces it."""
    if not (left_out := [name for name in post.optional if name in refused]):
        return post
    body = msgspec.json.decode(post.body)
    if _OLD_LENGTH in left_out:
        body.setdefault(_NEW_LENGTH, body[_OLD_LENGTH])
    for name in left_out:
        holder, _, member = name.rpartition(".")
        (body.get(holder, {}) if holder else body).pop(member, None)
    if post.isolated_by in left_out:
        body = with_prompt_prefix(body, unique_prefix(post.salt))
    kept = tuple(name for name in post.optional if name not in left_out)
    return msgspec.structs.replace(post, body=msgspec.json.encode(body), optional=kept)


async def find_refused(post: Post, is_refused: Callable[[Post], Awaitable[bool]]) -> list[str]:
    """Tries one-word requests. Empty if the server rejected `post` for another reason."""
    trial, refused = _shortened(post), list[str]()
    dropped = [name for name in post.optional if name != _OLD_LENGTH]
    if not await is_refused(trial):
        return []
    # An old server may not know the new name, so that is tried only if nothing else helps.
    if await is_refused(without(trial, dropped)):
        if _OLD_LENGTH not in post.optional or await is_refused(without(trial, post.optional)):
            return []
        refused.append(_OLD_LENGTH)
    for index, name in enumerate(dropped):
        if await is_refused(without(trial, (*refused, *dropped[index + 1 :]))):
            refused.append(name)
    return refused


def _shortened(post: Post) -> Post:
    body = msgspec.json.decode(post.body)
    name = prompt_field(body)
    body[name] = (
        [{"role": "user", "content": _TRIAL_PROMPT}] if name == "messages" else _TRIAL_PROMPT
    )
    tokens = UNKNOWN
    if post.endpoint == "rerank":
        body["documents"] = [_TRIAL_PROMPT]
    elif not post.inputs:
        length = next(filter(body.get, LENGTH_FIELDS), APIS[post.endpoint].length_field)
        # OpenAI refuses to cut a response, or a reasoning model's whole answer, at one token.
        cut_early = post.streamed and post.endpoint != "responses"
        body[length] = tokens = 1 if cut_early else _LEAST_WHOLE_TOKENS
    lengths = {"input_tokens": UNKNOWN, "output_tokens": tokens, "inputs": min(post.inputs, 1)}
    return msgspec.structs.replace(
        post, body=msgspec.json.encode(body), shared_tokens=0, isolated_by="", **lengths
    )
