"""One lab case of each kind, on llama.cpp and on vLLM, diagnosed again."""

import pytest

from misses import assert_gains, lab_gains
from stallscope import analyse
from stallscope.lab.scoring.api import score_stored
from stallscope.lab.scoring.levels import HOST, LAUNCHED, URL
from support import cases_in, unpack

pytestmark = pytest.mark.xdist_group("deck")

# Its reads took 7% of the engine's time, which is too little for a finding.
MISSED_SEED = 295
NEED_THE_PROBE = {"frontend-bound", "gc-pause"}
NEED_THE_HOST = {
    "cpu-contention",
    "cpu-quota",
    "page-faults",
    "process-paused",
    "storage-latency",
    "thread-oversubscription",
}
UNSEEN = {LAUNCHED: set(), HOST: NEED_THE_PROBE, URL: NEED_THE_PROBE | NEED_THE_HOST}
_AT_ANY_LEVEL = {301: 1.223, 442: 2.534, 450: 1.242}
_WITH_THE_HOST = {292: 1.223, 315: 0.783, 438: 1.271, 440: 0.686, 462: 1.270, 463: 0.773}
MISSED_GAINS = {
    URL: _AT_ANY_LEVEL,
    HOST: _AT_ANY_LEVEL | _WITH_THE_HOST,
    LAUNCHED: _AT_ANY_LEVEL | _WITH_THE_HOST,
}
MISSED_INTERVALS = {
    LAUNCHED: {438, 444},
    HOST: {438, 444},
    URL: {444},
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack("lab", tmp_path_factory.mktemp("lab"))


@pytest.fixture(scope="module")
def card(stored):
    return score_stored([stored])


@pytest.mark.parametrize("level", UNSEEN)
def test_each_level_names_the_injected_causes_that_it_can_see_and_no_other(card, level):
    assert len(card.cases) == len(cases_in("lab")) == 60
    for case in card.cases:
        visible = set() if case.truth.seed == MISSED_SEED else set(case.truth.causes)
        assert set(case.answers[level].found) == visible - UNSEEN[level], case.truth


@pytest.mark.parametrize("level", UNSEEN)
def test_the_predicted_gains_are_near_the_measured_ones(card, level):
    assert_gains(lab_gains(card, level), within=0.2, misses=MISSED_GAINS[level])
    outside = {one.truth.seed for one in card.cases if one.answers[level].interval_holds is False}
    assert outside == MISSED_INTERVALS[level]


def test_a_fix_that_only_starts_requests_sooner_is_shown_as_that_trade_off(card, stored):
    """Where a batch costs as much as its requests, the wait moves into the stream."""
    truths = [case.truth for case in card.cases if case.truth.gain and not case.truth.too_weak]
    traded = {truth.seed: truth for truth in truths if truth.measured_speedup < 1.15}
    gains = {}
    for seed, truth in traded.items():
        (finding,) = analyse(stored / f"{truth.engine}-{seed}" / "run", html=False).findings
        assert finding.predicted_speedup < 1.15 < finding.predicted_ttft_speedup, truth
        gains[seed] = (finding.predicted_ttft_speedup, truth.measured_ttft_speedup)
    assert_gains(gains, within=0.2, misses={442: 2.534, 444: 1.369})
    assert gains[445] == pytest.approx((2.39, 2.54), rel=0.02)


@pytest.mark.parametrize("level", [HOST, LAUNCHED])
def test_pairs_are_told_apart_and_gains_are_near_the_measured_ones(card, level):
    score = card.scores[level]
    assert score.both_of_pair.count == score.both_of_pair.of == 8
    assert score.median_prediction_error <= 0.1


def test_requests_that_reach_a_stopped_server_count_without_the_probe(card):
    (case,) = [case for case in card.cases if case.truth.seed == 293]
    assert case.answers[HOST].predicted_speedup == pytest.approx(case.truth.gain, rel=0.1)


@pytest.mark.parametrize(
    ("case", "evidence", "advice"),
    [
        ("llama.cpp-436", "stopped by a signal", "SIGSTOP"),
        ("llama.cpp-437", "in a frozen cgroup", "cgroup.freeze"),
        ("llama.cpp-438", "8 working threads share 1 CPU", "--threads"),
        ("llama.cpp-439", "No limit was hit", "--mlock"),
        ("llama.cpp-440", "its limit of 112 MB", "memory.max"),
        ("llama.cpp-441", "came in bursts", "gzip_types"),
        ("llama.cpp-443", "never had more than 1 request", "maxconn"),
        ("llama.cpp-444", "--concurrency allows", "Raise --concurrency"),
        ("llama.cpp-445", "runs 1 request at a time", "each stream will then be slower"),
        ("llama.cpp-447", "stop matching after 55 characters", "character 56"),
        ("llama.cpp-448", "began with 216 tokens", "cache_prompt"),
        ("llama.cpp-449", "stopped matching after 4", "--cache-ram"),
        ("llama.cpp-450", "6% of 136 drafted tokens", "--spec-draft-n-max"),
        ("vllm-cpu-294", "table.bin: 1% of its 537 MB", "MADV_WILLNEED"),
    ],
)
def test_a_finding_says_what_happened_and_what_to_change(stored, case, evidence, advice):
    best = analyse(stored / case / "run", html=False).findings[0]
    assert evidence in best.evidence
    assert advice in best.advice
