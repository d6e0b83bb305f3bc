"""Token counts and timestamps as spreadsheets write them."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

from stallscope.errors import InputError
from stallscope.load.checks import MAX_TOKENS
from stallscope.run.quantities import parse_number

# A spreadsheet may drop the seconds, which would turn each minute's requests into one burst.
_LOCAL_TIME = re.compile(
    r"(?:[A-Z]{3,9},? (?=\d\d? |[A-Z]))?(.{6,20}?)(?:,| AT| @)? "
    r"(\d\d?):(\d\d):(\d\d(?:[.,]\d+)?) ?([AP]M)?"
)
_ZONE = re.compile(r"(?<=[\dM]) ?(?:Z|UTC|GMT|(?:UTC|GMT)?([-+])(\d\d?):?(\d\d)?(?: UTC)?)$")
_DATE_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%Y"),
    *("%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"),
    "%b %d %Y",
)


def read_count(name: str, value: object) -> int:
    """A whole number of tokens, zero included."""
    if isinstance(value, str):
        if value.isascii() and value.isdigit() and len(value) < 8:
            return int(value)
        whole = {n for n in parse_number(value.strip()).values() if n.is_integer()}
        # No count has a fraction, so 1,024 and 1.024 are clear, and so is the usual 1,000.
        if len(whole) > 1 and "." in value:
            raise ambiguous(name, value)
        number = max(whole, default=math.nan)
    else:
        number = _plain(value)
    if not (0 <= number <= MAX_TOKENS and number == int(number)):
        raise InputError(f"{name} must be a whole number up to {MAX_TOKENS:,}, not {value!r:.40}")
    return int(number)


def read_time(name: str, value: object) -> tuple[dict[str, float], bool]:
    """The value under each decimal mark or date format that fits, and whether it is a date.

    A date is in Unix seconds, and a number in the file's own unit.
    """
    if isinstance(value, str):
        if numbers := parse_number(text := value.strip()):
            if max(numbers.values()) < 2**63:
                return numbers, False
        elif dates := _dates(text):
            return dates, True
    elif isinstance(value, datetime):
        return {"": _unix_s(value)}, True
    elif 0 <= (number := _plain(value)) < 2**63:
        return {"": float(number)}, False
    raise InputError(
        f"{name} must be a number from 0 or a time like 2024-05-31 14:00:00, not {value!r:.40}"
    )


def _dates(text: str) -> dict[str, float]:
    with suppress(ValueError):
        return {"": _unix_s(datetime.fromisoformat(text.replace("/", "-")))}
    text, ahead_s = " ".join(text.upper().split()), 0
    if zone := _ZONE.search(text):
        text = text[: zone.start()]
        ahead_s = int(f"{zone[1] or ''}1") * (int(zone[2] or 0) * 3600 + int(zone[3] or 0) * 60)
    if not (found := _LOCAL_TIME.fullmatch(re.sub(r"(?<=\d)T(?=\d)", " ", text))):
        return {}
    hour = int(found[2]) % 12 + 12 * (found[5] == "PM") if found[5] else int(found[2])
    clock_s = hour * 3600 + int(found[3]) * 60 + float(found[4].replace(",", ".")) - ahead_s
    days_s = {form: _midnight_s(found[1], form) for form in _DATE_FORMATS}
    return {form: day_s + clock_s for form, day_s in days_s.items() if day_s}


@lru_cache(maxsize=4096)
def _midnight_s(date: str, form: str) -> float | None:
    with suppress(ValueError):
        return _unix_s(datetime.strptime(date, form))
    return None


def _unix_s(time: datetime) -> float:
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _plain(value: object) -> float:
    return value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan


def ambiguous(name: str, value: str) -> InputError:
    return InputError(
        f"{name} {value!r} may have a decimal mark or a thousands separator; "
        "save the numbers without separators, with a decimal point"
    )
