"""Numbers as a locale writes them. `ncu` follows the user's, and so does a spreadsheet."""

import re
from collections.abc import Iterable

# Spaces of any width, and the Swiss apostrophe, can only group digits.
_GROUPING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
_SPELLINGS = {
    mark: re.compile(
        rf"\+?(?:[1-9]\d{{0,2}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}}(?:[{mark}]\d*)?"
        rf"|(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d{{1,2}})?)"
    )
    for mark, group in (".,", ",.")
}
_MAX_LENGTH = 64


def readings(text: str) -> dict[str, float]:
    """The value with each decimal mark that the text could have."""
    plain = _GROUPING.sub("", text)
    return {
        mark: float(plain.replace("," if mark == "." else ".", "").replace(mark, "."))
        for mark, spelling in _SPELLINGS.items()
        if len(plain) <= _MAX_LENGTH and spelling.fullmatch(plain)
    }


def decimal_marks(numbers: Iterable[dict[str, float]]) -> set[str]:
    """The marks of those numbers that can be read in one way only."""
    return {mark for number in numbers if len(number) == 1 for mark in number}
