"""Drawing cases, and the arithmetic of the scorecard."""

import sys
import time
from pathlib import Path
from threading import Event

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope import InputError
from stallscope.lab.cases.catalogue import draw_case, kind_rotation
from stallscope.lab.cases.setup import ENGINES
from stallscope.lab.scoring.api import choose_cases, run_lab
from stallscope.lab.scoring.card import Answer, Rate, ScoredCase, build_scorecard
from stallscope.lab.scoring.truth import Truth
from stallscope.lab.timing import Timing, switched


@given(st.sampled_from(ENGINES), st.integers(0, 10**9))
def test_a_seed_decides_a_case(engine, seed):
    case, again = draw_case(engine, seed), draw_case(engine, seed)
    faulty, fixed = case.variants.faulty, case.variants.fixed
    assert (case.variants.how, faulty.load) == (again.variants.how, again.variants.faulty.load)
    assert (
        len(set(case.causes))
        == len(case.causes)
        == (2 if case.name == "pair" else bool(case.causes))
    )
    for same in ("requests", "input_tokens", "output_tokens", "rate", "seed"):
        assert getattr(faulty.load, same) == getattr(fixed.load, same)
    assert faulty != fixed or not case.causes


@pytest.mark.parametrize("engine", ENGINES)
def test_a_kind_differs_from_one_rotation_to_the_next(engine):
    size = len(kind_rotation(engine))
    cases = [draw_case(engine, seed) for seed in range(0, 10 * size, size)]
    assert {case.name for case in cases} == {"neighbours"}
    assert len({case.variants.how for case in cases}) == 10


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 3)), min_size=1, max_size=3))
def test_seeds_are_lists_of_ranges(ranges):
    text = " , ".join(f"{low}-{low + more}" if more else str(low) for low, more in ranges)
    wanted = {seed for low, more in ranges for seed in range(low, low + more + 1)}
    assert sorted(case.seed for case in choose_cases("llama.cpp", text, ())) == sorted(wanted)


@pytest.mark.parametrize(
    ("engine", "seeds", "only", "message"),
    [
        ("tgi", None, (), "--engine"),
        ("llama.cpp", "a-b", (), "--seeds"),
        ("llama.cpp", "9-1", (), "must rise"),
        ("llama.cpp", "0-999999999", (), "at most"),
        ("llama.cpp", None, ["small-kv"], "has no kind"),
        ("llama.cpp", "0", ["quota"], "none of those"),
    ],
)
def test_a_bad_choice_is_refused(engine, seeds, only, message):
    with pytest.raises(InputError, match=message):
        choose_cases(engine, seeds, only)


def test_a_fault_is_switched_off_whatever_happens():
    states = []
    with pytest.raises(ZeroDivisionError), switched(states.append, Timing(0.0, 60.0)):
        while True not in states:
            time.sleep(0.01)
        raise ZeroDivisionError
    assert states == [False, True, False]


def scored(causes, found, measured=2.0, predicted=None):
    truth = Truth("e", 0, "k", "", causes, measured if causes else None)
    return ScoredCase(truth, {"host": Answer(found, predicted)})


def test_the_card_counts_each_outcome():
    card = build_scorecard(
        [
            scored(("a",), ("a",), predicted=2.2),
            scored(("a",), ("a", "c"), predicted=1.0),
            scored(("a",), ("b", "a"), predicted=2.4),
            scored(("a",), ()),
            scored(("a",), (), measured=1.05),
            scored(("a", "b"), ("b", "a")),
            scored(("a", "b"), ("a",)),
            scored((), ()),
            scored((), ("a",)),
        ]
    )
    score = card.scores["host"]
    assert card.too_weak == 1
    assert (score.right_first, score.wrong_first) == (Rate(4, 6), Rate(1, 6))
    assert score.silent == score.extra == Rate(1, 6)
    assert score.both_of_pair == score.false_alarms == Rate(1, 2)
    assert score.median_prediction_error == pytest.approx(0.2)
    assert score.confusion == {"a": {"a": 2, "b": 1, "none": 1}, "none": {"none": 1, "a": 1}}


def test_a_timed_fault_waits_for_the_load():
    states, began = [], Event()
    with switched(states.append, Timing(0.0, 60.0), began):
        time.sleep(0.05)
        assert states == [False]
        began.set()
        while True not in states:
            time.sleep(0.01)


@pytest.mark.parametrize("with_folder", [False, True])
def test_a_gpu_needs_its_models_before_anything_starts(tmp_path, with_folder):
    cases, models = choose_cases("vllm-gpu", "0", ()), tmp_path if with_folder else None
    with pytest.raises(InputError, match="--models must name"):
        run_lab(cases, tmp_path / "out", vllm=Path(sys.executable), models=models)
