"""What `history` returns. The field names are the keys of `--json`."""

from enum import StrEnum

import msgspec

from stallscope.diagnosis.watch.results import WatchDiagnosis


class EventKind(StrEnum):
    RESTART = "restart"
    # A replica that was not there before.
    START = "start"
    VERSION = "version"
    SETTINGS = "settings"


class Event(msgspec.Struct, frozen=True):
    """It happened at most one reading before its time."""

    start_s: float
    time: str
    kind: EventKind
    replica: str
    detail: str = ""


class HistoryDiagnosis(WatchDiagnosis, frozen=True, kw_only=True):
    """`step_s` is the time between readings."""

    ended: str
    step_s: float
    events: tuple[Event, ...]
