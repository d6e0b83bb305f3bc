"""A real proof on an H100, from eager mode and a small KV cache, judged again."""

import shutil

import pytest

from stallscope import analyse, compare
from support import causes, unpack


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return unpack("proof-h100", tmp_path_factory.mktemp("proof")) / "first"


@pytest.mark.parametrize(
    ("step", "evidence"),
    [
        ("1-launch-bound", "cuda_graphs full_and_piecewise"),
        ("2-kv-preemption", "508 in the baseline"),
    ],
)
def test_each_step_took_effect_kept_the_answers_and_gained_as_predicted(first, step, evidence):
    result = analyse(first / "proof" / step, html=False)
    _, changed = result.variants
    assert (result.outcome, result.winner, result.complete) == ("confirmed", changed.name, True)
    assert changed.correctness.status == "passed"
    assert evidence in changed.checks[0].evidence


def test_nothing_is_left_after_the_last_step(first):
    (last,) = first.glob("proof/2-*/1-*/load/1")
    assert causes(analyse(last, html=False)) == []
    assert compare(first, last).budget[0].state == "launching"


def test_without_its_file_a_proof_is_judged_from_its_trials(first):
    result = analyse(first, html=False)
    proof, (last,) = result.proof, first.glob("proof/2-*/1-*/load/1")
    assert [(step.cause, step.kept) for step in proof.steps] == [
        ("launch-bound", True),
        ("kv-preemption", True),
    ]
    assert (proof.comparison.a, proof.comparison.b) == ((str(first),), (str(last),))
    assert (proof.command, proof.ending, proof.after.run) == ("", "not-stored", str(last))
    assert result.findings[0].measured_speedup == proof.steps[0].measured.speedup


def test_a_step_that_was_cut_off_is_left_out(first, tmp_path):
    killed = shutil.copytree(first, tmp_path / "killed")
    next(killed.glob("proof/2-*/1-*/trial-1.json")).unlink()
    proof = analyse(killed, html=False).proof
    assert [step.cause for step in proof.steps] == ["launch-bound"]
    assert causes(proof.after) == ["kv-preemption"]
