"""The reasoning from two scrapes: on those of the real recordings, and on any numbers."""

import json
import math
from collections import defaultdict

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from stallscope.diagnosis.saved.analysis import judge_saved
from stallscope.engines.prometheus import pooled
from stallscope.run.reader import read_run
from stallscope.run.saved import Page, SavedManifest
from stallscope.run.tables import Metric
from stallscope.signals.pages.buckets import buckets_of
from stallscope.signals.pages.window import open_window
from support import RECORDINGS, causes, unpack, warns

TRUTH = json.loads((RECORDINGS / "truth.json").read_text())
# A recording lacks a page's histogram of prompt lengths, so rare long prompts go unnamed.
NAMED = {
    "h100-0.5b-long-prompts-nonstop",
    "h100-0.5b-small-kv",
    "h200-0.5b-two-slots",
    "h200-8b-long-prompts-nonstop",
    "vllm-cpu-small-kv",
}
BOUNDS = (0.01, 0.05, 0.3, 1, 10, 200, 1000, math.inf)
HISTOGRAMS = ("e2e_s", "ttft_s", "queue_s", "prefill_s", "decode_s", "token_gap_s", "step_tokens")
GAUGES = ("running", "waiting", "deferred", "kv_usage")
FAILURES = ("answers", "failed_answers", "failed_streams", "aborted_streams")
COUNTERS = ("preemptions", "prompt_tokens", "output_tokens", "decode_total_s", *GAUGES, *FAILURES)

amounts = st.just(0.0) | st.floats(1e-6, 0.1) | st.floats(1e-6, 1e5)


def page(values, engine="vllm"):
    return Page(file="page", engine=engine, values=values)


def judged(*pages):
    return judge_saved(SavedManifest(pages=pages), "run")


def histogram(name, values):
    buckets = {f"{name}.le.{bound}": sum(v <= bound for v in values) for bound in BOUNDS}
    return buckets | {f"{name}.sum": sum(values), f"{name}.count": len(values)}


@st.composite
def pages(draw):
    values = draw(st.dictionaries(st.sampled_from(COUNTERS), amounts))
    for name in HISTOGRAMS:
        if (seen := draw(st.lists(amounts, max_size=6))) or draw(st.booleans()):
            values |= histogram(name, seen)
    return page(values)


@pytest.mark.parametrize(
    "name", [name for name in TRUTH if name.startswith(("h100", "h200", "vllm-cpu"))]
)
def test_a_recording_s_first_and_last_scrape_give_its_fault_or_nothing(name, tmp_path):
    scrapes = defaultdict(dict)
    for row in read_run(unpack(name, tmp_path)).rows(Metric):
        scrapes[row.time_ns][row.name] = row.value
    first, *_, last = (values for values in scrapes.values() if "e2e_s.le.+Inf" in values)
    result, cause = judged(page(first), page(last)), TRUTH[name]["cause"]
    assert causes(result) == [cause] or (not result.findings and name not in NAMED)
    assert cause not in [item.cause for item in result.ruled_out]


@given(st.lists(amounts, min_size=1, max_size=30), st.integers(0, 30))
@example([1001.0, 1002.0], 1)
def test_the_sum_of_the_largest_values_lies_within_its_bounds(values, count):
    buckets = buckets_of(open_window([page(histogram("h", values))]), "h")
    low, likely, high = buckets.sum_of_largest(count)
    slack = 1e-9 * sum(values)
    assert low - slack <= sum(sorted(values, reverse=True)[:count]) <= high + slack
    assert low <= likely <= high


@given(st.lists(pages(), min_size=1, max_size=2))
def test_any_pages_give_shares_and_ranges_that_make_sense(given_pages):
    result = judged(*given_pages)
    assert result.verdict and result.assessment != "healthy"
    assert all(0 < line.seconds < math.inf for line in result.budget)
    for found in result.findings:
        assert 0.1 <= found.lost_share <= 1 + 1e-9
        assert found.predicted_speedup_low <= found.predicted_speedup + 1e-9
        assert found.predicted_speedup <= found.predicted_speedup_high


def requests(queue_s, prefill_s, decode_s, gaps_s=(), **others):
    """Constructed: twenty requests alike."""
    times = {"queue_s": queue_s, "prefill_s": prefill_s, "decode_s": decode_s}
    values = histogram("token_gap_s", gaps_s) | others
    for name, seconds in (times | {"e2e_s": sum(times.values())}).items():
        values |= histogram(name, [seconds] * 20)
    return page(values)


def test_a_queue_behind_a_full_cache_is_not_blamed_on_the_slots():
    assert causes(judged(requests(2, 0.1, 1, waiting=5, kv_usage=0.3))) == ["queueing"]
    assert causes(judged(requests(2, 0.1, 1, waiting=5, kv_usage=0.98))) == ["kv-preemption"]


def test_a_queue_behind_prompts_gets_no_advice_to_add_slots():
    assert "--max-num-seqs" in judged(requests(2, 0.1, 1)).findings[0].advice
    assert "--max-num-seqs" not in judged(requests(2, 1, 0.1)).findings[0].advice


def test_a_queue_that_stalls_may_have_caused_is_left_open():
    result = judged(requests(1, 0.1, 1, gaps_s=[0.005] * 400 + [0.9] * 20))
    assert not result.findings
    assert result.not_seen[0].startswith("queueing:")
    assert result.unexplained_share == pytest.approx(20 * 0.895 / 42, rel=0.1)


def shares(result):
    total_s = sum(line.seconds for line in result.budget)
    return {f"{line.phase} {line.state}": line.seconds / total_s for line in result.budget}


def timed(gauges=None, **means_s):
    """Constructed: twenty requests alike, with only these histograms."""
    values = dict(gauges or {})
    for name, seconds in means_s.items():
        values |= histogram(name, [seconds] * 20)
    return page(values, "sglang")


def of_engines(*engines, **whole):
    own = {str(number): one.values for number, one in enumerate(engines)}
    return Page(file="page", engine="vllm", values=pooled(own) | whole, engines=own)


@pytest.mark.parametrize(
    "means_s",
    [
        {"ttft_s": 8},
        {"ttft_s": 8, "queue_s": 0},
        {"ttft_s": 8, "prefill_s": 0},
        {"ttft_s": 8, "queue_s": 0, "prefill_s": 0},
        {"prefill_s": 0, "decode_s": 2},
        {"queue_s": 2},
    ],
    ids=" ".join,
)
def test_time_that_no_series_times_is_unexplained(means_s):
    result = judged(timed(e2e_s=10, **means_s))
    assert result.unexplained_share == pytest.approx(0.8)
    assert warns(result, "timed by no series")


@pytest.mark.parametrize("means_s", [{"ttft_s": 8}, {"prefill_s": 0, "decode_s": 2}], ids=" ".join)
@pytest.mark.parametrize(("waiting", "queue"), [(100, 0.8), (10, 0.2)])
def test_the_gauges_bound_a_queue_that_is_not_timed(means_s, waiting, queue):
    result = judged(timed({"waiting": waiting, "running": 10}, e2e_s=10, **means_s))
    assert shares(result)["queue waiting"] == pytest.approx(queue)
    assert (causes(result), result.assessment) == (["queueing"], "slow")


def test_a_burst_does_not_make_a_queue_of_long_prompts():
    gauges = {"waiting": 50, "running": 8, "prompt_tokens": 20 * 30_000, "output_tokens": 20 * 100}
    result = judged(timed(gauges, e2e_s=10, ttft_s=8))
    assert (causes(result), result.unexplained_share) == ([], pytest.approx(0.8))


def test_deferred_requests_are_a_queue_that_slots_would_not_shorten():
    gauges = {"deferred": 40, "running": 10}
    in_its_queue = requests(8, 0, 2, **gauges)
    beside_it = timed(gauges, e2e_s=10, ttft_s=8, queue_s=0, prefill_s=0)
    for result in (judged(in_its_queue), judged(beside_it)):
        assert shares(result)["queue waiting"] == pytest.approx(0.8)
        assert (result.findings, result.ruled_out, result.assessment) == ((), (), "slow")
        assert "KV transfer" in result.verdict


def test_health_checks_do_not_water_the_queue_down():
    checked = timed(e2e_s=10, ttft_s=8).values | histogram("queue_s", [8] * 20 + [0] * 200)
    assert shares(judged(page(checked)))["queue waiting"] == pytest.approx(0.8)


def test_decode_is_not_all_work_if_requests_were_preempted_and_no_gap_is_timed():
    assert "decode computing" not in shares(judged(requests(0, 1, 9, preemptions=30)))


def test_a_queue_that_has_only_begun_is_not_ruled_out():
    result = judged(requests(0, 1, 9, waiting=50, running=8))
    assert not result.ruled_out and warns(result, "do not hold their wait yet")


def test_one_engine_s_full_cache_is_not_blamed_for_another_s_queue():
    queued, full = requests(6, 0, 2, waiting=5, kv_usage=0.45), requests(0, 0, 2, kv_usage=0.95)
    result = judged(of_engines(queued, full))
    (found,) = result.findings
    assert (found.cause, found.replica, found.lost_share) == ("queueing", "engine 0", 0.6)
    assert [(r.causes, r.kv_usage) for r in result.replicas] == [(("queueing",), 0.45), ((), 0.95)]
    assert not result.ruled_out


def test_nor_where_only_the_whole_server_times_its_requests():
    queued = timed({"waiting": 5, "kv_usage": 0.45}, queue_s=6)
    full = timed({"kv_usage": 0.95, "preemptions": 30}, queue_s=0)
    whole = histogram("e2e_s", [5] * 40) | histogram("ttft_s", [3] * 40)
    result = judged(of_engines(queued, full, **whole))
    assert [(found.cause, found.lost_share) for found in result.findings] == [("queueing", 0.6)]


@given(st.lists(pages(), min_size=2, max_size=3))
def test_any_engines_give_shares_and_ranges_that_make_sense(engines):
    result = judged(of_engines(*engines))
    assert all(0 < line.seconds < math.inf for line in result.budget)
    for found in result.findings:
        assert 0 < found.lost_share <= 1 + 1e-9
        assert found.predicted_speedup_low - 1e-9 <= found.predicted_speedup
        assert found.predicted_speedup <= found.predicted_speedup_high + 1e-9


def test_a_busier_replica_is_told_by_its_buckets():
    quiet = page(histogram("e2e_s", [0.2, 0.02]))
    busy = page(histogram("e2e_s", [0.02] * 5 + [5] * 50))
    assert judged(quiet, busy).budget == judged(busy).budget


@pytest.mark.parametrize(
    ("counts", "assessment"),
    [
        ({"failed_answers": 10}, "failing"),
        ({"failed_streams": 10}, "failing"),
        ({"failed_answers": 1}, "unknown"),
        ({"aborted_streams": 10}, "unknown"),
        ({"aborted_streams": 100}, "failing"),
        ({"refused_answers": 480}, "failing"),
    ],
)
def test_failures_come_first_though_their_series_appear_late(counts, assessment):
    result = judged(page({"answers": 1}), page({"answers": 501} | counts))
    assert result.verdict.startswith(f"{max(counts.values())} of 500 requests failed")
    assert result.assessment == assessment
