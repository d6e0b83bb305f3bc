"""Every option of an engine, as the engine itself lists them."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from stallscope.engines.defaults import Defaults, same_value
from stallscope.engines.option_kinds import Kind, kind_of
from stallscope.errors import InputError

_TIMEOUT_S = 300
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
_HELP_COLUMN = 40
_FLAGS = re.compile(r"((?:-[\w.-]+(?:, +| |$))+)(.*)")
_DEFAULT = re.compile(r"default: '?([\w.+-]+)'?[,)]")
_WORDS_FOR_NONE = ("unused", "none", "empty")


class EngineOption(msgspec.Struct, frozen=True):
    """The first of `names` is the long flag, or the variable. `variable` also sets a flag."""

    names: tuple[str, ...]
    negations: tuple[str, ...] = ()
    variable: str | None = None
    default: str | None = None
    is_switch: bool = False
    is_number: bool = False
    choices: tuple[str, ...] = ()


def read_options(engine: str, program: Path) -> list[EngineOption]:
    """`program` is llama-server, or the engine's command in its Python environment."""
    if engine == "llama.cpp":
        return list(parse_help(_output([str(program), "--help"])))
    script = Path(__file__).with_name("list_options.py")
    # Not -I, since the engine may be on PYTHONPATH. -P keeps this folder's modules off the path.
    python = shutil.which("python3", path=Path(shutil.which(program) or "").parent) or "python3"
    printed = _output([python, "-P", str(script), engine])
    return msgspec.json.decode(printed.splitlines()[-1], type=list[EngineOption])


def parse_help(text: str) -> Iterator[EngineOption]:
    """llama.cpp puts flags and their argument at the left, and the description from a column on."""
    for entry in re.split(r"\n(?=-+[A-Za-z])", text)[1:]:
        first, _, rest = entry.partition("\n")
        beside = first[_HELP_COLUMN - 2 : _HELP_COLUMN] == "  "
        left, own = (first[:_HELP_COLUMN], first[_HELP_COLUMN:]) if beside else (first, "")
        if (found := _FLAGS.match(left.strip())) and "has been removed" not in entry:
            names = found[1].replace(",", " ").split()
            yield _from_help(names, found[2].strip(), " ".join(f"{own} {rest}".split()))


def _from_help(names: Sequence[str], argument: str, about: str) -> EngineOption:
    # The short and long names that turn it on come before those that turn it off.
    positive = [n for n, name in enumerate(names) if re.match(r"--(?!no-)", name)]
    negated = positive and any(name.startswith("--no-") for name in names)
    own, negations = (
        (names[: positive[-1] + 1], names[positive[-1] + 1 :]) if negated else (names, [])
    )
    variable, default = re.search(r"\(env: (\w+)\)", about), _DEFAULT.search(about)
    listed = re.search(r"allowed values: (.*?) \(", about)
    words = re.fullmatch(r"[\[{<]?([a-z\d-]+([|,][a-z\d-]+)+)[\]}>]?", argument)
    choices = re.split(r"[|,]", words[1]) if words else []
    value = default[1] if default and default[1] not in _WORDS_FOR_NONE else None
    return EngineOption(
        names=tuple(sorted(own, key=lambda name: not name.startswith("--"))),
        negations=tuple(sorted(negations, key=lambda name: not name.startswith("--"))),
        variable=variable[1] if variable else None,
        default=value,
        is_switch=not argument,
        is_number=bool(argument and re.fullmatch(r"-?[\d.]+", value or "")) or argument == "N",
        choices=tuple(listed[1].split(", ") if listed else choices),
    )


def as_defaults(options: Sequence[EngineOption]) -> Defaults:
    """Without what no run needs: inert options, and switches that are off unless they are given."""
    values: dict[str, str] = {}
    names: dict[str, str] = {}
    for one in (one for one in options if kind_of(one.names[0]) is not Kind.INERT):
        name, default = one.names[0], one.default or ""
        only_on = one.is_switch and name.startswith("-") and not (one.negations or one.variable)
        off = not name.startswith("-") and same_value(default, "0")
        if re.fullmatch(r"-?\w[\w.+-]{0,23}", default) and not (only_on or off):
            values[name] = default
        names |= dict.fromkeys(filter(None, (*one.names[1:], one.variable)), name)
        names.update((other, one.negations[0]) for other in one.negations[1:])
    return Defaults(values, names)


def _output(command: Sequence[str]) -> str:
    environment = {n: v for n, v in os.environ.items() if not re.match("VLLM|SGLANG|LLAMA", n)}
    try:
        done = subprocess.run(
            command, capture_output=True, env=environment | _QUIET, timeout=_TIMEOUT_S, check=True
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise InputError(f"cannot list the engine's options: {error}") from error
    return done.stdout.decode(errors="replace")
