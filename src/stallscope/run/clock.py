"""The run's clock: integer nanoseconds of the recording host's monotonic clock."""

import sys
import time

import msgspec

NS_PER_S = 1_000_000_000

# Before Python 3.13, Windows' monotonic clock ticks only every 16 ms.
now_ns = time.perf_counter_ns if sys.platform == "win32" else time.monotonic_ns


class WallClock(msgspec.Struct, frozen=True):
    """Unix time is a run time plus `offset_ns`, give or take `error_ns`."""

    offset_ns: int
    error_ns: int


def map_wall_clock() -> WallClock:
    before, wall, after = now_ns(), time.time_ns(), now_ns()
    return WallClock(offset_ns=wall - (before + after) // 2, error_ns=(after - before + 1) // 2)
