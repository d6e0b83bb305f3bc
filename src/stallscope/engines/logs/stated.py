"""The version, model and options that a log states, without what may be a secret or a path."""

import re
from collections.abc import Iterator
from itertools import islice

from stallscope.engines.catalogue import engine_named
from stallscope.engines.credentials import secrets_in
from stallscope.engines.defaults import differing
from stallscope.engines.logs.start import Start
from stallscope.engines.secret_words import looks_random
from stallscope.run.manifest import Option
from stallscope.run.served import Stated

_OPENING = re.compile(r"[({]")
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|[][(){},]""")
_ARGUMENT = re.compile(r"\s*'?([a-z]\w{0,78})(?:': |=)(.*)")
_ENUM = re.compile(r"<\w+\.(\w+): .*>")
_MAX_OPTIONS = 200


def stated_in(start: Start, engine: str) -> Stated:
    options = None
    if (text := start.noted.get("arguments")) and (opening := _OPENING.search(text)):
        every = _options(text[opening.end() :], engine, lists_all=not text.startswith("non-def"))
        options = tuple(islice(every, _MAX_OPTIONS))
    return Stated(start.machine.get("version"), model_name(start.noted.get("model", "")), options)


def model_name(given: str) -> str | None:
    """The last part of a path. Where a model lies does not make it another."""
    name = given.rstrip("/").rpartition("/")[2]
    return name if re.fullmatch(r"[\w.:+-]{1,100}", name) and not looks_random(name) else None


def _options(text: str, engine: str, *, lists_all: bool) -> Iterator[Option]:
    """Among all of an engine's arguments, a switch that is off was not given."""
    unset = ("None", "", "[]", "{}", *["False"] * lists_all)
    for found in filter(None, map(_ARGUMENT.fullmatch, _outermost(text))):
        if (value := _ENUM.sub(r"\1", found[2]).strip("'\"")) not in unset:
            given = {f"--{found[1]}": {"True": "", "False": "off"}.get(value, value)}
            yield from differing(engine_named(engine), given, secrets_in([value], {}))


def _outermost(text: str) -> Iterator[str]:
    """The items up to the closing bracket. They hold objects, so they are no Python literal."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        if not depth and token[0] in ",)]}":
            yield text[start : token.start()]
            start = token.end()
        if (depth := depth + (token[0] in "([{") - (token[0] in ")]}")) < 0:
            return
