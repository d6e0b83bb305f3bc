"""Reads PLAN.toml, and names any mistake in it."""

import dataclasses
import difflib
import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from stallscope.comparison.metrics import criterion_of
from stallscope.engines.address import parse_address
from stallscope.errors import InputError
from stallscope.experiments import commands
from stallscope.experiments.plan import DEFAULT_REPEATS, Action, Level, Plan, warmed
from stallscope.load.options import Load
from stallscope.load.plan import plan_load
from stallscope.load.toml import plain_keys, read_toml
from stallscope.run.experiment import BASELINE, Change

MOST_VARIANTS, MOST_WORKLOADS, MOST_REPEATS = 64, 16, 1000

_NAME = re.compile(r"\w[\w -]{0,39}")
_VALUE = "{value}"
_PATHS = ("dataset", "mix", "tokenizer")

_Text = Annotated[str, Meta(pattern=r"^[^\x00]*[^\s\x00][^\x00]*$", max_length=100_000)]
_Words = str | list[str | int | float]
_Scalar = str | int | float | bool
_Seconds = Annotated[float, Meta(gt=0, le=1e7)]
_Table = dict[str, Any]
T = TypeVar("T", bound=msgspec.Struct)


class _Top(msgspec.Struct, kw_only=True):
    hypothesis: _Text
    predicted_speedup: Annotated[float, Meta(gt=0, le=1e6)]
    metric: str = "e2e_ms"
    margin: float = 2.0
    repeats: Annotated[int, Meta(ge=1, le=MOST_REPEATS)] = DEFAULT_REPEATS
    server: _Table
    workloads: dict[str, _Table] = {}
    factors: dict[str, _Table]


class _Server(msgspec.Struct):
    url: _Text
    command: _Words = ""
    env: dict[str, _Scalar] = {}
    metrics: _Text | None = None
    ready_timeout: _Seconds | None = None
    start_seconds: _Seconds | None = None
    load_seconds: _Seconds | None = None


class _Factor(msgspec.Struct):
    flags: _Words = ""
    drop: _Words = ""
    env: dict[str, _Scalar] = {}
    command: _Words = ""
    url: _Text | None = None
    apply: _Text | None = None
    undo: _Text | None = None
    after_start: bool = False
    check: _Text | None = None
    expect_log: _Text | None = None
    ablation: bool = False
    values: Annotated[list[_Scalar], Meta(max_length=MOST_VARIANTS)] = []
    levels: Annotated[list[_Table], Meta(max_length=MOST_VARIANTS)] = []


def read_plan(file: Path, launch: Sequence[str] = ()) -> Plan:
    """`launch` stands in for the plan's own command."""
    document = read_toml(file)
    with _place(str(file)):
        top = _convert(document, _Top)
        with _place("[server]"):
            server = _convert(top.server, _Server)
            parse_address(server.url)
            command = tuple(launch) or commands.as_command(_words("command", server.command))
            if server.env and not command:
                raise InputError("env needs a command")
            command = command and commands.edited(command, Change(env=_variables(server.env)))
        if len(top.workloads) > MOST_WORKLOADS or not 0 < len(top.factors) < MOST_VARIANTS:
            raise InputError(f"it needs a [factors.NAME], and {MOST_WORKLOADS} workloads at most")
        _check_names("workloads", top.workloads)
        _check_names("factors", top.factors)
        factors = [_levels(name, table, command) for name, table in top.factors.items()]
        _check_together(factors, command)
        return Plan(
            hypothesis=top.hypothesis.strip(),
            predicted_speedup=top.predicted_speedup,
            criterion=criterion_of(top.metric, top.margin),
            repeats=top.repeats,
            url=server.url,
            command=command,
            metrics=server.metrics,
            ready_timeout_s=server.ready_timeout,
            start_s=server.start_seconds,
            load_s=server.load_seconds,
            workloads={
                name: _load(name, table, file.parent)
                for name, table in (top.workloads or {"default": {}}).items()
            },
            factors=factors,
        )


@contextmanager
def _place(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def _known_keys(table: _Table, known: Collection[str]) -> _Table:
    table = plain_keys(table)
    for key in sorted(table.keys() - set(known)):
        close = difflib.get_close_matches(key[:100], known, 1)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
        raise InputError(f"no key is called {key[:100]!r}; {hint}")
    return table


def _convert(table: _Table, kind: type[T]) -> T:
    try:
        return msgspec.convert(_known_keys(table, kind.__struct_fields__), kind, strict=False)
    except msgspec.ValidationError as error:
        problem = re.sub(r"`str` matching regex '.*'", "some text", str(error))
        problem = problem.replace("Object missing required field", "it needs the key")
        raise InputError(problem.replace("$.", "").replace("`object`", "a table")) from error


def _check_names(kind: str, tables: dict[str, _Table]) -> None:
    for name in tables:
        if not _NAME.fullmatch(name) or name == BASELINE:
            raise InputError(
                f"[{kind}.{name:.50}]: a name has up to 40 letters, digits, spaces and dashes, "
                f"and is not {BASELINE}"
            )


def _words(key: str, given: _Words) -> tuple[str, ...]:
    with _place(key):
        return commands.words_of(
            given if isinstance(given, str) else [*map(str, given)], os.environ
        )


def _spelled(value: _Scalar) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _variables(given: dict[str, _Scalar]) -> dict[str, str]:
    for name, value in given.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in str(value):
            raise InputError(f"env: {name!r:.50} cannot be set")
    return {name: commands.filled_in(_spelled(value), os.environ) for name, value in given.items()}


def _load(name: str, table: _Table, folder: Path) -> Load:
    with _place(f"[workloads.{name}]"):
        options = _known_keys(table, [field.name for field in dataclasses.fields(Load)])
        for key, value in options.items():
            if key in _PATHS and isinstance(value, str) and "\0" not in value:
                options[key] = (folder / os.path.expanduser(value)).absolute()  # noqa: PTH111
            elif key in _PATHS and not (key == "mix" and isinstance(value, dict)):
                raise InputError(f"{key} must be a file's path")
            elif key in ("concurrency", "rate") and isinstance(value, str):
                raise InputError(f"{key} takes a number, or a list such as [1, 4]")
        if options.get("find_max_rate"):
            raise InputError("find_max_rate would give each variant other loads; list the rates")
        load = warmed(Load(**options))
        plan_load(load, 0)
        return load


def _levels(name: str, table: _Table, command: Sequence[str]) -> list[Level]:
    with _place(f"[factors.{name}]"):
        factor, own = _convert(table, _Factor), plain_keys(table)
        own = {key: value for key, value in own.items() if key not in ("values", "levels")}
        if (_VALUE in repr(own)) != bool(factor.values) or (factor.values and factor.levels):
            raise InputError(f"values go with {_VALUE} in the other keys, and without levels")
        tables = {f"{name}={_spelled(v)}": _with_value(own, _spelled(v)) for v in factor.values}
        levels = [_level(name, label, table, command) for label, table in tables.items()]
        for number, table in enumerate(factor.levels, 1):
            level = _level(name, f"{name}={number}", own | plain_keys(table), command)
            # A variable's value may be a secret.
            if level.change != Change() and "${" not in repr([own, table]):
                label = commands.describe(level.change)
                taken = any(other.label == label for other in levels)
                level = level if taken else dataclasses.replace(level, label=label)
            levels.append(level)
        return levels or [_level(name, name, own, command)]


def _with_value(table: _Table, value: str) -> _Table:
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


def _level(factor: str, label: str, table: _Table, command: Sequence[str]) -> Level:
    given = _convert(table, _Factor)
    if not table.keys() & {"flags", "drop", "env", "command", "url", "apply"}:
        raise InputError("it changes nothing; give it flags, drop, env, command, url or apply")
    if bool(given.apply) != bool(given.undo):
        raise InputError("apply and undo go together")
    change = Change(_words("flags", given.flags), _words("drop", given.drop), _variables(given.env))
    own = commands.as_command(_words("command", given.command))
    if not command and (change != Change() or own or given.expect_log):
        raise InputError("it needs the server's command: in [server], or after -- on the line")
    if command and given.url:
        raise InputError("url is for servers that already run; leave it or the command out")
    if given.url:
        parse_address(given.url)
    _check_change(change, own or command)
    return Level(
        factor=factor,
        label=label,
        change=change,
        command=own,
        url=given.url,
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
    if (change.flags or change.drop) and commands.hides_its_flags(command):
        raise InputError("flags cannot reach a server inside `sh -c`; give its command directly")
    if (
        change.drop
        and not change.flags
        and commands.edited(command, Change(drop=change.drop)) == tuple(command)
    ):
        raise InputError(f"the command has no {change.drop[0]:.40} to drop")


def _check_together(factors: list[list[Level]], command: Sequence[str]) -> None:
    if (count := math.prod(len(levels) + 1 for levels in factors)) > MOST_VARIANTS:
        raise InputError(f"its factors make {count:,} variants; the limit is {MOST_VARIANTS}")
    knobs, _ = commands.knobs_of(command)
    claims = Counter(
        claim
        for levels in factors
        for claim in {
            claim
            for level in levels
            for claim in (
                *(name for name, *_ in commands.flags_in(level.change.flags, knobs)),
                *(commands.long_name(flag, knobs) for flag in level.change.drop),
                *level.change.env,
                *["the command"] * bool(level.command),
                *["the url"] * bool(level.url),
            )
        }
    )
    if shared := sorted(claim for claim, count in claims.items() if count > 1):
        raise InputError(f"two factors set {shared[0]}; make them values or levels of one")
