import msgspec
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stallscope.run.catalogue import TABLES
from stallscope.run.clock_map import TIMESTAMP_COLUMNS, fit_clock

WAYS_NS = st.integers(1_000, 50_000_000)
LENGTHS = {"connect", "server_prefill", "server_decode", "elapsed", "run", "late", "wait"}
LENGTHS |= {"system", "throttled", "some", "full", "busy", "stolen", "clock_error", "round_trip"}
LENGTHS |= {"retry_after"}


def readings(clock, ways_ns, every_ns=2 * 10**9):
    asked = 10**13 + every_ns * np.arange(len(ways_ns))
    there, back = np.array(ways_ns).T
    return asked, asked + there + back, clock(asked + there)


@given(
    st.integers(-(10**13), 10**18),
    st.floats(-9e-4, 9e-4),
    st.lists(st.tuples(WAYS_NS, WAYS_NS), min_size=1, max_size=30),
)
def test_every_moment_is_mapped_within_the_stated_error(offset_ns, drift, ways_ns):
    def clock(run_ns):
        return run_ns + offset_ns + np.rint(drift * (run_ns - 10**13)).astype(np.int64)

    asked, answered, shown = readings(clock, ways_ns)
    fitted, moments = (
        fit_clock(asked, answered, shown),
        np.linspace(asked[0], answered[-1], 9, dtype=np.int64),
    )
    assert np.abs(fitted.on_run(clock(moments)) - moments).max() <= fitted.error_ns * 1.002 + 3
    assert abs(fitted.on_run(np.array([fitted.on_host(int(asked[-1]))]))[0] - asked[-1]) <= 1


def test_drift_is_followed_where_an_offset_alone_would_be_far_off():
    fitted = fit_clock(
        *readings(lambda ns: ns + (ns - 10**13) // 10_000, [(200_000, 300_000)] * 1800)
    )
    assert abs(fitted.drift - 1e-4) < 1e-6 and fitted.error_ns < 600_000


def test_a_clock_that_follows_no_line_gets_an_error_that_covers_it():
    def clock(run_ns):
        return run_ns + 20_000_000 * (run_ns > 10**13 + 30 * 10**9)

    asked, answered, shown = readings(clock, [(200_000, 200_000)] * 30)
    fitted = fit_clock(asked, answered, shown)
    assert np.abs(fitted.on_run(clock(asked)) - asked).max() <= fitted.error_ns


def test_an_unknown_time_stays_unknown():
    fitted = fit_clock(*readings(lambda ns: ns + 10**15, [(1000, 1000)]))
    assert fitted.on_run(np.array([-1])).tolist() == [-1]


def test_every_column_in_nanoseconds_is_known_as_a_moment_or_a_length():
    names = {field.name for table in TABLES for field in msgspec.structs.fields(table)}
    known = TIMESTAMP_COLUMNS | {f"{name}_ns" for name in LENGTHS} | {"shown_ns"}
    assert {name for name in names if name.endswith("_ns")} == known
