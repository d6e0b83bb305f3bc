"""Reading logprobs, and holding two servers' against each other."""

import json

from hypothesis import given
from hypothesis import strategies as st

from stallscope.comparison.agreement import agreement
from stallscope.experiments.answers import read_positions
from stallscope.run.experiment import Answer, Position

LIKELIEST = st.dictionaries(st.text(max_size=3), st.floats(-20, 0), min_size=1, max_size=5)


def reply(logprobs):
    return json.dumps({"choices": [{"logprobs": logprobs}]}).encode()


@given(st.lists(LIKELIEST, max_size=5))
def test_both_forms_read_alike(places):
    tokens = [next(iter(place)) for place in places]
    content = [
        {"token": token, "top_logprobs": [{"token": t, "logprob": p} for t, p in place.items()]}
        for token, place in zip(tokens, places, strict=True)
    ]
    positions = read_positions(reply({"content": content}))
    assert positions == read_positions(reply({"tokens": tokens, "top_logprobs": places}))
    assert [len(position.likeliest) for position in positions] == list(map(len, places))


@given(st.binary(max_size=30))
def test_anything_else_has_no_logprobs(body):
    assert read_positions(body) == ()


def answers(prefill=0.0, decode=0.0, batch=0.0, first=1):
    def answer(batched, shifts):
        tokens = (first, 1)
        positions = (
            Position(t, {1: -1 - s, 2: -2 - s}) for t, s in zip(tokens, shifts, strict=True)
        )
        return Answer(0, batched, tuple(positions))

    return [answer(False, (prefill, decode)), answer(True, (batch, batch))]


def test_each_part_is_checked_by_itself():
    for part in ("prefill", "decode", "batch"):
        found = agreement([answers()], answers(**{part: 0.5}))
        assert (found.status, found.reason.split(",")[0]) == ("wrong", f"in {part}")


def test_the_limit_follows_the_baselines_own_noise():
    assert agreement([answers(), answers(decode=0.3)], answers(decode=0.5)).status == "passed"


def test_many_places_hold_a_variant_closer_to_the_noise_than_few():
    def start(shift, places):
        return [Answer(0, True, (Position(1, {1: -1 - shift}),) * places)]

    for places, shift, status in ((4, 0.2, "passed"), (50, 0.2, "wrong"), (50, 0.15, "passed")):
        assert (
            agreement([start(0, places), start(0.1, places)], start(shift, places)).status == status
        )


def test_nothing_after_a_tie_counts():
    found = agreement([answers()], answers(decode=5, first=2))
    assert found.status == "passed"
    assert "decode could not be compared" in found.reason


def test_no_number_is_wrong_and_a_refusal_is_unchecked():
    assert agreement([answers()], [Answer(0, False, (Position(1, {1: None}),))]).status == "wrong"
    assert agreement([answers()], [Answer(0, False)]).status == "unchecked"
