"""The statistics, on runs drawn with a known truth."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.comparison.intervals import Observation, contrast, runs_for
from stallscope.comparison.metrics import METRICS, Served
from stallscope.comparison.results import Ratio
from stallscope.comparison.stages import judge

E2E = METRICS["e2e_ms"]


def observed(draws, place, level=1.0, noise=0.01, drift=0.0, tokens=16, count=24):
    """A run of 5 s that starts at 6 s times its place. `drift` is a share each second."""
    times_s = 6.0 * place + np.linspace(0, 5, count)
    tpot_ms = 10 * level * np.exp(drift * times_s + draws.normal(0, noise, count))
    tokens = np.zeros(count) + tokens
    served = Served(
        np.full(count, 5 / count), tpot_ms, tpot_ms, tpot_ms * tokens, tpot_ms, tokens, tokens
    )
    return Observation(served, times_s.mean(), 1)


def estimates(order, b=1.0, restarts=0.0, tries=200, **options):
    draws = np.random.default_rng(0)
    for _ in range(tries):
        sides = {"A": [], "B": []}
        for place, side in enumerate(order):
            level = (b if side == "B" else 1.0) * np.exp(draws.normal(0, restarts))
            sides[side].append(observed(draws, place, level, **options))
        yield contrast([sides["A"], sides["B"]], (-1, 1), E2E, 0.95)


def share_without(truth, found):
    return np.mean([not one.low <= np.log(truth) <= one.high for one in found])


@pytest.mark.parametrize("order", ["ABBA", "AABB", "AAABBB", "ABBABAAB", "AAAAAB"])
def test_intervals_over_runs_hold_the_variation_between_restarts(order):
    assert share_without(1.1, estimates(order, b=1.1, restarts=0.05)) <= 0.08


@pytest.mark.parametrize("order", ["AB", "ABAB", "ABBA", "AABB", "AAABBB", "ABBABAAB"])
def test_a_drift_is_no_effect(order):
    assert share_without(1.0, estimates(order, drift=0.005, noise=0.003)) <= 0.08


@pytest.mark.parametrize("order", ["AB", "ABBA"])
def test_a_small_effect_shows_through_mixed_lengths(order):
    lengths = np.random.default_rng(1).integers(4, 200, 24)
    found = list(estimates(order, b=1.05, noise=0.005, tokens=lengths, tries=50))
    assert np.mean([one.low > 0 for one in found]) >= 0.9
    assert all(abs(np.exp(one.value) - 1.05) < 0.01 for one in found)


def test_a_run_too_short_for_blocks_proves_only_a_large_effect():
    small, large = (next(estimates("AB", b=b, count=2, noise=0.0)) for b in (1.2, 2.0))
    assert small.low < 0 < large.low


@given(st.integers(0, 1000), st.sampled_from(list(METRICS)), st.integers(1, 4), st.integers(1, 4))
def test_swapping_the_sides_mirrors_the_interval(seed, metric, a_runs, b_runs):
    draws = np.random.default_rng(seed)
    places = draws.permutation(a_runs + b_runs)
    runs = [
        observed(draws, place, draws.uniform(1, 2), count=draws.integers(1, 40)) for place in places
    ]
    a, b = runs[:a_runs], runs[a_runs:]
    one, other = (contrast(sides, (-1, 1), METRICS[metric], 0.95) for sides in ([a, b], [b, a]))
    assert one.low <= one.value <= one.high
    assert (one.low, one.high) == pytest.approx((-other.high, -other.low))


def test_the_runs_that_are_asked_for_give_that_width():
    runs = runs_for(0.04, 0.05, 0.95)
    found = estimates(("ABBA" * runs)[: 2 * runs], restarts=0.05, tries=30)
    assert np.median([one.high - one.low for one in found]) == pytest.approx(0.08, rel=0.15)


@pytest.mark.parametrize(
    ("metric", "ratio", "low", "high", "verdict"),
    [
        ("e2e_ms", 1.01, 1.005, 1.015, "same"),
        ("e2e_ms", 1.015, 1.005, 1.025, "inconclusive"),
        ("e2e_ms", 1.0, 0.9, 1.1, "inconclusive"),
        ("e2e_ms", 1.05, 1.01, 1.09, "slower"),
        ("e2e_ms", 0.9, 0.85, 0.95, "faster"),
        ("output_tokens_per_s", 0.9, 0.85, 0.95, "slower"),
    ],
)
def test_verdicts(metric, ratio, low, high, verdict):
    assert judge(metric, Ratio(ratio, low, high, 1, ratio), 0.02) == verdict
