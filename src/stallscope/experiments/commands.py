"""Edits a server's command line, and shows it without its secrets."""

import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePath

from stallscope.engines.catalogue import WITH_METRICS
from stallscope.engines.credentials import known_secrets_in, secrets_in
from stallscope.engines.flags import ENV_ASSIGNMENT, flag_values, long_name, parse_flags
from stallscope.engines.knobs import Knobs
from stallscope.engines.secret_words import secrets_in_url
from stallscope.errors import InputError, errors_at
from stallscope.run.experiment import Change

_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)\}")
_MIN_UNIQUE_CHARS = 8
_SHELLS = ("sh", "bash", "dash", "zsh")

GivenCommand = str | Sequence[str]


def knobs_of(command: Sequence[str]) -> tuple[Knobs, int]:
    """The engine's knobs, and the index of its program in the command, or 0 if it names none."""
    for index, word in enumerate(command):
        for engine in WITH_METRICS:
            if PurePath(word).name in engine.knobs.programs:
                return engine.knobs, index
    return Knobs(), 0


def flag_value(command: Sequence[str], flag: str) -> int | None:
    """The value of the flag with that long name, if it is a whole number."""
    knobs, program = knobs_of(command)
    values = flag_values(command[program:], knobs)
    return int(values[flag]) if re.fullmatch(r"[0-9]{1,15}", values.get(flag, "")) else None


def assignments_in(command: Sequence[str]) -> dict[str, str]:
    """The variables that are set before the engine's program."""
    before = filter(ENV_ASSIGNMENT.match, command[: knobs_of(command)[1]])
    return {name: value for name, _, value in (word.partition("=") for word in before)}


def apply_change(command: Sequence[str], change: Change) -> tuple[str, ...]:
    """Variables are set through `env`. A wrapper's short flags, as in `taskset -c`, are its own."""
    knobs, program = knobs_of(command)
    wrapper, words = list(command[:program]), list(command[program:])
    replaced = set(flag_values(change.flags, knobs))
    if not knobs.programs:
        replaced = {name for name in replaced if name.startswith("--")}
    gone = replaced | {long_name(flag, knobs) for flag in change.drop}
    indices = {
        index
        for name, _, span in parse_flags(words, knobs)
        if name in gone or name.partition(".")[0] in gone
        for index in span
    }
    words = [*wrapper, *(w for index, w in enumerate(words) if index not in indices), *change.flags]
    missing = dict(change.env)
    words = [w for w in words if not (ENV_ASSIGNMENT.match(w) and w.split("=")[0] in change.unset)]
    for index, word in enumerate(words):
        if ENV_ASSIGNMENT.match(word) and (name := word.partition("=")[0]) in change.env:
            words[index] = f"{name}={change.env[name]}"
            missing.pop(name, None)
    # The server inherits our own variables.
    added = [word for name in change.unset if name in os.environ for word in ("-u", name)]
    added += [f"{name}={value}" for name, value in missing.items()]
    return (*["env"] * bool(added), *added, *words)


def is_shell_script(command: Sequence[str]) -> bool:
    """Whether it runs `sh -c SCRIPT`, so that added flags never reach the server."""
    return any(
        PurePath(shell).name in _SHELLS and re.fullmatch(r"-[a-z]*c", flag) and "$@" not in script
        for shell, flag, script in zip(command, command[1:], command[2:], strict=False)
    )


def program_of(command: Sequence[str]) -> str:
    """What `env` runs, if the command begins with that and leaves the path as it is."""
    for word in command:
        if word.startswith(("-", "PATH=")):
            break
        if word != "env" and not ENV_ASSIGNMENT.match(word):
            return word
    return command[0]


def split_command(given: GivenCommand, environment: Mapping[str, str]) -> tuple[str, ...]:
    """Split as a shell would, with `${NAME}` filled in. No shell runs it."""
    if isinstance(given, str):
        try:
            words = shlex.split(given.replace("\\\n", " "))
        except ValueError as error:
            raise InputError(f"its quotes do not match ({error})") from error
        if operator := next((w for w in words if re.fullmatch(r"[|&;]+|\d?[<>].*", w)), None):
            raise InputError(f"no shell runs it, so {operator!r:.20} has no meaning; use a script")
        given = [os.path.expanduser(word) for word in words]  # noqa: PTH111
    if any("\0" in word for word in given):
        raise InputError("it holds a NUL character")
    return tuple(expand_variables(word, environment) for word in given)


def as_command(words: Sequence[str]) -> tuple[str, ...]:
    return ("env", *words) if words and ENV_ASSIGNMENT.match(words[0]) else tuple(words)


def read_command(flag: str, given: GivenCommand) -> tuple[str, ...]:
    with errors_at(flag):
        if not (command := as_command(split_command(given, os.environ))):
            raise InputError("the command is empty")
    return command


def expand_variables(text: str, environment: Mapping[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        if found[1]:
            return f"${{{found[2]}}}"
        if found[2] not in environment:
            raise InputError(f"the variable {found[2]} is not set")
        return environment[found[2]]

    return _VARIABLE.sub(value, text)


def without_secrets(
    command: Sequence[str], known: Collection[str] = (), urls: Sequence[str] = ()
) -> tuple[str, ...]:
    """Replaces each secret with `${NAME}`: the variable that holds it, or one for the user to set.

    The `urls` are returned before the command, so that a secret has one name throughout.
    """
    holders = {value: name for name, value in os.environ.items() if name.isidentifier()}
    passed = known_secrets_in(command, known).union(*map(secrets_in_url, urls))
    secrets = sorted(secrets_in(command, {}) | passed, key=lambda secret: (-len(secret), secret))
    names = {s: holders.get(s, f"SECRET_{number}") for number, s in enumerate(secrets, 1)}
    words = [_VARIABLE.sub(r"$\g<0>", word) for word in (*urls, *command)]
    names = {_VARIABLE.sub(r"$\g<0>", secret): name for secret, name in names.items()}
    if not secrets:
        return tuple(words)
    pattern = re.compile("|".join(map(_occurrence, names)))
    return tuple(pattern.sub(lambda found: f"${{{names[found[0]]}}}", word) for word in words)


def _occurrence(secret: str) -> str:
    """A short secret must match a whole word, since it is also part of harmless ones."""
    text = re.escape(secret)
    return text if len(secret) >= _MIN_UNIQUE_CHARS else rf"(?<![\w.-]){text}(?![\w.-])"


def shell_line(command: Sequence[str], known: Collection[str] = ()) -> str:
    """The command without its secrets, quoted for a shell."""
    return " ".join(
        "".join(
            f'"{part}"' if number % 2 else shlex.quote(part.replace("$${", "${"))
            for number, part in enumerate(re.split(r"((?<!\$)\$\{\w+\})", word))
            if part or not word
        )
        for word in without_secrets(command, known)
    )


def describe(change: Change) -> str:
    set_words = shell_line(
        [*(f"{name}={value}" for name, value in change.env.items()), *change.flags]
    )
    return set_words or f"without {(change.drop + change.unset)[0]}"
