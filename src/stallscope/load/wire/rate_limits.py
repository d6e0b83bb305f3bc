"""Tells when a server turns a request away, and for how long it asks to be left alone."""

import re
import time
from datetime import UTC
from email.utils import parsedate_to_datetime

import msgspec

from stallscope.engines.replies import decoded

LIMITING_STATUSES = (429, 503)
MAX_RETRY_AFTER_S = 60.0

_LIMITING_NAMES = ("rate_limit_error", "rate_limit_exceeded", "overloaded_error")
_SECONDS = re.compile(rb"\d+(\.\d*)?")


class _Error(msgspec.Struct):
    code: object = None
    type: object = None
    error: "_Error | str | None" = None
    response: "_Error | None" = None


def is_rate_limit(event: bytes) -> bool:
    """Of an error in a stream. SGLang has answered 200 by the time that its queue is found full."""
    error: _Error | str | None = decoded(event, _Error)
    while isinstance(error, _Error):
        if error.code in (*LIMITING_STATUSES, *_LIMITING_NAMES) or error.type in _LIMITING_NAMES:
            return True
        error = error.error or error.response
    return False


def retry_after_s(value: bytes, date: bytes) -> float | None:
    """A date counts from the reply's own `date`, since the server's clock may differ from ours."""
    if _SECONDS.fullmatch(value):
        seconds = float(value)
    elif until_s := _unix_s(value):
        seconds = until_s - (_unix_s(date) or time.time())
    else:
        return None
    return min(max(seconds, 0.0), MAX_RETRY_AFTER_S)


def _unix_s(date: bytes) -> float | None:
    try:
        moment = parsedate_to_datetime(date.decode())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
