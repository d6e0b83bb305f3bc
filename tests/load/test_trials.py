"""The rounds after a load: what they send, and how little. The mocks test protocol and timing."""

import json
import time
from pathlib import Path

import pytest

from stallscope import Load, diagnose
from stallscope.load import trials
from stallscope.run.reader import read_run
from stallscope.run.tables import Purpose, Request, TrialRound
from stallscope.signals.requests import read_requests
from stallscope.signals.series import Level
from support import stallscope_json

FIELDS = {"top_p": 0.5, "logprobs": 3, "seed": 1, "guided_regex": "a*", "min_p": 0.1}


def slowed_by(mock, is_slow):
    def script(number):
        for piece in mock.answer(mock.bodies[number]["max_tokens"]):
            time.sleep(0.03 if is_slow(mock.bodies[number]) else 0.005)
            yield piece

    mock.script = script
    return mock


def recorded(mock, **load):
    result = diagnose(mock.url, Load(**{"requests": 4, "output_tokens": 6, **load}), html=False)
    return result, read_run(Path(result.run))


@pytest.mark.parametrize("field", ["guided_regex", "top_p", "seed"])
def test_halving_ends_at_the_field_that_takes_the_time(mock, field):
    result, run = recorded(slowed_by(mock, lambda body: field in body), extra_body=FIELDS)
    assert {row.without for row in run.rows(TrialRound)[-4:]} == {"", field}
    assert (result.findings[0].culprit, result.findings[0].gain_source) == (field, "measured")


def test_the_fields_of_a_datasets_bodies_are_left_out_too(mock, tmp_path):
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [], "tool_choice": "none"}
    (file := tmp_path / "bodies.jsonl").write_text(f"{json.dumps(body)}\n" * 6)
    _, run = recorded(mock, dataset=file)
    assert {row.without for row in run.rows(TrialRound)} == {"", "tool_choice tools"}
    assert any("tools" not in sent and "messages" in sent for sent in mock.bodies)


def test_an_adapter_is_tried_against_its_base_and_no_other_model(mock):
    listed = [{"id": "other"}, {"id": "base"}, {"id": "tuned", "parent": "base"}]
    mock.pages["/v1/models"] = json.dumps({"data": listed}).encode()
    mock.models = [one["id"] for one in listed]
    recorded(mock, model="tuned")
    assert {body["model"] for body in mock.bodies} == {"tuned", "base"}


def test_rounds_have_no_more_streams_than_the_load(mock):
    _, run = recorded(slowed_by(mock, lambda body: False), concurrency=2, extra_body=FIELDS)
    sent, _ = read_requests(run)
    tried = sent.where(sent.sent_for(Purpose.TRIAL))
    assert len(tried) >= 4 and Level.of_intervals(tried.sent_s, tried.last_s).levels.max() <= 2


def test_rounds_keep_below_the_loads_rate_and_within_the_budget(mock, monkeypatch):
    monkeypatch.setattr(trials, "BUDGET_S", 1.0)
    _, run = recorded(mock, rate=2, arrival="constant", extra_body=FIELDS)
    assert 1 <= list(run.column(Request, "purpose")).count("trial") <= 3


def test_a_server_that_fails_a_round_gets_no_further_one(mock):
    mock.script = lambda number: mock.answer(3) if number < 5 else iter(())
    _, run = recorded(mock, extra_body=FIELDS)
    assert len(run.rows(TrialRound)) == 1


def test_no_round_is_sent_if_the_user_says_so(mock):
    options = "--requests", 2, "--extra-body", '{"top_p": 0.5}', "--no-trials", "--no-html"
    stallscope_json("diagnose", mock.url, *options)
    assert len(mock.bodies) == 3
