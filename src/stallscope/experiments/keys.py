"""Checks the keys and values of a plan's TOML tables, and says where a mistake is."""

import difflib
import os
import re
from collections.abc import Collection
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from stallscope.errors import InputError, errors_at
from stallscope.experiments import commands
from stallscope.load.toml import plain_keys

Text = Annotated[str, Meta(pattern=r"^[^\x00]*[^\s\x00][^\x00]*$", max_length=100_000)]
Words = str | list[str | int | float]
Scalar = str | int | float | bool
Table = dict[str, Any]
T = TypeVar("T", bound=msgspec.Struct)


def known_keys(table: Table, known: Collection[str]) -> Table:
    table = plain_keys(table)
    for key in sorted(table.keys() - set(known)):
        close = difflib.get_close_matches(key[:100], known, 1)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
        raise InputError(f"no key is called {key[:100]!r}; {hint}")
    return table


def convert(table: Table, kind: type[T]) -> T:
    try:
        return msgspec.convert(known_keys(table, kind.__struct_fields__), kind, strict=False)
    except msgspec.ValidationError as error:
        problem = re.sub(r"`str` matching regex '.*'", "some text", str(error))
        problem = problem.replace("Object missing required field", "it needs the key")
        raise InputError(problem.replace("$.", "").replace("`object`", "a table")) from error


def read_words(key: str, given: Words) -> tuple[str, ...]:
    with errors_at(key):
        return commands.split_command(
            given if isinstance(given, str) else [*map(str, given)], os.environ
        )


def as_text(value: Scalar) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def read_variables(given: dict[str, Scalar]) -> dict[str, str]:
    for name, value in given.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in str(value):
            raise InputError(f"env: {name!r:.50} cannot be set")
    return {
        name: commands.expand_variables(as_text(value), os.environ) for name, value in given.items()
    }
