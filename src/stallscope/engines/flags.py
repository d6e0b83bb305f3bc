"""Parses the flags of a server's command line."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from stallscope.engines.knobs import Knobs

ENV_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_FLAG = re.compile(r"--?[A-Za-z]")
_BOOLEAN_PREFIXES = ("--no-", "--enable-", "--disable-")


def parse_flags(words: Sequence[str], knobs: Knobs) -> Iterator[tuple[str, str | None, range]]:
    """Each flag's long name, its first value, and the indices of its words.

    Numbers after the value belong to the flag, which then takes a list.
    """
    for index, word in enumerate(words):
        if _FLAG.match(word):
            name, joined, value = word.partition("=")
            name, following = long_name(name, knobs), words[index + 1 : index + 2]
            boolean = name in knobs.bare_flags or name.startswith(_BOOLEAN_PREFIXES)
            if joined or boolean or not following or _FLAG.match(following[0]):
                yield name, value if joined else None, range(index, index + 1)
            else:
                further = sum(1 for _ in takewhile(str.isdecimal, words[index + 2 :]))
                yield name, following[0], range(index, index + 2 + further)


def flag_values(words: Sequence[str], knobs: Knobs | None = None) -> dict[str, str]:
    """Each flag's last value, which is empty for a boolean flag."""
    return {name: value or "" for name, value, _ in parse_flags(words, knobs or Knobs())}


def long_name(flag: str, knobs: Knobs) -> str:
    name, dot, key = flag.partition(".")
    name = name.replace("_", "-")
    return knobs.long_names.get(name, name) + dot + key
