"""A line of vLLM's log, from its text formatter, its JSON formatter or its Rust front end."""

import msgspec

from stallscope.engines.logs.rules import PREFIX_CHARS, TIME_OF_DAY, pattern, seconds_of_day
from stallscope.engines.logs.start import Line
from stallscope.engines.replies import decoded

# Markdown turns the underscores of `__init__.py` into stars.
_HEAD = pattern(
    rf"(?:INFO|WARN(?:ING)?|ERROR|CRITICAL|DEBUG) +(?:(?:\d{{4}}-)?\d\d-\d\d {TIME_OF_DAY} \[?|\[)"
    r"(?P<origin>[\w./*-]{1,99}):\d+\] "
)
_TIME = pattern(TIME_OF_DAY)
_PID = pattern(r"pid=\d{1,9}")
_ENGINE = pattern(r"(?:EngineCore_|_DP)<I>")
# Says which part of the model a message is about, as in `[backbone] `.
_TAG = pattern(r"\[[\w. -]{1,60}\] ")


class _Record(msgspec.Struct, rename="camel"):
    asctime: str
    message: str
    process: int = 0
    process_name: str = ""


def split(text: str) -> Line | None:
    if '"asctime"' in text and (line := _of_record(text)):
        return line
    if not (head := _HEAD.search(text, 0, PREFIX_CHARS)):
        return None
    stamp_s = seconds_of_day(head) if head["h"] else None
    return _line(text[head.end() :], stamp_s, text[: head.start()], head["origin"])


def _of_record(text: str) -> Line | None:
    if not (record := decoded(text[max(text.find('{"'), 0) :], _Record)):
        return None
    stamp = _TIME.search(record.asctime)
    process = f"{record.process_name[:PREFIX_CHARS]} pid={record.process}"
    return _line(record.message, seconds_of_day(stamp) if stamp else None, process)


def _line(message: str, stamp_s: float | None, process: str, origin: str = "") -> Line:
    tag, engine = _TAG.match(message), _ENGINE.search(process)
    return Line(
        message[tag.end() :] if tag else message,
        stamp_s,
        writer="".join(_PID.findall(process)),
        engine=engine[1] if engine else "",
        origin=origin,
    )
