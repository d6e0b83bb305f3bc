"""Cases of the random lab, diagnosed again. The rules were developed on these."""

import pytest

from stallscope import InputError, analyse
from stallscope.lab.random.api import run_random_lab
from stallscope.lab.scoring.api import score_stored
from stallscope.lab.scoring.card import Answer, is_right
from stallscope.lab.scoring.levels import HOST, LAUNCHED, URL
from stallscope.lab.scoring.truth import Truth
from support import cases_in, unpack

pytestmark = pytest.mark.xdist_group("random")

# The first finding with the host alone, and when launched.
FOUND = {
    "llama.cpp-5001": (None, None),
    "llama.cpp-5015": ("small-prefill-chunks", "small-prefill-chunks"),
    "llama.cpp-5033": ("slow-backend", "slow-backend"),
    "llama.cpp-5093": ("slow-backend", "slow-backend"),
    "llama.cpp-5101": ("small-prefill-chunks", "small-prefill-chunks"),
    "vllm-cpu-5007": ("slow-steps", "host-work"),
    # Healthy servers whose prefills are short, and so slow for their size.
    "llama.cpp-1010": (None, None),
    "llama.cpp-1018": (None, None),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack("lab-random", tmp_path_factory.mktemp("random"))


def test_no_case_is_left_out():
    assert cases_in("lab-random") == sorted(FOUND)


@pytest.mark.parametrize("name", FOUND)
def test_the_first_finding_names_the_culprit(stored, name):
    (case,) = score_stored([stored / name]).cases
    first = [(*case.answers[level].found, None)[0] for level in (URL, HOST, LAUNCHED)]
    assert first == [None, *FOUND[name]]
    assert is_right(case.truth, case.answers[LAUNCHED])
    if case.truth.culprits:
        assert all(answer.assessment != "healthy" for answer in case.answers.values())
        gain = case.answers[LAUNCHED].predicted_speedup
        assert gain == pytest.approx(case.truth.gain, rel=0.25)


def test_a_plugins_time_is_a_term_that_no_healthy_step_has(stored):
    diagnosis = analyse(stored / "vllm-cpu-5007/run", html=False)
    decode = [one for one in diagnosis.step_costs if one.phase == "decode"]
    assert (decode[0].term, decode[0].expected_ms, decode[0].floor_ms) == ("iarpwjt", 0, 0)
    tpot_ms = diagnosis.stages[0].tpot_ms.mean
    assert sum(one.ms for one in decode) == pytest.approx(tpot_ms, rel=0.05)


def test_a_healthy_verdict_gives_the_figures(stored):
    diagnosis = analyse(stored / "llama.cpp-5001/run", html=False)
    assert diagnosis.assessment == "healthy"
    assert "that this model should take here" in diagnosis.verdict


def test_naming_a_bystander_too_is_a_miss():
    truth = Truth("llama.cpp", 0, "random-option", "", (), 2, culprits=("-a",), bystanders=("-b",))
    named = [("-a",), ("-a", "-b"), ("-b",), ()]
    assert [is_right(truth, Answer(("x",), names=n)) for n in named] == [True, False, False, False]


@pytest.mark.parametrize(
    ("options", "message"), [({"only": ["function"]}, "--only"), ({"decoys": 2}, "--decoys")]
)
def test_a_bad_choice_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run_random_lab("llama.cpp", "0", tmp_path, **options)
