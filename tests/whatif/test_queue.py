"""Requests that are rebuilt from gauges, and played through the scheduler."""

import heapq

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.timeline.gauges.batch_cost import scraped_cost
from stallscope.timeline.gauges.concurrency import RequestGauges
from stallscope.timeline.gauges.pace import Ticks
from stallscope.whatif.queue import Queue, is_steady

REQUESTS = st.lists(st.tuples(st.floats(0, 20), st.floats(0.01, 5)), min_size=1, max_size=25)
SLOTS = st.integers(1, 5)
LATER_S = 1e4


def first_come(requests, slots):
    arrived_s, service_s = np.array(sorted(requests)).T
    free_s, started_s = [0.0] * slots, []
    for at_s, takes_s in zip(arrived_s, service_s, strict=True):
        started_s.append(max(at_s, free_s[0]))
        heapq.heapreplace(free_s, started_s[-1] + takes_s)
    return Queue(arrived_s, np.array(started_s), service_s, slots, 0, LATER_S)


def gauges(held, slots=3):
    held = np.array(held, float)
    running, time_s = held.clip(max=slots), np.arange(len(held)) / 2
    return RequestGauges(time_s, running, held - running, 2 * time_s)


@given(REQUESTS, SLOTS, st.floats(0, 1.25))
def test_the_recorded_slots_give_the_recorded_times_whatever_a_batch_costs(requests, slots, slope):
    queue = first_come(requests, slots)
    waited_s = (queue.started_s - queue.arrived_s).sum()
    played = queue.replay(queue.alone_s(slope), slots, slope)
    assert played == pytest.approx((waited_s, waited_s + queue.service_s.sum(), 0), abs=0.05)


@given(REQUESTS, SLOTS)
def test_with_free_batches_and_enough_slots_nobody_waits(requests, slots):
    queue = first_come(requests, slots)
    played = queue.replay(queue.alone_s(0), len(requests))
    assert played == pytest.approx((0, queue.service_s.sum(), 0), abs=0.01)


def test_a_burst_takes_longer_in_one_batch_that_is_no_cheaper():
    queue = first_come([(0, 1)] * 4, slots=1)
    assert [queue.replay(queue.alone_s(1), n, 1).total_s for n in (1, 4)] == pytest.approx([10, 16])


@pytest.mark.parametrize(
    ("held", "steady"),
    [
        ([10, 10, 9] * 12 + [8, 7, 6, 5, 5, 4, 4, 3, 3, 2, 2, 1, 1, 0], True),
        ([3, 3, 2] * 12, True),
        ([*range(1, 20), *range(20, 0, -1)], False),
        ([4, 6, 5, 3, 7, 5, 8, 4, 2, 6] * 4, False),
    ],
)
def test_clients_that_wait_for_each_answer_are_told_from_arrivals(held, steady):
    assert is_steady(gauges(held)) == steady


def cost_of(tokens, step_s=0.05, token_s=0.002):
    edges, full = np.arange(len(tokens) + 1) / 2, np.full(len(tokens), 4.0)
    steps = np.diff(np.append(0, np.cumsum((0.5 - token_s * tokens) / step_s)).round())
    return scraped_cost(Ticks(edges, steps, tokens, 0 * tokens, full, full), edges, np.diff(edges))


@given(st.integers(0, 2**32))
def test_a_sequence_costs_four_prompt_tokens_and_its_own_prefill(seed):
    tokens = np.random.default_rng(seed).uniform(0, 150, 120)
    cost = cost_of(tokens)
    assert cost.slope_s == pytest.approx(4 * 0.002 + (cost.step_s - 0.05) / 4, rel=0.15)


@pytest.mark.parametrize("tokens", [np.zeros(60), np.full(60, 50.0), np.arange(8.0) * 20])
def test_prompts_that_are_missing_regular_or_few_give_no_cost(tokens):
    assert cost_of(tokens) is None
