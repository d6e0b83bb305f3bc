"""Counts and times as spreadsheets spell them. What can be read two ways is refused."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime

from stallscope.errors import InputError
from stallscope.load.checks import MAX_TOKENS

_SPACED = re.compile(r"(?<=\d)[\s'\u2019_](?=\d{3}(?!\d))")
_ONE_MARK = re.compile(r"[1-9]\d{0,2}([.,])(\d{3})")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*(?!\1)(?:[.,]\d+)?")


def read_count(name: str, value: object) -> int:
    """A whole number of tokens, zero included."""
    if isinstance(value, str):
        if value.isascii() and value.isdigit() and len(value) < 8:
            return int(value)
        text = _SPACED.sub("", value.strip())
        # No count has a fraction, so 1,024 and 1.024 are clear, and so is the usual 1,000.
        if (match := _ONE_MARK.fullmatch(text)) and match.groups() == (".", "000"):
            raise _two_readings(name, value)
        number = float(text.replace(match[1], "")) if match else _parse(text)
    else:
        number = _plain(value)
    if not (0 <= number <= MAX_TOKENS and number == int(number)):
        raise InputError(f"{name} must be a whole number up to {MAX_TOKENS:,}, not {value!r:.40}")
    return int(number)


def read_time(name: str, value: object) -> tuple[float, bool]:
    """A number in the file's own unit; or, with True, the Unix seconds of a date and time."""
    if isinstance(value, str):
        text = _SPACED.sub("", value.strip())
        if "," in text and _ONE_MARK.fullmatch(text):
            raise _two_readings(name, value)
        if math.isnan(number := _parse(text)):
            with suppress(ValueError):
                value = datetime.fromisoformat(value.strip().replace("/", "-"))
    else:
        number = _plain(value)
    if isinstance(value, datetime):
        return value.replace(tzinfo=value.tzinfo or UTC).timestamp(), True
    if not 0 <= number < 2**63:
        raise InputError(
            f"{name} must be a number from 0 or a time like 2024-05-31 14:00:00, not {value!r:.40}"
        )
    return float(number), False


def _parse(text: str) -> float:
    if (match := _GROUPED.fullmatch(text)) and not _ONE_MARK.fullmatch(text):
        text = text.replace(match[1], "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def _plain(value: object) -> float:
    return value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan


def _two_readings(name: str, value: str) -> InputError:
    return InputError(
        f"{name} {value!r} may have a decimal mark or a thousands separator; "
        "save the numbers without separators, with a decimal point"
    )
