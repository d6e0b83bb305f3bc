import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from stallscope.whatif.jobs import Job, KvUse, Limits, Pace, StepTimes, in_small_passes
from stallscope.whatif.serving import Clients, Engines
from stallscope.whatif.serving import play as play_stage

EVEN = Pace([0, 1], [0, 1])


def play(jobs, pace=EVEN, *, slots, in_flight=None, closed=False, slope_s=0.0, mixed=True):
    base_s = [0.0] + [1.0] * len(jobs)
    engine = Engines(Limits(slots, mixed_steps=mixed), StepTimes(base_s, base_s, slope_s), pace)
    served = play_stage(jobs, Clients(closed, in_flight or len(jobs)), engine).served
    return list(zip(served.first_s, served.last_s, strict=True))


def job(at_s=0.0, prefill_s=2.0, steps=3, **more):
    return Job(at_s, 0.0, 0.0, prefill_s, steps, **more)


@pytest.mark.parametrize(("mixed", "times"), [(True, [(2, 7), (5, 8)]), (False, [(2, 7), (4, 7)])])
def test_a_stream_decodes_during_a_prefill_only_in_mixed_steps(mixed, times):
    assert play([job(), job(at_s=1)], slots=2, mixed=mixed) == times


def step_by_step(jobs, slots, base_s, slope_s):
    """The same rules for an open loop, one step at a time."""
    now_s, pending, left, times = 0.0, list(range(len(jobs))), {}, {}
    while pending or left:
        now_s = now_s if left else max(now_s, jobs[pending[0]].scheduled_s)
        joining = [i for i in pending if jobs[i].scheduled_s <= now_s][: slots - len(left)]
        pending = pending[len(joining) :]
        now_s += (base_s + slope_s * len(left) if left else 0) + sum(
            jobs[i].prefill_s for i in joining
        )
        left = {i: n - 1 for i, n in left.items()} | {i: jobs[i].decode_steps for i in joining}
        times |= {i: (now_s if i in joining else times[i][0], now_s) for i in left}
        left = {i: n for i, n in left.items() if n}
    return [times[i] for i in range(len(jobs))]


@given(
    st.lists(
        st.tuples(st.integers(0, 60), st.integers(1, 5), st.integers(0, 20)),
        min_size=1,
        max_size=12,
    ),
    st.integers(1, 4),
    st.sampled_from([0.0, 1.0]),
)
def test_skipping_ahead_equals_stepping(requests, slots, slope_s):
    jobs = [job(quarters / 4, prefill_s, steps) for quarters, prefill_s, steps in sorted(requests)]
    assert play(jobs, slots=slots, slope_s=slope_s) == step_by_step(jobs, slots, 1.0, slope_s)


def test_one_slot_serves_in_turn_and_more_serve_together():
    assert play([job(), job()], slots=1) == [(2, 5), (7, 10)]
    assert play([job(), job()], slots=2) == [(4, 7), (4, 7)]


def test_a_closed_loop_sends_when_a_request_ends():
    assert play([job(), job(at_s=99)], slots=4, in_flight=1, closed=True) == [(2, 5), (7, 10)]


def test_a_stall_stays_with_the_work_that_it_hit():
    stalled = Pace([0, 3, 3.001, 10], [0, 3, 23.001, 30])
    assert play([job(), job()], stalled, slots=1) == [
        (2, pytest.approx(25)),
        pytest.approx((27, 30)),
    ]


def test_a_prompt_read_elsewhere_stops_no_stream():
    jobs = [job(steps=10), job(3, prefill_s=5, steps=1, prefilled_elsewhere=True)]
    assert play(jobs, slots=2)[0] == (2, 12)


def prompt(tokens, steps, at_s=0.0, **more):
    return Job(at_s, 0.0, 0.0, 0.0, steps, prompt_tokens=tokens, **more)


def serve(jobs, limits, clients=None, **more):
    """A step takes 1 s, 1/8 s more for each token in it, and 1/64 s for each token of context."""
    by_tokens = [1 + tokens / 8 for tokens in range(1000)]
    engines = Engines(limits, StepTimes(by_tokens, by_tokens, 0.0, context_s=1 / 64), **more)
    return play_stage(jobs, clients or Clients(False, len(jobs)), engines)


def token_by_token(jobs, slots, budget, capacity):
    """Chunked prefill, and preemption of the latest request, one step at a time."""
    now_s, waiting, running, first, last = 0.0, list(range(len(jobs))), [], {}, {}
    made, left = [0] * len(jobs), {}

    def held(i):
        return jobs[i].prompt_tokens + made[i] - (i not in left)

    while waiting or running:
        now_s = now_s if running else max(now_s, jobs[waiting[0]].scheduled_s)
        before = len(running)
        while sum(held(i) + (i not in left) for i in running) > capacity and len(running) > 1:
            waiting.insert(0, running.pop())
            left.pop(waiting[0], None)
        decoding = [i for i in running if i not in left]
        room, admits = budget - len(decoding), before == len(running)
        chunks = {i: min(left[i], room) for i in left}
        while admits and waiting and len(running) < slots and sum(chunks.values()) < room:
            size = jobs[i := waiting[0]].prompt_tokens + made[i]
            used = sum(map(held, running)) + len(decoding)
            if jobs[i].scheduled_s > now_s or (running and used + size > capacity):
                break
            running.append(waiting.pop(0))
            left[i], chunks[i] = size, min(size, room - sum(chunks.values()))
        now_s += 1 + (len(decoding) + sum(chunks.values())) / 8 + sum(map(held, decoding)) / 64
        left = {i: left[i] - chunks[i] for i in left if left[i] > chunks[i]}
        for i in [i for i in running if i not in left]:
            made[i] += 1
            first.setdefault(i, now_s)
            if made[i] > jobs[i].decode_steps:
                running.remove(i)
                last[i] = now_s
    return [[times[i] for i in range(len(jobs))] for times in (first, last)]


REQUESTS = st.lists(
    st.tuples(st.integers(0, 200), st.integers(1, 30), st.integers(0, 20)), min_size=1, max_size=10
).map(lambda each: [prompt(tokens, steps, at / 4) for at, tokens, steps in sorted(each)])


@settings(max_examples=300)
@given(REQUESTS, st.integers(1, 5), st.integers(6, 40), st.integers(51, 120))
def test_chunks_and_preemptions_equal_stepping(jobs, slots, budget, capacity):
    served = serve(jobs, Limits(slots, budget, capacity, caches_prefixes=False)).served
    assert [served.first_s, served.last_s] == token_by_token(jobs, slots, budget, capacity)


@given(REQUESTS, st.integers(2, 3))
def test_replicas_in_turn_equal_servers_of_their_own(jobs, count):
    jobs = [replace(one, scheduled_s=one.scheduled_s + n / 128) for n, one in enumerate(jobs)]
    limits = Limits(2, 16, 60)
    together = serve(jobs, limits, count=count, routing="round-robin").served
    for place in range(min(count, len(jobs))):
        assert together.last_s[place::count] == serve(jobs[place::count], limits).served.last_s


def test_a_full_cache_that_none_waits_for_fails_all_that_run():
    jobs = [prompt(20, 30), prompt(20, 30), prompt(20, 30, 1000)]
    served = serve(jobs, Limits(4, kv_tokens=60, fails_when_full=True)).served
    assert (served.failed, served.preemptions) == ([0, 1], 0)
    assert served.last_s[0] == served.last_s[1] < served.last_s[2] - 1000


@given(REQUESTS, st.integers(1, 5), st.integers(6, 40), st.integers(51, 120), st.booleans())
def test_requests_fail_only_where_others_would_wait(jobs, slots, budget, capacity, shared):
    jobs = [replace(one, segments=(("system", one.prompt_tokens // 2),) * shared) for one in jobs]
    failing = serve(jobs, Limits(slots, budget, capacity, fails_when_full=True)).served
    assert all(first <= last for first, last in zip(failing.first_s, failing.last_s, strict=True))
    longest = sorted(one.prompt_tokens + one.decode_steps for one in jobs)[-slots:]
    assert len(failing.failed) != 1 and not (failing.failed and sum(longest) <= capacity)
    if not (failing.failed or shared):
        assert failing.last_s == serve(jobs, Limits(slots, budget)).served.last_s


@given(st.lists(st.integers(0, 50), max_size=8))
def test_equal_passes_take_the_same_of_each_prompt_that_has_any_left(chunks):
    left, small = chunks, 0
    while left := [tokens for tokens in left if tokens]:
        small += min(left) * len(left) * (min(left) * len(left) < 32)
        left = [tokens - min(left) for tokens in left]
    assert in_small_passes(chunks, equal=True) == small
    assert in_small_passes(chunks, equal=False) == sum(chunks) * (sum(chunks) < 32)


def test_a_router_sends_to_the_replica_with_the_fewest_requests():
    jobs = [prompt(8, 100), prompt(8, 0, 1), prompt(8, 0, 10), prompt(8, 0, 20)]
    assert serve(jobs, Limits(4), count=2).engine == [0, 1, 1, 1]


def test_a_shared_prefix_is_prefilled_and_stored_once():
    jobs = [prompt(48, 8, at_s, segments=(("system", 40),)) for at_s in (0, 1, 100)]
    served = serve(jobs, Limits(4, kv_tokens=80)).served
    assert (served.cached_tokens, served.preemptions) == (80, 0)
    assert served.first_s[1] < served.last_s[0]
    assert served.first_s[2] == 100 + 1 + 8 / 8


@pytest.mark.parametrize(("between", "cached"), [(10, 40), (60, 20), (80, 0)])
def test_later_requests_evict_a_prefix_from_its_end(between, cached):
    shared = {"segments": (("system", 40),)}
    jobs = [prompt(41, 0, 0, **shared), prompt(between, 0, 50), prompt(41, 0, 100, **shared)]
    assert serve(jobs, Limits(4, kv_tokens=80)).served.cached_tokens == pytest.approx(cached, abs=1)


@pytest.mark.parametrize(("routing", "cached"), [("prefix", 12), ("round-robin", 0)])
def test_a_later_turn_finds_its_history_only_on_the_same_replica(routing, cached):
    turns = [
        prompt(8, 3, continues=True),
        replace(prompt(20, 0, segments=((0, 12),)), turnaround_s=5),
    ]
    played = serve(turns, Limits(4), count=2, routing=routing)
    assert played.served.cached_tokens == cached
    assert played.scheduled_s[1] == played.served.last_s[0] + 5


def test_an_engine_that_schedules_ahead_takes_a_request_a_step_later():
    jobs = [prompt(1, 50), prompt(1, 0, 10)]
    plain, ahead = (serve(jobs, Limits(4, overlaps=o)).served.first_s[1] for o in (False, True))
    assert 1 < ahead - plain < 1.5


def test_a_closed_loop_sends_nothing_after_its_end():
    played = serve([prompt(8, 0)] * 9, Limits(4), Clients(True, 1, end_s=5))
    assert played.scheduled_s[:3] == [0, 2, 4] and all(map(math.isnan, played.scheduled_s[3:]))


def predicted(jobs, *, overlaps, **times):
    """Every step takes the device 1 s."""
    engine = Engines(Limits(8, overlaps=overlaps), StepTimes([1.0] * 99, [1.0] * 99, 0, **times))
    served = play_stage(jobs, Clients(False, len(jobs)), engine).served
    return served.first_s, served.last_s


def test_a_first_token_waits_while_the_host_launches_the_next_prefill():
    jobs = [job(at_s, 0, prompt_tokens=4) for at_s in (0, 2)]
    assert predicted(jobs, overlaps=False, prefill_floor_s=5)[0] == [5, 10]
    assert predicted(jobs, overlaps=True, prefill_floor_s=5)[0] == [10, 10]
    assert predicted(jobs[:1], overlaps=True, prefill_floor_s=5)[0] == [5]


def test_an_api_server_that_is_slower_than_the_steps_sets_the_pace():
    jobs = [job(0, 0, steps=10, prompt_tokens=1)] * 4
    assert predicted(jobs, overlaps=False, streaming_s=0.1)[1] == [11] * 4
    assert predicted(jobs, overlaps=False, streaming_s=0.5)[1] == [21] * 4


def test_each_stream_delays_a_new_request():
    jobs = [*[job(0, 0, steps=30, prompt_tokens=1)] * 4, job(9.5, 0, prompt_tokens=1)]
    plain, delayed = (predicted(jobs, overlaps=False, quiet_delay_s=s)[0][-1] for s in (0, 0.5))
    assert delayed - plain == 2


@given(REQUESTS, st.integers(1, 5), st.integers(6, 40), st.integers(51, 120), st.booleans())
def test_an_engine_that_reserves_the_answers_never_preempts(jobs, slots, budget, capacity, mixed):
    limits = Limits(slots, budget, capacity, mixed_steps=mixed, reserves_answers=True)
    served = serve(jobs, limits).served
    assert not served.preemptions
    for at_s in served.first_s:
        going = zip(jobs, served.first_s, served.last_s, strict=True)
        held = [one.prompt_tokens + one.decode_steps for one, a, b in going if a <= at_s < b]
        assert sum(held) <= capacity


@pytest.mark.parametrize(("capacity", "together"), [(60, True), (59, False)])
def test_reserved_answers_may_fill_the_cache(capacity, together):
    jobs = [prompt(10, 20), prompt(10, 20, 5)]
    served = serve(jobs, Limits(4, kv_tokens=capacity, reserves_answers=True)).served
    assert (served.first_s[1] < served.last_s[0]) == together


@pytest.mark.parametrize(
    ("use", "together"),
    [(KvUse(), 9), (KvUse(fixed=150), 3), (KvUse(1, 5, 20), 2), (KvUse(0.5), 19)],
)
def test_states_and_windows_set_how_many_requests_the_cache_holds(use, together):
    """With the windows, a request holds 600 during its prefill, and about 200 afterwards."""
    jobs = [prompt(100, 9, number / 64) for number in range(30)]
    served = serve(jobs, Limits(30, 400, 990, use, caches_prefixes=False)).served
    spans = list(zip(served.first_s, served.last_s, strict=True))
    assert max(sum(a <= at_s < b for a, b in spans) for at_s in served.first_s) == together


@given(REQUESTS, st.integers(1, 5), st.integers(6, 40), st.integers(40, 300), st.integers(1, 30))
def test_the_windows_of_preempted_and_ended_requests_are_freed(jobs, slots, budget, size, window):
    limits = Limits(slots, budget, size, KvUse(0.5, 2, window, 3), caches_prefixes=False)
    again = [replace(job, scheduled_s=job.scheduled_s + 8192) for job in jobs]
    last_s = serve(jobs + again, limits).served.last_s
    assert [at_s + 8192 for at_s in last_s[: len(jobs)]] == last_s[len(jobs) :]


def test_a_cache_gives_back_whole_blocks():
    jobs = [prompt(48, 0, at_s, segments=(("system", 40),)) for at_s in (0, 100)]
    assert serve(jobs, Limits(4, block_tokens=16)).served.cached_tokens == 32


def test_late_tokens_come_after_the_next_step_unless_there_is_none():
    engine = Engines(Limits(8, late_tokens=True), StepTimes([1.0] * 99, [1.0] * 99, 0))
    served = play_stage([prompt(4, 2), prompt(4, 5)], Clients(False, 2), engine).served
    assert (served.first_s, served.last_s) == ([2, 2], [4, 6])
