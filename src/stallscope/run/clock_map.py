"""Maps another host's clock to the run's, with an offset, a drift and an error bound."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Times = NDArray[np.int64]

# The columns that hold timestamps. Every other column in nanoseconds is a duration.
TIMESTAMP_COLUMNS = frozenset(
    f"{name}_ns"
    for name in (
        *("time", "since", "start", "end", "asked", "answered", "answer", "scheduled", "sent"),
        *("whole", "arrived", "collected", "forward", "launched", "sample"),
        *("device_forward", "device_launched", "device_end"),
    )
)

# Linux lets NTP change a clock's rate by 500 ppm, and there are two clocks.
_MAX_DRIFT = 1e-3
_BISECTIONS = 40


@dataclass(frozen=True)
class ClockMap:
    """At the run's `at_ns` the host was `offset_ns` ahead. It gains `drift` seconds a second."""

    at_ns: int
    offset_ns: int
    drift: float
    error_ns: int

    def on_host(self, run_ns: int) -> int:
        return run_ns + self.offset_ns + round(self.drift * (run_ns - self.at_ns))

    def on_run(self, shown_ns: Times) -> Times:
        """An unknown time, which is negative, is left as it is."""
        since_ns = shown_ns - (self.at_ns + self.offset_ns)
        gained_ns = np.rint(since_ns * (self.drift / (1 + self.drift))).astype(np.int64)
        return np.where(shown_ns < 0, shown_ns, self.at_ns + since_ns - gained_ns)

    def mapped(self, table: pa.Table) -> pa.Table:
        for index, name in enumerate(table.column_names if table.num_rows else ()):
            if name in TIMESTAMP_COLUMNS:
                times = pa.array(self.on_run(table[name].to_numpy()))
                table = table.set_column(index, table.field(index), times)
        return table


SAME_CLOCK = ClockMap(0, 0, 0.0, 0)


def fit_clock(asked_ns: Times, time_ns: Times, shown_ns: Times) -> ClockMap:
    """Fits a line to round trips, each of which bounds the offset from both sides.

    The error is the largest distance from the chosen line of any line within all bounds, between
    the first reading and the last. If no line fits, it grows by the best line's violation.
    """
    at_ns, base_ns = int(asked_ns.min()), int(shown_ns[0] - asked_ns[0])
    asked, answered = (asked_ns - at_ns).astype(float), (time_ns - at_ns).astype(float)
    least = (shown_ns - time_ns - base_ns).astype(float)
    most = (shown_ns - asked_ns - base_ns).astype(float)

    def offsets(drift: float) -> tuple[float, float]:
        return float((least - drift * answered).max()), float((most - drift * asked).min())

    def slack(drift: float) -> float:
        low, high = offsets(drift)
        return high - low

    # The slack is concave in the drift, so a ternary search finds its maximum.
    left, right = -_MAX_DRIFT, _MAX_DRIFT
    for _ in range(2 * _BISECTIONS):
        third = (right - left) / 3
        left, right = (
            (left + third, right)
            if slack(left + third) < slack(right - third)
            else (left, right - third)
        )
    missed = max(-slack(left), 0.0)

    def limit(inside: float, outside: float) -> float:
        for _ in range(_BISECTIONS):
            middle = (inside + outside) / 2
            inside, outside = (
                (middle, outside) if slack(middle) >= missed * -2 else (inside, middle)
            )
        return inside

    slowest, fastest = limit(left, -_MAX_DRIFT), limit(left, _MAX_DRIFT)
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
