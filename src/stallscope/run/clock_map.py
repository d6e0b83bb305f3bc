"""Another host's clock in terms of the run's: an offset, a drift, and how far off both can be."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Times = NDArray[np.int64]

# Every other column in nanoseconds is a length of time.
INSTANTS = frozenset(
    f"{name}_ns"
    for name in (
        *("time", "since", "start", "end", "asked", "answered", "answer", "scheduled", "sent"),
        *("arrived", "collected", "forward", "launched", "sample"),
        *("device_forward", "device_launched", "device_end"),
    )
)

# Linux lets NTP change a clock's rate by 500 ppm, and there are two clocks.
_MOST_DRIFT = 1e-3
_HALVINGS = 40


@dataclass(frozen=True)
class ClockMap:
    """At the run's `at_ns` it was `offset_ns` ahead, and it gains `drift` seconds a second."""

    at_ns: int
    offset_ns: int
    drift: float
    error_ns: int

    def on_host(self, run_ns: int) -> int:
        return run_ns + self.offset_ns + round(self.drift * (run_ns - self.at_ns))

    def on_run(self, shown_ns: Times) -> Times:
        """A time that is not known stays so."""
        since_ns = shown_ns - (self.at_ns + self.offset_ns)
        gained_ns = np.rint(since_ns * (self.drift / (1 + self.drift))).astype(np.int64)
        return np.where(shown_ns < 0, shown_ns, self.at_ns + since_ns - gained_ns)

    def mapped(self, table: pa.Table) -> pa.Table:
        for place, name in enumerate(table.column_names if table.num_rows else ()):
            if name in INSTANTS:
                times = pa.array(self.on_run(table[name].to_numpy()))
                table = table.set_column(place, table.field(place), times)
        return table


def fit_clock(asked_ns: Times, time_ns: Times, shown_ns: Times) -> ClockMap:
    """Each reading bounds the offset from both sides, however uneven its two ways were.

    The error is the farthest that any line within all bounds gets from the one chosen, between
    the first reading and the last. If no line fits, it grows by as much as the best one misses.
    """
    at_ns, base_ns = int(asked_ns.min()), int(shown_ns[0] - asked_ns[0])
    asked, answered = (asked_ns - at_ns).astype(float), (time_ns - at_ns).astype(float)
    least = (shown_ns - time_ns - base_ns).astype(float)
    most = (shown_ns - asked_ns - base_ns).astype(float)

    def offsets(drift: float) -> tuple[float, float]:
        return float((least - drift * answered).max()), float((most - drift * asked).min())

    def room(drift: float) -> float:
        low, high = offsets(drift)
        return high - low

    # The room is concave in the drift.
    left, right = -_MOST_DRIFT, _MOST_DRIFT
    for _ in range(2 * _HALVINGS):
        third = (right - left) / 3
        left, right = (
            (left + third, right)
            if room(left + third) < room(right - third)
            else (left, right - third)
        )
    missed = max(-room(left), 0.0)

    def limit(inside: float, outside: float) -> float:
        for _ in range(_HALVINGS):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if room(middle) >= missed * -2 else (inside, middle)
        return inside

    slowest, fastest = limit(left, -_MOST_DRIFT), limit(left, _MOST_DRIFT)
    drift, span = (slowest + fastest) / 2, float(answered.max())
    offset = sum(offsets(drift)) / 2
    error = max(
        abs(bound - offset + (other - drift) * since)
        for other in (slowest, fastest)
        for bound in offsets(other)
        for since in (0.0, span)
    )
    if missed:
        error += missed + float((most - least).min())
    return ClockMap(at_ns, base_ns + round(offset), drift, int(error) + 1)
