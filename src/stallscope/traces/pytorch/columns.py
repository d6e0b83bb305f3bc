"""The times and numbers of a block of events, as arrays."""

import re
import struct
from collections.abc import Sequence
from decimal import Decimal
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stallscope.traces.limits import MAX_DURATION_NS, MAX_TIME_NS
from stallscope.traces.pytorch.events import Event

_LAST_NUMBER = re.compile(r"(\d{1,18})\D*$")


class Timed:
    """The events that have a name and plausible times."""

    def __init__(self, events: list[Event]) -> None:
        names = [event.name for event in events]
        times_us = [event.ts for event in events]
        float_us = _floats(times_us)
        duration_us = _floats([event.dur for event in events])
        valid = np.abs(float_us) < MAX_TIME_NS / 1000
        valid &= (duration_us >= 0) & (duration_us < MAX_DURATION_NS / 1000)
        if not (valid.all() and all(names)):
            valid &= np.array([name != "" for name in names])
            events, names = list(compress(events, valid)), list(compress(names, valid))
            times_us = list(compress(times_us, valid))
            float_us, duration_us = float_us[valid], duration_us[valid]
        self.events = events
        self.names = names
        self.start_ns = _nanoseconds(times_us, float_us)
        self.end_ns = self.start_ns + np.rint(duration_us * 1000).astype(np.int64)


def integers(values: Sequence[Any]) -> NDArray[np.int64]:
    # `struct` takes a third of the time that NumPy does to go through a list.
    return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)


def numbers_or_tracks(values: list[Any], events: list[Event], track: str) -> NDArray[np.int64]:
    """Where the arguments lack a device or a stream, the event's track has it: `stream 7`."""
    try:
        return integers(values)
    except struct.error:
        pairs = zip(values, events, strict=True)
        return integers(
            [
                value if type(value) is int else _number_in(getattr(event, track))
                for value, event in pairs
            ]
        )


def _number_in(track: int | str) -> int:
    found = _LAST_NUMBER.search(str(track))
    return int(found[1]) if found else 0


def _floats(values: Sequence[Any]) -> NDArray[np.float64]:
    return np.frombuffer(struct.pack(f"{len(values)}d", *values), np.float64)


def _nanoseconds(times_us: list[Any], float_us: NDArray[np.float64]) -> NDArray[np.int64]:
    if times_us and isinstance(times_us[0], Decimal):
        return integers([round(time_us * 1000) for time_us in times_us])
    # The product of the whole time would be rounded.
    whole_us = np.floor(float_us)
    return whole_us.astype(np.int64) * 1000 + np.rint((float_us - whole_us) * 1000).astype(np.int64)
