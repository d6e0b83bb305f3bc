import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.signals.chunks import Gaps
from stallscope.signals.metrics import Scraped
from stallscope.signals.series import Intervals, Level, Total, groups, settle_backwards, slot_free_s
from stallscope.signals.threads import parse_cpu_list

times = st.integers(0, 1000).map(lambda tenths: tenths / 10)
intervals = st.lists(st.tuples(times, times, st.floats(0, 100)), max_size=20)


def level_of(spans):
    starts, lengths, weights = np.array(spans, float).reshape(-1, 3).T
    return Level.of_intervals(starts, starts + lengths, weights)


@given(intervals, times, times)
def test_a_levels_integral_is_the_weighted_overlap(spans, start, length):
    end = start + length
    overlap = sum(w * max(min(s + n, end) - max(s, start), 0) for s, n, w in spans)
    assert level_of(spans).integral().between(start, end) == pytest.approx(overlap, abs=1e-6)


@given(intervals, times)
def test_a_level_is_the_sum_of_the_open_intervals(spans, time):
    assert level_of(spans).at(time) == pytest.approx(
        sum(w for s, n, w in spans if s <= time < s + n), abs=1e-9
    )


@given(st.lists(st.floats(0, 10), min_size=1), st.sets(st.floats(0, 1)))
def test_slicing_again_keeps_the_total(amounts, cuts):
    total = Total.of_slices(np.linspace(0, 1, len(amounts) + 1), np.array(amounts))
    assert total.per_slice(np.array(sorted({0.0, 1.0, *cuts}))).sum() == pytest.approx(sum(amounts))


@given(st.lists(st.tuples(st.floats(0, 5), st.floats(0, 2)), min_size=1))
def test_overflow_settles_into_earlier_slices(pairs):
    carried, expected = 0.0, []
    for amount, room in reversed(pairs):
        expected.insert(0, min(amount + carried, room))
        carried += amount - expected[0]
    assert settle_backwards(*np.array(pairs).T) == pytest.approx(expected, abs=1e-9)


@given(st.lists(st.integers(0, 4)))
def test_groups_keep_their_order(keys):
    found = {key: rows.tolist() for key, rows in groups(np.array(keys, int)).items()}
    assert found == {key: [i for i, k in enumerate(keys) if k == key] for key in keys}


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 9))))
def test_cpu_lists(ranges):
    text = ",".join(f"{low}-{low + more}" if more else str(low) for low, more in ranges)
    assert parse_cpu_list(text) == {
        cpu for low, more in ranges for cpu in range(low, low + more + 1)
    }


def test_a_place_frees_when_the_earliest_holder_ends():
    free_s = slot_free_s(np.array([0.0, 1, 4, 6]), np.array([9.0, 3, 5, 8]), 2)
    assert free_s.tolist() == [-np.inf, -np.inf, 3, 5]


def test_a_counter_that_restarts_keeps_growing():
    times_s = np.arange(4.0)
    assert Scraped(times_s, times_s, np.array([10.0, 15, 2, 6])).increase().tolist() == [
        0,
        5,
        7,
        11,
    ]


@given(intervals, times, times)
def test_intervals_agree_with_a_grid_of_their_tenths(spans, start, length):
    starts, lengths, _ = np.array(spans, float).reshape(-1, 3).T
    every, end = Intervals(starts, starts + lengths), start + length
    middles = np.arange(2000) / 10 + 0.05
    open_at = (every.start_s[:, None] < middles) & (middles < every.end_s[:, None])
    within = open_at & (start < middles) & (middles < end)

    assert every.contains(middles).tolist() == open_at.any(axis=0).tolist()
    assert every.covered().between(start, end) == pytest.approx(
        within.any(axis=0).sum() / 10, abs=1e-6
    )
    assert every.clipped(start, end).length_s == pytest.approx(within.sum(axis=1) / 10, abs=1e-6)


@given(intervals, times)
def test_splitting_and_joining_keeps_each_row_whole(spans, cut):
    starts, lengths, tokens = np.array(spans, float).reshape(-1, 3).T
    gaps = Gaps(starts, starts + lengths, np.arange(len(spans)), tokens)
    joined = Gaps.concatenate([gaps.where(starts < cut), gaps.where(starts >= cut)])
    back = joined.where(np.argsort(joined.request))

    assert len(joined) == len(spans)
    assert all(np.array_equal(column, vars(gaps)[name]) for name, column in vars(back).items())
