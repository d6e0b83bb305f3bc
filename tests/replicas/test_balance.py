"""The arithmetic of comparing counters. What it names on real engines is in test_named.py."""

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.diagnosis.fleet.counted import compare_replicas
from stallscope.timeline.replicas.balance import find_roles, judge_replicas
from stallscope.timeline.replicas.counted import Counted
from stallscope.timeline.replicas.routing import blind_share


def busy(batch, slope=0.02, slower=1.0, prompt=300, answer=200, windows=20):
    """An engine whose step is linear in its sequences and prompt tokens, with a varying batch."""
    total = Counted()
    for size in np.maximum(batch * np.linspace(0.8, 1.2, windows), 1):
        prefill_s = slower * prompt * 2e-5
        step_s = slower * 0.01 * (1 + slope * (size - 1)) + prefill_s * size / answer
        tokens = 15 / step_s * size
        requests = tokens / answer
        gains = {"step_tokens.count": 15 / step_s, "output_tokens": tokens}
        gains |= {"token_gap_s.sum": tokens * step_s, "token_gap_s.count": tokens}
        gains |= {"prefill_s.sum": requests * (prefill_s + step_s), "prefill_s.count": requests}
        gains |= {"e2e_s.count": requests, "prompt_tokens": requests * prompt}
        total += Counted.of(gains, {"running": size}, 15)
    return total


def named(weights=None, **counted):
    found = compare_replicas(counted, weights=weights)
    return [(name, one.cause) for name, one in found if one.lost_s]


@given(
    st.floats(0, 1),
    st.lists(st.tuples(st.floats(1, 100), st.integers(20, 8000), st.integers(20, 900)), min_size=2),
)
def test_no_load_makes_a_like_replica_slow(slope, loads):
    every = {str(n): busy(b, slope, 1, p, a, windows=8) for n, (b, p, a) in enumerate(loads[:4])}
    assert not (judge_replicas(every)[0].slowness >= 1.3).any()


def test_a_slow_replica_is_not_excused_by_the_larger_batch_that_it_brings_about():
    assert named(a=busy(16), b=busy(16), c=busy(50, slower=2)) == [("c", "slow-replica")]


def test_more_requests_are_the_routers_doing():
    assert named(a=busy(4), b=busy(40)) == [("b", "uneven-routing")]


def test_weights_that_fit_unequal_replicas_are_no_finding():
    assert not named(a=busy(16), b=busy(8, slower=2))
    assert not named({"a": 2, "b": 1}, a=busy(16), b=busy(16, slower=2))
    assert named({"a": 2, "b": 1}, a=busy(16), b=busy(16, slower=4)) == [("b", "slow-replica")]


def test_prefill_and_decode_servers_are_not_compared():
    gains = {"e2e_s.count": (count := busy(16).requests), "output_tokens": count}
    prefill = Counted.of(gains | {"prompt_tokens": 300 * count}, {"running": 1}, 300)
    assert find_roles({"p": prefill, "d": busy(16)}) == {"p": "prefill", "d": "decode"}
    assert not named(p=prefill, d=busy(16))


@given(st.lists(st.dictionaries(st.sampled_from(sorted(busy(1).gains)), st.integers(0, 10**18))))
def test_any_counts_are_judged_and_stored(windows):
    every = {str(n): Counted.of(gains, {"running": n}, 15) for n, gains in enumerate(windows)}
    for _, found in compare_replicas(every):
        assert 0 <= found.lost_s <= sum(one.request_s for one in every.values())
    total = sum(every.values(), Counted())
    assert msgspec.json.decode(msgspec.json.encode(total), type=Counted) == total


def test_a_router_that_ignores_load_is_told_from_one_that_follows_it():
    sent_s = np.arange(4.0)
    assert blind_share(np.array([0, 1, 0, 1]), sent_s, sent_s + 9) == 0
    assert blind_share(np.array([0, 0, 0, 1]), sent_s, sent_s + 9) == pytest.approx(0.5)
