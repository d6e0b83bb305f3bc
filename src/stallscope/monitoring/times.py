"""The span of time that a user asks for."""

import re
from contextlib import suppress
from datetime import UTC, datetime

from stallscope.errors import InputError
from stallscope.units import clock_time

Moment = str | float | datetime

MOST_DAYS = 400

_DAY_S = 86_400
_UNITS_S = {
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("d", "day"), _DAY_S),
    **dict.fromkeys(("w", "week"), 7 * _DAY_S),
}
_PART = re.compile(rf"(\d{{1,9}}(?:\.\d+)?) ?({'|'.join(sorted(_UNITS_S, reverse=True))})s? ?")
_AGO = re.compile(rf"(?:now ?)?-? ?((?:{_PART.pattern}){{1,5}})(?:ago)?")
# Unix times from 2001 on. Grafana's addresses have them in milliseconds.
_UNIX = re.compile(r"(\d{10})(?:\.\d+|\d{3})?")


def parse_span(start: Moment | None, end: Moment | None, now_s: float) -> tuple[float, float]:
    end_s = now_s if end is None else min(_unix_s("--end", end, now_s), now_s)
    start_s = end_s - _DAY_S if start is None else _unix_s("--start", start, now_s)
    if not 0 < start_s < end_s:
        raise InputError(
            f"--start must be before --end and before now, and {clock_time(start_s)} is not "
            f"before {clock_time(end_s)}; a time without a zone is taken as UTC"
        )
    if end_s - start_s > MOST_DAYS * _DAY_S:
        raise InputError(f"--start and --end may be at most {MOST_DAYS} days apart")
    return start_s, end_s


def _unix_s(flag: str, given: Moment, now_s: float) -> float:
    if (text := str(given).strip().lower()) == "now":
        return now_s
    if found := _AGO.fullmatch(text):
        return now_s - sum(float(n) * _UNITS_S[unit] for n, unit in _PART.findall(found[1]))
    if found := _UNIX.fullmatch(text):
        return float(text if "." in text else found[1])
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise InputError(
        f"{flag} takes a time such as 2025-06-01T02:00:00+02:00, or how long ago, such as 90m or "
        f"7d; not {given!r:.80}"
    )
