"""A server's flags and variables that differ from its engine's defaults.

The defaults are those that the newest tested release states itself; `make defaults` reads them. An
option that they do not list counts as changed, unless it is a variable that is switched off.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import resources
from pathlib import PurePath

import msgspec

from stallscope.engines.credentials import secrets_in
from stallscope.engines.engine import Engine
from stallscope.engines.flags import parse_flags
from stallscope.engines.option_kinds import Kind, kind_of
from stallscope.engines.secret_words import SECRET_NAME, looks_random
from stallscope.run.manifest import Option

_VARIABLE = re.compile(
    r"(LLAMA|GGML|VLLM|SGLANG|SGL|CUDA|CUBLAS|NCCL|TRITON|OMP|MKL|ONEDNN|DNNL|ATEN)_|(PY)?TORCH"
    r"|PYTHON(DEVMODE|TRACEMALLOC|ASYNCIODEBUG|MALLOC)$"
)
_NAME = re.compile(r"-{0,2}[A-Za-z][\w.-]{0,79}")
_NAMES_A_MODEL = re.compile(r"^--model\b|\.gguf$")
_STORABLE = re.compile(r"""[\w.:,;+-]{1,80}|[{\[][\w.:,+ "'{}\[\]-]{0,160}""")
_HOLDS_TEXT = re.compile(r"(?i)prompt|template|grammar|schema|message|stop|breaker|prefix|suffix")
_NUMBER = re.compile(r"-?\d{1,15}(\.\d{1,9})?")
_MAX_OPTIONS = 200
_SWITCH_VALUES = {
    **dict.fromkeys(("", "true", "on", "enabled", "yes"), "1"),
    **dict.fromkeys(("false", "off", "disabled", "no"), "0"),
}


class Defaults(msgspec.Struct, frozen=True):
    """`values` are by long flag or variable. `names` lead to those from each other spelling."""

    values: dict[str, str] = {}
    names: dict[str, str] = {}


@cache
def defaults_of(engine: str) -> Defaults:
    file = resources.files(__package__) / "default_options" / f"{engine}.json"
    return msgspec.json.decode(file.read_bytes(), type=Defaults) if file.is_file() else Defaults()


def changed_options(
    engine: Engine, arguments: Sequence[str], environment: Mapping[str, str]
) -> tuple[Option, ...] | None:
    """None if the arguments are not the engine's, as those of a proxy or a container's client."""
    programs = [
        n for n, word in enumerate(arguments) if PurePath(word).name in engine.knobs.programs
    ]
    if not (programs or any(map(_NAMES_A_MODEL.search, arguments))):
        return None
    words = arguments[programs[0] if programs else 0 :]
    # An empty variable is an unset one.
    given = {name: value for name, value in environment.items() if value and _VARIABLE.match(name)}
    secrets = secrets_in(words, given)
    # Later, since a flag overrides its variable.
    for _, value, span in parse_flags(words, engine.knobs):
        given[words[span[0]].partition("=")[0]] = value or ""
    return tuple(differing(engine, given, secrets))[:_MAX_OPTIONS]


def differing(
    engine: Engine, given: Mapping[str, str], secrets: set[str] | None = None
) -> Iterator[Option]:
    defaults, named = defaults_of(engine.name), {}
    for spelling, value in given.items():
        head, dot, key = spelling.partition(".")
        head = head.replace("_", "-") if head.startswith("-") else head
        name = defaults.names.get(head, engine.knobs.long_names.get(head, head)) + dot + key
        named[name] = spelling, value
    for name, (spelling, value) in named.items():
        if not _NAME.fullmatch(spelling) or looks_random(spelling) or kind_of(name) is Kind.INERT:
            continue
        if not _is_default(name, value, defaults):
            stored = value if _may_store(name, value, secrets or set()) else None
            yield Option(name, spelling, stored, defaults.values.get(name))


def _is_default(name: str, value: str, defaults: Defaults) -> bool:
    if name not in defaults.values and name.startswith("--no-"):
        name, value = name.replace("--no-", "--", 1), "0" if same_value(value, "1") else "1"
    if name in defaults.values:
        return same_value(value, defaults.values[name])
    return not name.startswith("-") and same_value(value, "0")


def same_value(one: str, other: str) -> bool:
    one, other = (_SWITCH_VALUES.get(text.lower(), text.lower()) for text in (one, other))
    with suppress(ValueError):
        return float(one) == float(other)
    return one == other


def _may_store(name: str, value: str, secrets: set[str]) -> bool:
    if not value:
        return True
    if SECRET_NAME.search(name) or any(secret in value for secret in secrets):
        return False
    plain = _STORABLE.fullmatch(value) and not (_HOLDS_TEXT.search(name) or looks_random(value))
    return bool(plain or _NUMBER.fullmatch(value))
