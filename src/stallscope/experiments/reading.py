"""Reads PLAN.toml, and names any mistake in it."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from stallscope.comparison.metrics import criterion_of
from stallscope.engines.address import parse_address
from stallscope.errors import InputError, errors_at
from stallscope.experiments import commands
from stallscope.experiments.factors import MAX_VARIANTS, check_together, read_levels
from stallscope.experiments.keys import (
    Scalar,
    Table,
    Text,
    Words,
    convert,
    known_keys,
    read_variables,
    read_words,
)
from stallscope.experiments.plan import DEFAULT_REPEATS, Plan, with_warm_up
from stallscope.load.options import Load, parse_extra_body
from stallscope.load.plan import plan_load
from stallscope.load.toml import read_toml
from stallscope.run.experiment import BASELINE, Change

MAX_WORKLOADS, MAX_REPEATS = 16, 1000
_NAME = re.compile(r"\w[\w -]{0,39}")
_PATHS = ("dataset", "mix", "tokenizer")
_Seconds = Annotated[float, Meta(gt=0, le=1e7)]


class _Top(msgspec.Struct, kw_only=True):
    hypothesis: Text
    predicted_speedup: Annotated[float, Meta(gt=0, le=1e6)]
    metric: str = "e2e_ms"
    margin: float = 2.0
    repeats: Annotated[int, Meta(ge=1, le=MAX_REPEATS)] = DEFAULT_REPEATS
    server: Table
    workloads: dict[str, Table] = {}
    factors: dict[str, Table]


class _Server(msgspec.Struct):
    url: Text
    command: Words = ""
    env: dict[str, Scalar] = {}
    metrics: Text | None = None
    ready_timeout: _Seconds | None = None
    start_seconds: _Seconds | None = None
    load_seconds: _Seconds | None = None


def read_plan(file: Path, launch: Sequence[str] = ()) -> Plan:
    """`launch` stands in for the plan's own command."""
    document = read_toml(file)
    with errors_at(file):
        top = convert(document, _Top)
        with errors_at("[server]"):
            server = convert(top.server, _Server)
            url = commands.expand_variables(server.url, os.environ)
            metrics = server.metrics and commands.expand_variables(server.metrics, os.environ)
            parse_address(url)
            command = tuple(launch) or commands.as_command(read_words("command", server.command))
            if server.env and not command:
                raise InputError("env needs a command")
            command = command and commands.apply_change(
                command, Change(env=read_variables(server.env))
            )
        if len(top.workloads) > MAX_WORKLOADS or not 0 < len(top.factors) < MAX_VARIANTS:
            raise InputError(f"it needs a [factors.NAME], and {MAX_WORKLOADS} workloads at most")
        _check_names("workloads", top.workloads)
        _check_names("factors", top.factors)
        factors = [read_levels(name, table, command) for name, table in top.factors.items()]
        check_together(factors, command)
        return Plan(
            hypothesis=top.hypothesis.strip(),
            predicted_speedup=top.predicted_speedup,
            criterion=criterion_of(top.metric, top.margin),
            repeats=top.repeats,
            url=url,
            command=command,
            metrics=metrics,
            ready_timeout_s=server.ready_timeout,
            start_s=server.start_seconds,
            load_s=server.load_seconds,
            workloads={
                name: _load(name, table, file.parent)
                for name, table in (top.workloads or {"default": {}}).items()
            },
            factors=factors,
        )


def _check_names(kind: str, tables: dict[str, Table]) -> None:
    for name in tables:
        if not _NAME.fullmatch(name) or name == BASELINE:
            raise InputError(
                f"[{kind}.{name:.50}]: a name has up to 40 letters, digits, spaces and dashes, "
                f"and is not {BASELINE}"
            )


def _extra_body(text: str) -> Table:
    """A written plan has a variable in place of a body with text."""
    return parse_extra_body(
        commands.expand_variables(text, os.environ) if text[:2] == "${" else text
    )


def _with_extra_body(options: object) -> object:
    if isinstance(options, dict) and isinstance(text := options.get("extra_body"), str):
        return options | {"extra_body": _extra_body(text)}
    return options


def _load(name: str, table: Table, folder: Path) -> Load:
    with errors_at(f"[workloads.{name}]"):
        options = known_keys(table, [field.name for field in dataclasses.fields(Load)])
        for key, value in options.items():
            if key in _PATHS and isinstance(value, str) and "\0" not in value:
                options[key] = (folder / os.path.expanduser(value)).absolute()  # noqa: PTH111
            elif key in _PATHS and not (key == "mix" and isinstance(value, dict)):
                raise InputError(f"{key} must be a file's path")
            elif key == "extra_body" and isinstance(value, str):
                options[key] = _extra_body(value)
            elif key == "mix":
                options[key] = {name: _with_extra_body(own) for name, own in value.items()}
            elif key in ("concurrency", "rate") and isinstance(value, str):
                raise InputError(f"{key} takes a number, or a list such as [1, 4]")
        if options.get("find_max_rate"):
            raise InputError("find_max_rate would give each variant other loads; list the rates")
        load = with_warm_up(Load(**options))
        plan_load(load, 0)
        return load
