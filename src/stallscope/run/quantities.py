"""Numbers in any locale and units of time, as spreadsheets, `ncu` and people write them."""

import re
from collections.abc import Iterable
from unicodedata import normalize

NS_PER_UNIT = {"s": 1e9, "ms": 1e6, "us": 1e3, "ns": 1.0}
# Each spelling, to its key in `NS_PER_UNIT`. Micro is written with either of two characters.
TIME_UNITS = {
    spelling: unit
    for unit, spellings in {
        "ms": "ms msec millis msecond milliseconds",
        "us": "us \u00b5s \u03bcs usec micros usecond microseconds",
        "ns": "ns nsec nanos nsecond nanoseconds",
        "s": "s sec secs second seconds",
    }.items()
    for spelling in spellings.split()
}
# How a column's name may state its unit.
UNIT_FORMS = ("{}_{}", "{}{}", "{}_({})", "{}({})", "{}_[{}]")
# Spaces of any width, underscores and the Swiss apostrophe can only group digits.
_GROUPING = re.compile(r"(?<=\d)[\s'\u2019_](?=\d{3}(?!\d))")
_SPELLINGS = {
    mark: re.compile(
        rf"\+?(?:[1-9]\d{{0,2}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}}(?:[{mark}]\d*)?"
        rf"|(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?0?\d{{1,2}})?)"
    )
    for mark, group in (".,", ",.")
}
_MAX_LENGTH = 64


def parse_number(text: str) -> dict[str, float]:
    """The value under each decimal mark that fits the text. Empty if it is no number."""
    plain = _GROUPING.sub("", normalize("NFKC", text))
    return {
        mark: float(plain.replace("," if mark == "." else ".", "").replace(mark, "."))
        for mark, spelling in _SPELLINGS.items()
        if len(plain) <= _MAX_LENGTH and spelling.fullmatch(plain)
    }


def decimal_marks(numbers: Iterable[dict[str, float]]) -> set[str]:
    """The marks of those numbers that can be read in one way only."""
    return {mark for number in numbers if len(number) == 1 for mark in number}
