"""One whole deck of the lab on llama.cpp and one on vLLM, diagnosed again."""

import pytest

from stallscope import analyse
from stallscope.lab.scoring.api import score_stored
from stallscope.lab.scoring.card import is_right
from stallscope.lab.scoring.levels import HOST, LAUNCHED, URL
from support import unpack

pytestmark = pytest.mark.xdist_group("deck")

# Its reads took 7% of the engine's time, which is too little for a finding.
KNOWN_MISS = 295
NEED_THE_PROBE = {"blocked-frontend", "large-heap"}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack("lab", tmp_path_factory.mktemp("lab"))


@pytest.fixture(scope="module")
def card(stored):
    return score_stored([stored])


def missed(card, level):
    return [
        case.truth
        for case in card.cases
        if not case.truth.too_weak and not is_right(case.truth, case.answers[level])
    ]


def test_the_injected_cause_comes_first(card):
    assert len(card.cases) == 60
    assert {truth.seed for truth in missed(card, LAUNCHED)} <= {KNOWN_MISS}


def test_without_the_probe_only_its_own_causes_are_lost(card):
    kinds = {truth.kind for truth in missed(card, HOST) if truth.seed != KNOWN_MISS}
    assert kinds <= NEED_THE_PROBE


@pytest.mark.parametrize("level", [URL, HOST, LAUNCHED])
def test_no_level_names_a_cause_that_was_not_injected(card, level):
    for case in card.cases:
        assert set(case.answers[level].found) <= set(case.truth.causes), case.truth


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
        ("llama.cpp-441", "came in heaps", "gzip_types"),
        ("llama.cpp-443", "never had more than 1 request", "maxconn"),
        ("llama.cpp-444", "--concurrency allows", "Raise --concurrency"),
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
