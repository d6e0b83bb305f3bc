"""Cases of the lab on an H100, diagnosed again."""

import pytest

from misses import assert_gains, lab_gains
from stallscope import analyse
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.lab.scoring.api import score_stored
from stallscope.lab.scoring.levels import HOST, LAUNCHED, URL, at_each_level
from stallscope.run.reader import read_run
from support import unpack

MISSED_GAINS = {
    LAUNCHED: {85: 0.718, 88: 0.785},
    HOST: {78: 0.790, 81: 0.786, 83: 1.341, 88: 0.335, 119: 1.364},
    URL: {78: 0.790, 81: 0.786, 83: 1.418, 88: 0.335, 119: 1.423},
}
MISSED_INTERVALS = {
    LAUNCHED: {83},
    HOST: {88},
    URL: {88},
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack("lab-gpu", tmp_path_factory.mktemp("lab"))


@pytest.fixture(scope="module")
def card(stored):
    return score_stored([stored])


@pytest.mark.parametrize(
    ("level", "unseen"),
    [
        (LAUNCHED, set()),
        (HOST, {"drafts"}),
        (URL, {"drafts", "frozen", "cold-table", "disk-in-step", "shared-gpu", "eager"}),
    ],
)
def test_each_level_names_the_injected_cause_alone_or_none(card, level, unseen):
    assert len(card.cases) == 14
    for case in card.cases:
        expected = () if case.truth.kind in unseen else case.truth.causes
        assert case.answers[level].found == expected, case.truth


@pytest.mark.parametrize("level", MISSED_GAINS)
def test_the_predicted_gains_are_near_the_measured_ones(card, level):
    assert_gains(lab_gains(card, level), within=0.2, misses=MISSED_GAINS[level])
    outside = {one.truth.seed for one in card.cases if one.answers[level].interval_holds is False}
    assert outside == MISSED_INTERVALS[level]


def test_drafts_that_cannot_be_weighed_are_not_ruled_out(stored):
    run = at_each_level(read_run(stored / "vllm-gpu-85" / "run"))[HOST]
    diagnosis = Analysis(run, "").diagnose()
    assert "speculation-loss" not in {item.cause for item in diagnosis.ruled_out}
    assert any("drafts tokens" in warning for warning in diagnosis.warnings)


@pytest.mark.parametrize(
    ("seed", "evidence"), [(73, "in a frozen cgroup"), (74, "table.bin"), (85, "100% of 2,088")]
)
def test_a_finding_says_what_happened(stored, seed, evidence):
    run = stored / f"vllm-gpu-{seed}" / "run"
    assert evidence in analyse(run, html=False).findings[0].evidence


def test_the_url_alone_shows_how_many_choices_the_others_ask_for(stored):
    run = at_each_level(read_run(stored / "vllm-gpu-88" / "run"))[URL]
    assert "n=11 on average" in Analysis(run, "").diagnose().findings[0].evidence
