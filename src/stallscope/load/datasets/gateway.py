"""What LiteLLM's spend logs and logging payloads hold beside a request's lengths."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from stallscope.engines.replies import decoded
from stallscope.load.datasets import columns
from stallscope.load.datasets.bodies import checked_fields, has_media
from stallscope.run.manifest import POOLING

ASK_FOR_REQUESTS = (
    "a trace needs a row for each request. From LiteLLM, export the Logs page, /spend/logs/v2, "
    "or /spend/logs with summarize=false"
)

_GENERATES = re.compile(r"completion|chat|responses|messages|generate_?content|pass_?through")
_CHAT = re.compile(r"a?completion|.*chat.*|")
_LOOKS_UP = re.compile(r"a?(?:get|list|delete|cancel)_")
_FAILED = re.compile(r"fail|error|[45]\d\d$")
_TRUE = frozenset({"true", "t", "1", "1.0", "yes"})
_REMOVED = re.compile(rb"(?:redacted|truncated)[- ]by[- ]litellm|litellm_truncated")
# Text has about four bytes a token. With far fewer, the log has only a part of the prompt.
_MIN_BYTES_PER_TOKEN = 2.5
_TEMPLATE_TOKENS = 40

Cells = Mapping[str, Any]


def is_summary(cells: Cells) -> bool:
    """Whether it is a day's or a key's spending, without any lengths of its own."""
    totals = cells.get("metadata")
    if "results" in cells and isinstance(totals, dict):
        return "total_spend" in totals
    return "spend" in cells and cells.keys().isdisjoint(columns.REQUEST)


def not_served(cells: Cells, endpoint: str) -> str | None:
    """Why the row is no request that a model answered at such an endpoint."""
    if _FAILED.match(_word(cells, "status")):
        return "that failed"
    if _word(cells, "cache_hit") in _TRUE:
        return "that the gateway's cache answered"
    call = _word(cells, "call_type")
    if endpoint in POOLING:
        return f"of other calls than {endpoint}" if call and endpoint[:5] not in call else None
    if call and (_LOOKS_UP.match(call) or not _GENERATES.search(call)):
        return "of other calls than completions"
    return None


def was_streamed(cells: Cells) -> bool:
    """True unless the row or its logged request says otherwise."""
    own = (cells, *(_value(cells.get(n)) for n in ("proxy_server_request", "model_parameters")))
    return not any(isinstance(one, dict) and _word(one, "stream") == "false" for one in own)


def model_of(cells: Cells) -> str:
    return str(cells.get("model_group") or cells.get("model") or "")[:60]


def arrival_cells(cells: Cells) -> Cells:
    """Any other time in a log is when the row was written, after the answer."""
    name = columns.first_of(cells, ("starttime", "start_time"))
    return {name: cells[name]} if name else cells


def logged_request(cells: Cells) -> dict[str, Any] | None:
    """The fields that make up the prompt. The log's own, with its keys and users, are not sent."""
    request = _value(cells.get("proxy_server_request"))
    if not (isinstance(request, dict) and request.get("messages")):
        parameters = _value(cells.get("model_parameters"))
        request = parameters if isinstance(parameters, dict) else {}
        request = request | {"messages": _value(cells.get("messages"))}
    # Other APIs have their own kinds of messages, and a plain prompt is logged as a chat.
    if not (request["messages"] and _CHAT.fullmatch(_word(cells, "call_type"))):
        return None
    return {name: request[name] for name in ("messages", "tools") if request.get(name)}


def is_whole(request: dict[str, Any], prompt_tokens: int) -> bool:
    """Whether it is all text, and nothing was redacted or cut from it."""
    messages = request["messages"]
    if not (
        isinstance(messages, list) and all(isinstance(m, dict) and "role" in m for m in messages)
    ):
        return False
    text = msgspec.json.encode(checked_fields(request))
    enough = len(text) >= _MIN_BYTES_PER_TOKEN * (prompt_tokens - _TEMPLATE_TOKENS)
    return enough and not has_media(request) and not _REMOVED.search(text)


def _value(cell: object) -> object:
    return decoded(cell, object) if isinstance(cell, str) else cell


def _word(cells: Cells, name: str) -> str:
    return str(cells.get(name, "")).strip().lower()
