"""The flags and variables in which two commands differ, as edits that turn one into the other."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from stallscope.engines.catalogue import WITH_METRICS
from stallscope.engines.defaults import changed_options, defaults_of
from stallscope.engines.flags import ENV_ASSIGNMENT, parse_flags
from stallscope.engines.option_kinds import Kind, kind_of, words_of
from stallscope.errors import InputError
from stallscope.experiments.commands import (
    apply_change,
    assignments_in,
    describe,
    is_shell_script,
    knobs_of,
    shell_line,
)
from stallscope.run.experiment import Change

Command = tuple[str, ...]

# Without one of these a server does not fit its device, or answers differently.
_NEEDED = re.compile(
    r"model-len|context-length|ctx-size|parallel-size|[tpd]p-size|^[tp]p$|^device$|cpu-engine"
    r"|^quantization|lora|parser|generation-config|rope|overrides|^m$"
)


@dataclass(frozen=True)
class Edit:
    """`name` is a flag's long name, or a variable. `undo` takes `apply` back."""

    name: str
    apply: Change
    undo: Change

    def __str__(self) -> str:
        return describe(self.apply)


def edits_between(good: Command, bad: Command) -> list[Edit]:
    if is_shell_script(good) or is_shell_script(bad):
        raise InputError(
            "the flags inside `sh -c` cannot be changed; give the server's own command"
        )
    (rest_a, a), (rest_b, b) = _settings(good), _settings(bad)
    if rest_a != rest_b:
        words = shell_line(
            [word for word in (*rest_a, *rest_b) if (word in rest_a) != (word in rest_b)]
        )
        raise InputError(
            f"the commands differ in more than flags and variables ({words or 'their order'}); to "
            "search programs, models or images, use --over and {}"
        )
    return [
        Edit(name, b.get(name) or _removal(a[name]), a.get(name) or _removal(b[name]))
        for name in a | b
        if _value(a.get(name)) != _value(b.get(name))
    ]


def applied(command: Command, changes: Iterable[Change]) -> Command:
    edited = apply_change(command, sum(changes, Change()))
    # An added variable brings an `env` of its own.
    opening = list(takewhile(_is_env, edited))
    variables, rest = [word for word in opening if word != "env"], edited[len(opening) :]
    return (*["env"] * bool(variables or rest[0].startswith("-")), *variables, *rest)


def with_defaults(bad: Command, *, keep_sizes: bool) -> Command:
    """Without the options that differ from the engine's defaults, but for those that it needs."""
    knobs, _ = knobs_of(bad)
    engine = next((one for one in WITH_METRICS if one.knobs is knobs), None)
    if engine is None:
        raise InputError("--bad runs no engine whose defaults are known; give --good too")
    kept = (Kind.TEMPLATE, *[Kind.CAPACITY] * keep_sizes)
    removed = {
        one.given_as
        for one in changed_options(engine, bad, assignments_in(bad)) or ()
        if not (kind_of(one.name) in kept or _NEEDED.search(words_of(one.name)))
    }
    own = (one for one in _settings(bad)[1].values() if _spelling(one) in removed)
    return applied(bad, map(_removal, own))


def long_name_of(edit: Edit, engine: str) -> str:
    return defaults_of(engine).names.get(edit.name, edit.name)


def _settings(command: Command) -> tuple[list[str], dict[str, Change]]:
    """The other words, and what sets each flag and variable."""
    knobs, program = knobs_of(command)
    own, settings = command[program:], dict[str, Change]()
    opening = command[: program or next((n for n, w in enumerate(command) if not _is_env(w)), 0)]
    for word in filter(ENV_ASSIGNMENT.match, opening):
        name, _, value = word.partition("=")
        settings[name] = Change(env={name: value})
    taken = set[int]()
    for name, _, span in parse_flags(own, knobs):
        taken.update(span)
        # A flag may be given several times.
        settings[name] = settings.get(name, Change()) + Change(own[span.start : span.stop])
    rest = [word for n, word in enumerate(command) if n - program not in taken]
    return [w for n, w in enumerate(rest) if not (n < len(opening) and _is_env(w))], settings


def _is_env(word: str) -> bool:
    return word == "env" or bool(ENV_ASSIGNMENT.match(word))


def _spelling(setting: Change) -> str:
    return (*setting.flags, *setting.env)[0].partition("=")[0]


def _removal(setting: Change) -> Change:
    name = (_spelling(setting),)
    return Change(drop=name) if setting.flags else Change(unset=name)


def _value(setting: Change | None) -> Sequence[str] | None:
    """However its flag is spelled, and with or without an equals sign."""
    if setting is None:
        return None
    if not setting.flags:
        return list(setting.env.values())
    return [*setting.flags[0].split("=", 1)[1:], *setting.flags[1:]]
