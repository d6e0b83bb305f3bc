"""Counts and times as spreadsheets spell them. What can be read two ways is refused."""

import math
from contextlib import suppress
from datetime import UTC, datetime

from stallscope.errors import InputError
from stallscope.load.checks import MAX_TOKENS
from stallscope.run.quantities import parse_number


def read_count(name: str, value: object) -> int:
    """A whole number of tokens, zero included."""
    if isinstance(value, str):
        if value.isascii() and value.isdigit() and len(value) < 8:
            return int(value)
        whole = {n for n in parse_number(value.strip()).values() if n.is_integer()}
        # No count has a fraction, so 1,024 and 1.024 are clear, and so is the usual 1,000.
        if len(whole) > 1 and "." in value:
            raise _two_readings(name, value)
        number = max(whole, default=math.nan)
    else:
        number = _plain(value)
    if not (0 <= number <= MAX_TOKENS and number == int(number)):
        raise InputError(f"{name} must be a whole number up to {MAX_TOKENS:,}, not {value!r:.40}")
    return int(number)


def read_time(name: str, value: object) -> tuple[float, bool]:
    """A number in the file's own unit; or, with True, the Unix seconds of a date and time."""
    if isinstance(value, str):
        values = set(parse_number(value.strip()).values())
        if len(values) > 1 and "," in value:
            raise _two_readings(name, value)
        # The smaller reading of 1.234 is the one with a decimal point.
        if math.isnan(number := min(values, default=math.nan)):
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


def _plain(value: object) -> float:
    return value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan


def _two_readings(name: str, value: str) -> InputError:
    return InputError(
        f"{name} {value!r} may have a decimal mark or a thousands separator; "
        "save the numbers without separators, with a decimal point"
    )
