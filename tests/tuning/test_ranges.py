import itertools

from hypothesis import given
from hypothesis import strategies as st

from stallscope.comparison.results import Ratio, Verdict
from stallscope.run.tuning import Range, Shape, Table, Target, range_at
from stallscope.tuning.configs import key_of
from stallscope.tuning.cutting import cut_back, cuts_for, cuts_for_memory
from stallscope.tuning.ranges import DEFAULT, choose, cliffs_of, combined, ranges_of
from stallscope.tuning.results import ServerLoad

A, B, C = ((("tile", number),) for number in (1, 2, 3))
TIMES = st.dictionaries(
    st.integers(1, 300),
    st.dictionaries(st.sampled_from([DEFAULT, A, B, C]), st.floats(100, 108), min_size=1),
    min_size=1,
    max_size=6,
)


def table(times):
    return ranges_of(times, choose(times))


@given(TIMES)
def test_the_ranges_are_the_fewest_that_stay_near_the_best_and_leave_no_gap(times):
    ranges, sizes = table(times), sorted(times)
    assert (ranges[0].min_tokens, ranges[-1].max_tokens) == (sizes[0], sizes[-1])
    assert all(a.max_tokens + 1 == b.min_tokens for a, b in itertools.pairwise(ranges))
    near = [
        [k for k, t in times[n].items() if t <= 1.03 * min(times[n].values()) + 1e-6] for n in sizes
    ]
    assert all(
        key_of(range_at(ranges, n).config) in keys for n, keys in zip(sizes, near, strict=True)
    )
    assert len(ranges) == min(len(list(itertools.groupby(way))) for way in itertools.product(*near))


def test_the_default_stays_where_it_is_near_the_best():
    assert table({1: {DEFAULT: 102, A: 100}}) == (Range(1, 1, None),)


def test_sizes_between_two_measurements_go_by_where_the_times_cross_or_to_the_default():
    assert table({10: {A: 10, B: 13}, 50: {A: 30, B: 29}})[0].max_tokens == 40
    assert table({10: {A: 10, DEFAULT: 13}, 50: {A: 30, DEFAULT: 29}})[0].max_tokens == 10


def test_only_a_steep_change_is_a_cliff():
    times = {1: {A: 10, B: 11}, 2: {A: 12, B: 11}, 3: {B: 40, C: 16}}
    assert [(c.below_tokens, c.above_tokens) for c in cliffs_of(times, choose(times))] == [(2, 3)]


def load(tokens, ratio, verdict=None):
    verdict = verdict or (Verdict.FASTER if ratio < 1 else Verdict.SLOWER)
    return ServerLoad(
        f"{tokens} streams", tokens, "tpot_ms", Ratio(ratio, None, None, 1, ratio), verdict
    )


def left(ranges, loads):
    return [
        (r.min_tokens, r.max_tokens) for r in cut_back(ranges, cuts_for(ranges, loads)) if r.config
    ]


def test_one_tile_for_all_sizes_is_cut_back_to_where_it_won():
    loads = [load(1, 0.3), load(2, 0.4), load(4, 0.5), load(8, 1.2), load(32, 1.5)]
    assert left([Range(1, None, dict(A))], loads) == [(1, 4)]


def test_a_likely_loss_cuts_its_range_and_a_sure_one_elsewhere_cuts_all():
    ranges = [Range(1, 4, dict(A)), Range(5, 16, dict(B))]
    assert left(ranges, [load(8, 1.05, Verdict.INCONCLUSIVE)]) == [(1, 4)]
    assert left(ranges, [load(3000, 1.05, Verdict.INCONCLUSIVE)]) == [(1, 4), (5, 16)]
    assert left(ranges, [load(1, 0.5), load(3000, 1.05)]) == []


@given(TIMES, st.lists(st.tuples(st.integers(1, 300), st.sampled_from([0.8, 1.2])), max_size=8))
def test_a_cut_leaves_no_loser_no_gap_and_no_new_tile(times, ratios):
    ranges = table(times)
    after = cut_back(ranges, cuts_for(ranges, [load(*pair) for pair in ratios]))
    for tokens in range(min(times), max(times) + 1):
        (piece,) = (one for one in after if one.holds(tokens))
        assert piece.config in (None, range_at(ranges, tokens).config)
        assert not (piece.config and (tokens, 1.2) in ratios)
    assert after == ranges or any(ratio > 1 for _, ratio in ratios)


def test_a_kv_cache_that_shrinks_by_over_two_percent_costs_the_ranges_that_took_it():
    target = Target("matmul_ogs", "NVIDIA H100", {}, Shape(128, 4, 2880, 2880, "mxfp4"))
    ranges = Range(1, 32, {"decode.warps": 15}), Range(33, 64, {"block_n": 128})
    whole, first = (Table(target=target, table=some) for some in (ranges, ranges[:1]))
    assert not cuts_for_memory(whole, (1000, 981)) and not cuts_for_memory(whole, None)
    (cut,) = cuts_for_memory(whole, (1000, 970))
    assert cut.min_tokens == 33 and "3.0% smaller; --keep-layout" in cut.reason
    assert [cut.min_tokens for cut in cuts_for_memory(first, (1000, 970))] == [1]


@given(TIMES, TIMES)
def test_a_combined_table_has_the_knobs_of_both_at_every_size(times, other_times):
    one = table(times)
    other = [
        Range(r.min_tokens, r.max_tokens, r.config and {"other": r.config["tile"]})
        for r in table(other_times)
    ]
    both = combined([one, other])
    for tokens in range(1, max(*times, *other_times) + 2):
        spans = (range_at(each, tokens) for each in (one, other, both))
        first, second, found = ((span and span.config) or {} for span in spans)
        assert found == first | second
