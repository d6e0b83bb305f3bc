"""What the page's timeline is given, whatever the kind of result."""

from collections.abc import Sequence

import msgspec

from stallscope.diagnosis.overview.lanes import Lane
from stallscope.diagnosis.overview.moments import Moment
from stallscope.diagnosis.overview.requests import RequestView


class TimelineView(msgspec.Struct, frozen=True):
    """`requests` are some of the `request_count`, in `bands` that each name a replica.

    The axis counts seconds from `origin_s`, or is a clock that begins at the Unix time `started_s`.
    It zooms in as far as `finest_s`.
    """

    length_s: float
    lanes: list[Lane]
    moments: dict[str, Moment] = {}
    requests: Sequence[RequestView] = ()
    request_count: int = 0
    bands: Sequence[str] = ("",)
    origin_s: float = 0.0
    started_s: float | None = None
    finest_s: float = 0.002
