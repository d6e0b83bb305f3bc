"""The reasoning from two scrapes: on those of the real recordings, and on any numbers."""

import json
import math
from collections import defaultdict

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from stallscope.analysis.saved.buckets import buckets_of
from stallscope.analysis.saved.window import open_window
from stallscope.causes.saved.verdict import judge_saved
from stallscope.run.reader import read_run
from stallscope.run.saved import Page, SavedManifest
from stallscope.run.tables import Metric
from support import RECORDINGS, causes, unpack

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
COUNTERS = ("preemptions", "prompt_tokens", "running", "waiting", "kv_usage", "decode_total_s")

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
    assert result.verdict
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
