"""Reads the TOML files that users write: mixtures and plans."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stallscope.errors import InputError
from stallscope.run.inputs import read_input

_MAX_BYTES = 2**20
_MAX_KEY_PARTS = 64
# tomllib's time is quadratic in the number of a dotted key's parts.
_KEY_PART = r"""(?<![\w\\-])(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{_MAX_KEY_PARTS}}}")


def read_toml(file: Path) -> dict[str, Any]:
    try:
        if not (text := read_input(file, _MAX_BYTES).decode()).strip():
            raise InputError(f"{file} is empty")
        if _DEEP_KEY.search(text):
            raise InputError(f"{file} has a key of more than {_MAX_KEY_PARTS} parts")
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid TOML: {error}") from error


def plain_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """A key may be in any case, and with `-` for `_`."""
    plain: dict[str, Any] = {}
    for key, value in table.items():
        if (name := key.strip().lower().replace("-", "_")) in plain:
            raise InputError(f"{name:.100} is given twice")
        plain[name] = value
    return plain
