"""What a log states of its last start beyond `LogFacts`. It holds text, so no run stores it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stallscope.engines.catalogue import engine_named
from stallscope.engines.credentials import secrets_in
from stallscope.engines.defaults import differing
from stallscope.engines.logs import llamacpp
from stallscope.engines.logs.lines import lines_of
from stallscope.engines.logs.rules import pattern
from stallscope.engines.logs.start import Start
from stallscope.engines.secret_words import looks_random
from stallscope.run.manifest import Option

_ARGUMENTS = re.compile(
    r"\] (?:non-default args: |server_args=(?:ServerArgs)?|args: Namespace)[({]"
)
_VERSION = re.compile(
    r"(?:LLM engine \(v|API server version |█ +version )(\d[\w.+]{0,40})"
    r"|\bbuild(?:_info)?: b?(\d{1,6})(?: \(|-)(\w{1,12})"
)
_MODEL = re.compile(r"(?:with config: model=|model_path'?[:=] ?|loading model )'([^']{1,999})'")
_TIMED = pattern(r"(?:slot print_timing: .{1,50}?)?(prompt )?eval time = +<N> ms")
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|[][(){},]""")
_ARGUMENT = re.compile(r"\s*'?([a-z]\w{0,78})(?:': |=)(.*)")
_ENUM = re.compile(r"<\w+\.(\w+): .*>")
_MAX_OPTIONS = 1000


@dataclass
class Stated:
    """`options` is None without a line of arguments. `requests_s` has each one's start and end."""

    version: str | None = None
    model: str | None = None
    options: tuple[Option, ...] | None = None
    requests_s: list[tuple[float, float]] = field(default_factory=list)


def read_stated(path: Path, engine: str) -> Stated:
    stated, clock, prefill_s = Stated(), Start(), 0.0
    for text in lines_of(path):
        if found := _ARGUMENTS.search(text):
            options = _options(text[found.end() :], engine, lists_all="non-default" not in found[0])
            stated.options = tuple(options)[:_MAX_OPTIONS]
        elif found := _VERSION.search(text):
            stated.version = found[1] or f"b{found[2]}-{found[3]}"
        if found := _MODEL.search(text):
            stated.model = model_name(found[1])
        if engine == llamacpp.LOG.engine and (line := llamacpp.LOG.split(text)):
            if line.message.startswith("system_info:"):
                clock, stated.requests_s = Start(), []
            clock.advance(line)
            if (found := _TIMED.match(line.message)) and found[1]:
                prefill_s = float(found[2]) / 1000
            elif found and (end_s := clock.now_s) is not None:
                stated.requests_s.append((end_s - prefill_s - float(found[2]) / 1000, end_s))
    return stated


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
