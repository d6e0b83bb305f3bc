"""Reads one row of a dataset as a prompt, a conversation, a whole body or a trace's lengths."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from stallscope.errors import InputError
from stallscope.load.datasets import columns
from stallscope.load.datasets.bodies import checked_fields
from stallscope.load.datasets.numbers import read_count, read_time_s

# A row with one of these beside its prompt is a request body, not data about a prompt.
_BODY_FIELDS = frozenset(
    {
        *("model", "stream", "temperature", "top_p", "top_k", "n", "logprobs", "stop", "seed"),
        *("echo", "suffix", "logit_bias", "frequency_penalty", "presence_penalty", "ignore_eos"),
        *("tools", "response_format", "structured_outputs", "continue_final_message"),
    }
)
_USERS = ("human", "user")
_ASSISTANTS = ("gpt", "assistant", "chatgpt", "bard", "bing", "model")


class Entry(msgspec.Struct, frozen=True, gc=False):
    """It has `turns`, a `body` or `input_tokens`. A length of 0 is one that the row leaves open."""

    turns: tuple[str, ...] = ()
    # What was recorded after each turn. It gives a length, and is not sent.
    answers: tuple[str, ...] = ()
    system: str = ""
    body: dict[str, Any] | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    blocks: tuple[int | str, ...] = ()
    time_s: float | None = None

    def requests(self, most_turns: int) -> int:
        return min(len(self.turns) or 1, most_turns)


def read_entry(row: object, column: str | None, *, typed: bool) -> Entry | None:
    """None for a row that public datasets have but holds no request. `typed` rows are JSON."""
    if isinstance(row, str):
        return Entry(turns=(_text("the prompt", row),))
    if isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise InputError(f"a row must be an object or a string, not {row!r:.40}")
    cells = {columns.plain_name(k): v for k, v in row.items() if v is not None and v != ""}
    if column is not None:
        return _prompt_entry(cells, columns.plain_name(column))
    if (body := _find_body(row, cells, typed)) is not None:
        return Entry(body=_checked_body(body))
    if name := _first(cells, columns.CONVERSATION):
        return _conversation_entry(cells, name)
    if name := _first(cells, columns.PROMPT):
        return _prompt_entry(cells, name)
    if name := _first(cells, columns.INPUT_TOKENS):
        return _trace_entry(cells, name, "timestamp" in map(columns.plain_name, row))
    names = {columns.plain_name(name) for name in row}
    if name := _first(names, (*columns.PROMPT, *columns.CONVERSATION, *columns.INPUT_TOKENS)):
        raise InputError(f"{name} is empty")
    raise InputError(
        f"found no prompt, messages or conversations among {', '.join(row)[:200] or 'no fields'}; "
        "name the prompt's with --column"
    )


def _first(present: Mapping[str, object] | set[str], names: Iterable[str]) -> str | None:
    for name in names:
        if name in present:
            return name
    return None


def _find_body(row: dict[str, Any], cells: dict[str, Any], typed: bool) -> object:
    if columns.BODY in cells:
        return _nested(columns.BODY, cells[columns.BODY])
    stated = typed and not _BODY_FIELDS.isdisjoint(row)
    if "messages" not in cells:
        return row if stated and "prompt" in row else None
    messages = _nested("messages", cells["messages"])
    last = messages[-1] if isinstance(messages, list) and messages else None
    # A recorded conversation ends with its answer, and a request does not.
    if isinstance(last, dict) and not stated and (_role(last) in _ASSISTANTS or "from" in last):
        return None
    if typed and "messages" in row:
        return row
    tokens = _output_tokens(cells)
    return {"messages": messages} | ({"max_tokens": tokens} if tokens else {})


def _checked_body(body: object) -> dict[str, Any]:
    if not isinstance(body, dict):
        raise InputError("body must be an object")
    if "messages" in body:
        messages = body["messages"]
        if not (isinstance(messages, list) and messages):
            raise InputError("messages must be a list with at least one message")
        if not all(isinstance(message, dict) and "role" in message for message in messages):
            raise InputError("each of messages must be an object with a role")
    elif not (isinstance(body.get("prompt"), str | list) and body["prompt"]):
        raise InputError("the request has neither messages nor a prompt")
    return checked_fields(body)


def _prompt_entry(cells: dict[str, Any], name: str) -> Entry:
    if name not in cells:
        raise InputError(f"{name} is missing or empty; the row has {', '.join(cells)[:200]}")
    prompt = _text(name, cells[name])
    if name == "instruction" and (more := _first(cells, ("input", "context"))):
        prompt += f"\n\n{cells[more]}"
    system = _first(cells, columns.SYSTEM)
    time = _first(cells, columns.TIME[:-1])
    return Entry(
        turns=(prompt,),
        system=str(cells[system]) if system else "",
        output_tokens=_output_tokens(cells),
        time_s=_time_s(cells, time) if time else None,
    )


def _conversation_entry(cells: dict[str, Any], name: str) -> Entry | None:
    messages = _nested(name, cells[name])
    if not isinstance(messages, list):
        raise InputError(f"{name} must be a list")
    turns: list[str] = []
    answers: list[str] = []
    system = ""
    for message in messages:
        role, text = ("user", message) if isinstance(message, str) else _spoken(name, message)
        if role in _USERS and text.strip():
            turns.append(text)
            answers.append("")
        elif role in _ASSISTANTS and answers:
            answers[-1] += text
        elif role == "system":
            system = system or text
    if not turns:
        return None
    return Entry(tuple(turns), tuple(answers), system, output_tokens=_output_tokens(cells))


def _spoken(name: str, message: object) -> tuple[str, str]:
    if isinstance(message, dict):
        message = {columns.plain_name(key): value for key, value in message.items()}
        text = next((message[key] for key in ("value", "content", "text") if key in message), 0)
        if _role(message) and isinstance(text, str | None):
            return _role(message), text or ""
    raise InputError(
        f"each of {name} must have `from` and `value`, or `role` and `content`, as text"
    )


def _role(message: dict[str, Any]) -> str:
    return str(message.get("from") or message.get("role") or "").strip().lower()


def _trace_entry(cells: dict[str, Any], name: str, has_time_column: bool) -> Entry | None:
    time, output = _first(cells, columns.TIME), _first(cells, columns.OUTPUT_TOKENS)
    if has_time_column and not time:
        raise InputError("timestamp is empty")
    blocks = _nested(columns.BLOCKS, cells.get(columns.BLOCKS, []))
    if not isinstance(blocks, list):
        raise InputError("hash_ids must be a list")
    entry = Entry(
        input_tokens=read_count(name, cells[name]),
        output_tokens=read_count(output, cells[output]) if output else 0,
        blocks=tuple(map(_block_id, blocks)),
        time_s=_time_s(cells, time) if time else None,
    )
    # Traces keep the requests that failed, with a length of 0.
    return entry if entry.input_tokens and (entry.output_tokens or not output) else None


def _block_id(value: object) -> int | str:
    # Above 2**53, a float has lost the digits that tell two hashes apart.
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise InputError(f"hash_ids must be whole numbers, not {value!r:.40}")
    return value


def _time_s(cells: dict[str, Any], name: str) -> float:
    """Mooncake's `timestamp` is in milliseconds, and BurstGPT's in seconds."""
    mooncake = "input_length" in cells or columns.BLOCKS in cells
    if name == "timestamp" and not mooncake and "request_tokens" not in cells:
        if (time_s := read_time_s(name, cells[name], 1)) != read_time_s(name, cells[name], 2):
            raise InputError("the unit of timestamp is not known; call it timestamp_s or _ms")
        return time_s
    in_ms = name == "timestamp_ms" or (name == "timestamp" and mooncake)
    return read_time_s(name, cells[name], 1e-3 if in_ms else 1.0)


def _output_tokens(cells: dict[str, Any]) -> int:
    name = _first(cells, columns.OUTPUT_TOKENS)
    tokens = read_count(name, cells[name]) if name else 0
    if name and not tokens:
        raise InputError(f"{name} must be at least 1")
    return tokens


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be text, not {value!r:.40}")
    if not value.strip():
        raise InputError(f"{name} is empty")
    return value


def _nested(name: str, value: object) -> object:
    """A table's cell holds a list or an object as JSON."""
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{name} must be a list or an object: {error}") from error
