"""Why B is slower, on real recordings. The rules were developed on these."""

import subprocess
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope import compare
from stallscope.comparison.explanation.moves import subtract
from stallscope.comparison.parts import Parts, Work
from stallscope.timeline.state import State
from support import COMMAND, unpack

pytestmark = pytest.mark.xdist_group("explanation")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folders = (unpack(n, tmp_path_factory.mktemp(n)) for n in ("lab-random", "lab-random-gpu"))
    found = {case.name: case / "run" for folder in folders for case in folder.iterdir()}
    names = ("0.5b-healthy", "0.5b-neighbours")
    return found | {n: unpack(f"h100-{n}", tmp_path_factory.mktemp("h100")) for n in names}


def test_a_setting_is_tied_to_the_term_that_it_moves(tmp_path):
    pair = unpack("pair-llama", tmp_path)
    result = compare(pair / "plain", pair / "bf16-keys")
    first = result.explanation[0]
    assert (first.phase, first.cause) == ("prefill", "slow-backend")
    assert first.difference == "setting.cache_type_k" and len(result.differences) > 5
    assert "setting.cache_type_k went from unset to bf16" in result.summary
    assert abs(result.unexplained_share) < 0.05


def test_longer_prompts_are_told_from_a_slower_server(runs):
    result = compare(runs["llama.cpp-5001"], runs["llama.cpp-5093"])
    (longer,) = (term for term in result.explanation if term.term == "prompt-tokens")
    assert (longer.is_more_work, longer.difference) == (True, "real.prompt_tokens")


def test_a_plugin_is_not_blamed_on_the_only_flag_that_differs(runs):
    result = compare(runs["vllm-gpu-7020"], runs["d-0"])
    first = result.explanation[0]
    assert (first.term, first.cause, first.difference) == ("rwzalzx", "host-work", None)
    assert "setting.performance_mode" in [one.name for one in result.differences]
    assert first.share > 0.6


def test_a_faster_b_has_the_same_explanation(runs):
    pair = runs["0.5b-healthy"], runs["0.5b-neighbours"]
    slower, faster = (compare(*sides).explanation[0] for sides in (pair, pair[::-1]))
    assert slower.cause == faster.cause == "cpu-contention"
    assert slower.b_ms > slower.a_ms and faster.b_ms < faster.a_ms and faster.share > 0.5


def test_a_change_within_the_noise_is_not_explained(runs):
    assert compare(runs["d-0"], runs["d-0"]).explanation == ()


def test_a_closed_pipe_leaves_the_exit_status_alone(runs):
    command = [*COMMAND, "compare", runs["d-0"], runs["d-0"], "--fail-on", "slower"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


amounts = st.floats(0.01, 100)
terms = st.sampled_from(["step", "device", "matmul", "attention", "inputs"])
works = st.builds(Work, st.dictionaries(terms, amounts, min_size=1), amounts, amounts, amounts)
states = st.dictionaries(st.sampled_from([State.GC, State.TRANSIT]), amounts)


@st.composite
def parts(draw):
    work, states_ms = draw(st.just(()) | st.tuples(works, works)), draw(states)
    work_ms = sum((one.queued + one.running) * one.each_ms for one in work)
    return Parts(work_ms + sum(states_ms.values()), states_ms, work, None)


@given(parts(), parts())
def test_the_moves_add_up_to_the_change(a, b):
    moves = subtract(a, b)
    assert sum(move.a_ms for move in moves) == pytest.approx(a.request_ms, abs=1e-6)
    assert sum(move.b_ms for move in moves) == pytest.approx(b.request_ms, abs=1e-6)


def test_longer_prompts_are_more_work_and_no_slower_server():
    decode, prefill = Work({"step": 5}, 0, 100, 1), Work({"step": 40}, 0, 1, 200)
    a = Parts(540, {}, (decode, prefill), None)
    b = replace(a, request_ms=600, work=(decode, Work({"step": 100}, 0, 1, 600)))
    moved = {move.term: move.change_ms for move in subtract(a, b) if abs(move.change_ms) > 1e-9}
    assert moved == {"prompt-tokens": pytest.approx(60)}
