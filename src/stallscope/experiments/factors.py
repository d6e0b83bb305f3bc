"""Reads a plan's factors."""

import dataclasses
import math
import os
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from stallscope.engines.address import parse_address
from stallscope.engines.credentials import secrets_in
from stallscope.engines.flags import flag_values, long_name
from stallscope.engines.secret_words import secrets_in_url
from stallscope.errors import InputError, errors_at
from stallscope.experiments import commands
from stallscope.experiments.keys import (
    Scalar,
    Table,
    Text,
    Words,
    as_text,
    convert,
    read_variables,
    read_words,
)
from stallscope.experiments.plan import Action, Level
from stallscope.load.toml import plain_keys
from stallscope.run.experiment import Change

MAX_VARIANTS = 64

_VALUE = "{value}"


class _Factor(msgspec.Struct):
    flags: Words = ""
    drop: Words = ""
    env: dict[str, Scalar] = {}
    unset: Words = ""
    command: Words = ""
    url: Text | None = None
    apply: Text | None = None
    undo: Text | None = None
    after_start: bool = False
    check: Text | None = None
    expect_log: Text | None = None
    ablation: bool = False
    values: Annotated[list[Scalar], Meta(max_length=MAX_VARIANTS)] = []
    levels: Annotated[list[Table], Meta(max_length=MAX_VARIANTS)] = []


def read_levels(name: str, table: Table, command: Sequence[str]) -> list[Level]:
    with errors_at(f"[factors.{name}]"):
        factor, own = convert(table, _Factor), plain_keys(table)
        own = {key: value for key, value in own.items() if key not in ("values", "levels")}
        if (_VALUE in repr(own)) != bool(factor.values) or (factor.values and factor.levels):
            raise InputError(f"values go with {_VALUE} in the other keys, and without levels")
        values = enumerate(dict.fromkeys(map(as_text, factor.values)), 1)
        levels = [_level_of_value(name, number, value, own, command) for number, value in values]
        for number, table in enumerate(factor.levels, 1):
            level = _level(name, f"{name}={number}", own | plain_keys(table), command)
            # A variable's value may be a secret.
            if level.change != Change() and "${" not in repr([own, table]):
                label = commands.describe(level.change)
                taken = any(other.label == label for other in levels)
                level = level if taken else dataclasses.replace(level, label=label)
            levels.append(level)
        return levels or [_level(name, name, own, command)]


def _level_of_value(
    name: str, number: int, value: str, table: Table, command: Sequence[str]
) -> Level:
    """Labels are stored, so a value that may be a secret is labelled by its number."""
    level = _level(name, f"{name}={value}", _with_value(table, value), command)
    secrets = secrets_in((*commands.apply_change(level.command, level.change), value), {})
    secrets |= secrets_in_url(level.url or "")
    if any(secret in value or value in secret for secret in secrets):
        return dataclasses.replace(level, label=f"{name}={number}")
    return level


def _with_value(table: Table, value: str) -> Table:
    """The value stays one word, in a shell and in flags."""

    def put(given: Any, word: str) -> Any:
        if isinstance(given, list):
            return [put(item, value) for item in given]
        if isinstance(given, dict):
            return {key: put(item, value) for key, item in given.items()}
        return given.replace(_VALUE, word) if isinstance(given, str) else given

    return {
        key: put(given, value if key in ("url", "expect_log") else shlex.quote(value))
        for key, given in table.items()
    }


def _level(factor: str, label: str, table: Table, command: Sequence[str]) -> Level:
    given = convert(table, _Factor)
    if not table.keys() & {"flags", "drop", "env", "unset", "command", "url", "apply"}:
        raise InputError(
            "it changes nothing; give it flags, drop, env, unset, command, url or apply"
        )
    if bool(given.apply) != bool(given.undo):
        raise InputError("apply and undo go together")
    change = Change(
        read_words("flags", given.flags),
        read_words("drop", given.drop),
        read_variables(given.env),
        read_words("unset", given.unset),
    )
    own = commands.as_command(read_words("command", given.command))
    if not command and (change != Change() or own or given.expect_log):
        raise InputError("it needs the server's command: in [server], or after -- on the line")
    if command and given.url:
        raise InputError("url is for servers that already run; leave it or the command out")
    if url := given.url and commands.expand_variables(given.url, os.environ):
        parse_address(url)
    _check_change(change, own or command)
    return Level(
        factor=factor,
        label=label,
        change=change,
        command=own,
        url=url,
        action=Action(given.apply, given.undo or "", given.after_start) if given.apply else None,
        check=given.check,
        expect_log=given.expect_log,
        ablation=given.ablation,
    )


def _check_change(change: Change, command: Sequence[str]) -> None:
    if change.flags and not change.flags[0].startswith("-"):
        raise InputError(f"flags must begin with a flag, not {change.flags[0]!r:.40}")
    if stray := [word for word in change.drop if not word.startswith("-")]:
        raise InputError(f"drop takes flags without their values, not {stray[0]!r:.40}")
    if stray := [name for name in change.unset if not name.isidentifier()]:
        raise InputError(f"unset takes the names of variables, not {stray[0]!r:.40}")
    if (change.flags or change.drop) and commands.is_shell_script(command):
        raise InputError("flags cannot reach a server inside `sh -c`; give its command directly")
    if (
        change.drop
        and not change.flags
        and commands.apply_change(command, Change(drop=change.drop)) == tuple(command)
    ):
        raise InputError(f"the command has no {change.drop[0]:.40} to drop")


def check_together(factors: list[list[Level]], command: Sequence[str]) -> None:
    if (count := math.prod(len(levels) + 1 for levels in factors)) > MAX_VARIANTS:
        raise InputError(f"its factors make {count:,} variants; the limit is {MAX_VARIANTS}")
    knobs, _ = commands.knobs_of(command)
    setters = Counter(
        setting
        for levels in factors
        for setting in {
            setting
            for level in levels
            for setting in (
                *flag_values(level.change.flags, knobs),
                *(long_name(flag, knobs) for flag in level.change.drop),
                *level.change.env,
                *level.change.unset,
                *["the command"] * bool(level.command),
                *["the url"] * bool(level.url),
            )
        }
    )
    if shared := sorted(setting for setting, count in setters.items() if count > 1):
        raise InputError(f"two factors set {shared[0]}; make them values or levels of one")
