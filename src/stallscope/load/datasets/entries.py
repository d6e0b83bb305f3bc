"""Reads one row of a dataset as a prompt, a conversation or a whole body."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from stallscope.errors import InputError
from stallscope.load.datasets import columns
from stallscope.load.datasets.bodies import checked_fields, with_prompt_prefix
from stallscope.load.datasets.columns import first_of
from stallscope.load.datasets.numbers import read_count
from stallscope.load.datasets.parts import as_text, part_columns, with_parts

# A row with one of these beside its prompt is a request body, not data about a prompt.
_BODY_FIELDS = frozenset(
    {
        *("model", "stream", "temperature", "top_p", "top_k", "n", "logprobs", "stop", "seed"),
        *("echo", "suffix", "logit_bias", "frequency_penalty", "presence_penalty", "ignore_eos"),
        *("tools", "response_format", "structured_outputs", "continue_final_message"),
    }
)
_NOTHING: tuple[object, ...] = ({}, [], "{}", "[]")
_USERS = ("human", "user")
_ASSISTANTS = ("gpt", "assistant", "chatgpt", "bard", "bing", "model")


class Entry(msgspec.Struct, frozen=True, gc=False):
    """One row, with `turns`, a `body` or `input_tokens`. A length of 0 means that it gives none."""

    turns: tuple[str, ...] = ()
    # The recorded answer to each turn. It gives a length, and is not sent.
    answers: tuple[str, ...] = ()
    system: str = ""
    body: dict[str, Any] | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    blocks: Sequence[int | str] = ()
    time_s: float | None = None
    streamed: bool = True

    def requests(self, max_turns: int) -> int:
        return min(len(self.turns) or 1, max_turns)


def cells_of(row: object) -> dict[str, Any]:
    """The row's cells that are not empty, by their normalised names."""
    if not isinstance(row, dict):
        return {}
    cells = {columns.plain_name(k): v for k, v in row.items() if v is not None and v != ""}
    # A gateway that keeps no prompts logs empty messages beside their lengths.
    if cells.get("messages") in _NOTHING and first_of(cells, columns.INPUT_TOKENS):
        del cells["messages"]
    return cells


def read_entry(
    row: object, cells: dict[str, Any], chosen: Sequence[str], *, typed: bool
) -> Entry | None:
    """None for a row with no request, as public datasets have. `typed` rows come from JSON."""
    if isinstance(row, str):
        return Entry(turns=(_text("the prompt", row),))
    if isinstance(row, list):
        row = cells = {"messages": row}
    if not isinstance(row, dict):
        raise InputError(f"a row must be an object or a string, not {row!r:.40}")
    if chosen:
        return _chosen_entry(cells, chosen)
    if (body := _find_body(row, cells, typed)) is not None:
        return Entry(body=body)
    if name := first_of(cells, columns.CONVERSATION):
        return _conversation_entry(cells, name)
    if name := first_of(cells, columns.PROMPT):
        return _prompt_entry(cells, with_parts(cells, name, _text(name, cells[name])))
    names = {columns.plain_name(name) for name in row}
    if name := first_of(names, (*columns.PROMPT, *columns.CONVERSATION)):
        raise InputError(f"{name} is empty")
    raise InputError(
        f"found no prompt, messages, conversations or input_tokens among "
        f"{', '.join(row)[:200] or 'no fields'}; name the prompt's with --column"
    )


def _find_body(row: dict[str, Any], cells: dict[str, Any], typed: bool) -> dict[str, Any] | None:
    if columns.BODY in cells:
        return _checked_body(_nested(columns.BODY, cells[columns.BODY]))
    stated = typed and not _BODY_FIELDS.isdisjoint(row)
    if "messages" not in cells:
        return _normalised_body(row, cells, "prompt") if stated and "prompt" in row else None
    messages = _nested("messages", cells["messages"])
    last = messages[-1] if isinstance(messages, list) and messages else None
    # A recorded conversation ends with its answer, and a request does not.
    if isinstance(last, dict) and not stated and (_role(last) in _ASSISTANTS or "from" in last):
        return None
    if typed and "messages" in row:
        return _normalised_body(row, cells, "messages")
    tools = {"tools": _nested("tools", cells["tools"])} if "tools" in cells else {}
    return _normalised_body({"messages": messages, **tools}, cells, "messages")


def _normalised_body(given: dict[str, Any], cells: dict[str, Any], name: str) -> dict[str, Any]:
    """Moves columns that a server would ignore into fields that it reads, and drops the times."""
    body = _checked_body(
        {k: v for k, v in given.items() if columns.plain_name(k) not in columns.TIME}
    )
    if not body.keys() & {"max_tokens", "max_completion_tokens"}:
        length = first_of(cells, columns.OUTPUT_TOKENS)
        if length and (tokens := read_count(length, cells[length])):
            body["max_tokens"] = tokens
    if name == "prompt" and not isinstance(body[name], str):
        return body
    # A list of tools or documents is a field of the request itself.
    parts = {k: v for k, v in cells.items() if k not in ("tools", "functions", "documents")}
    before, after = part_columns(tuple(parts), name)
    used, system = {*before, *after, *columns.SYSTEM}, _system(cells)
    body = {k: v for k, v in body.items() if columns.plain_name(k) not in used}
    if name == "prompt":
        return body | {name: f"{system}\n" * bool(system) + with_parts(parts, name, body[name])}
    said = as_text(body[name]) if system or before or after else ""
    if new := [text for part in (*before, *after) if (text := as_text(parts[part])) not in said]:
        body = with_prompt_prefix(body, "\n\n".join([*new, ""]))
    if system not in said:
        body[name] = [{"role": "system", "content": system}, *body[name]]
    return body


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


def _chosen_entry(cells: dict[str, Any], names: Sequence[str]) -> Entry | None:
    """Just those columns, in that order. A row may leave some of them empty."""
    if not (found := [name for name in names if name in cells]):
        raise InputError(f"{names[0]} is missing or empty; the row has {', '.join(cells)[:200]}")
    if len(names) > 1:
        text = "\n\n".join(as_text(cells[name]) for name in found)
        return _prompt_entry(cells, _text(found[0], text))
    name, value = found[0], cells[found[0]]
    if name in columns.CONVERSATION and isinstance(value, list):
        return _conversation_entry({k: cells[k] for k in cells.keys() & columns.KNOWN}, name)
    return _prompt_entry(cells, _text(name, value))


def _prompt_entry(cells: dict[str, Any], prompt: str) -> Entry:
    return Entry(turns=(prompt,), system=_system(cells), output_tokens=_output_tokens(cells))


def _system(cells: Mapping[str, object]) -> str:
    name = first_of(cells, columns.SYSTEM)
    return as_text(cells[name]) if name else ""


def _conversation_entry(cells: dict[str, Any], name: str) -> Entry | None:
    messages = _nested(name, cells[name])
    if not isinstance(messages, list):
        raise InputError(f"{name} must be a list")
    turns: list[str] = []
    answers: list[str] = []
    system = _system(cells)
    for message in messages:
        role, text = (
            ("user", message) if isinstance(message, str) else _role_and_text(name, message)
        )
        if role in _USERS and text.strip():
            turns.append(text)
            answers.append("")
        elif role in _ASSISTANTS and answers:
            answers[-1] += text
        elif role in ("system", "developer") and text not in system:
            system = f"{system}\n\n{text}" if system else text
    if not turns:
        return None
    turns[0] = with_parts(cells, name, turns[0])
    return Entry(tuple(turns), tuple(answers), system, output_tokens=_output_tokens(cells))


def _role_and_text(name: str, message: object) -> tuple[str, str]:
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


def _output_tokens(cells: dict[str, Any]) -> int:
    name = first_of(cells, columns.OUTPUT_TOKENS)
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
