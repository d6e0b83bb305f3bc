import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.signals.series import Intervals
from stallscope.whatif.fitted.step_limit import prefill_pauses_s, tokens_per_step

STEP_S, TOKEN_S = 0.02, 0.003
stalls_s = st.floats(0, 2)


def seen(prompt, limit, before_s, after_s, sent_at, late_s):
    """A prompt comes during a stream's tenth step. That step and the next decode may stall."""
    chunks = np.diff([*range(0, prompt, limit), prompt])
    steps_s = [*[STEP_S] * 9, STEP_S + before_s, *(STEP_S + TOKEN_S * chunks), STEP_S + after_s]
    ends_s = np.cumsum([0, *steps_s, *[STEP_S] * 60])
    sent_s, first_s = ends_s[9] + sent_at * steps_s[9], ends_s[10 + len(chunks)] + late_s
    pauses_s = prefill_pauses_s(Intervals(ends_s[:-1], ends_s[1:]), sent_s, first_s)
    return tokens_per_step([(prompt, pauses_s)], overlaps=False)


@given(st.integers(1, 2048), stalls_s, stalls_s, st.floats(0, 1), st.floats(0, 0.005))
def test_slow_steps_beside_a_prompt_of_one_chunk_show_no_limit(prompt, before_s, after_s, at, late):
    assert seen(prompt, 2048, before_s, after_s, at, late) is None


@given(st.sampled_from([64, 256, 2048]), st.floats(1.5, 12), st.floats(0, 0.2), stalls_s)
def test_the_limit_is_found_from_a_prompt_of_several_chunks(limit, chunks, before_s, after_s):
    assert seen(round(limit * chunks), limit, before_s, after_s, 0.5, 0.001) == limit


@pytest.mark.parametrize(
    ("prompts", "overlaps", "limit"),
    [
        # vLLM on a CPU, with 256 tokens a step.
        ([(691, [564, 606, 485]), (374, [565, 305]), (203, [425])], False, 256),
        # gpt-oss on an H200, with 8,192: the host took 100 ms to launch a step.
        ([(7951, [112, 97]), (7043, [97, 79]), (6323, [115, 42])], True, None),
        ([(8000, [30, *[95] * 7, 77])], True, 1024),
        ([(300, [450, 450]), (900, [2700])], False, None),
    ],
)
def test_pauses_are_chunks_only_if_nothing_else_explains_them(prompts, overlaps, limit):
    prompts = [(tokens, np.array(pauses_ms) / 1000) for tokens, pauses_ms in prompts]
    assert tokens_per_step(prompts, overlaps=overlaps) == limit
