"""A server that refuses a field which we add for the measurement's sake."""

import pytest

from mock_server import event, usage
from stallscope import InputError, Load, diagnose, predict
from support import measure, warns


def accepted(mock):
    return [body for body in mock.bodies if not mock.refusal(body) and body["max_tokens"] > 1]


@pytest.mark.parametrize("status", [400, 422])
@pytest.mark.parametrize(
    ("owner", "field"),
    [
        ("vllm", "cache_salt"),
        ("vllm", "ignore_eos"),
        ("sglang", "rid"),
        ("llamacpp", "timings_per_token"),
        (None, "stream_options"),
        (None, "temperature"),
    ],
)
def test_only_the_refused_field_is_left_out_and_its_cost_is_said(mock, owner, field, status):
    mock.owner = owner
    measure(mock, requests=1)
    usual = set(mock.bodies.pop())
    mock.refusal = lambda body: field in body and status
    result = measure(mock, requests=6, concurrency=3)
    counts = result.stages[0].requests
    assert (counts.ok, counts.failed, result.error) == (6, 0, None)
    assert [set(body) for body in accepted(mock)] == [usual - {field}] * 6
    (warning,) = (line for line in result.warnings if "refused" in line)
    assert f"optional field {field}, so it was left out: " in warning


def test_a_member_of_the_stream_options_goes_alone(mock):
    mock.owner = "vllm"
    mock.refusal = lambda body: len(body.get("stream_options", ())) > 1 and 400
    result = diagnose(mock.url, Load(requests=2, output_tokens=3), html=False)
    assert accepted(mock)[-1]["stream_options"] == {"include_usage": True}
    assert warns(result, "continuous_usage_stats") and result.assessment != "failing"


def test_each_worker_finds_it(mock):
    mock.refusal = lambda body: "temperature" in body and 400
    result = measure(mock, requests=4, concurrency=2, workers=2)
    assert (result.stages[0].requests.ok, result.stages[0].requests.failed) == (4, 0)


def test_without_a_salt_the_prompts_still_stay_out_of_the_cache(mock):
    mock.owner, mock.refusal = "vllm", lambda body: "cache_salt" in body and 400
    for _ in range(2):
        measure(mock, requests=2, seed=1, cache="cold")
    assert len({body["messages"][0]["content"][:20] for body in accepted(mock)}) == 4


def test_a_release_that_would_ignore_the_salt_is_not_sent_one(mock):
    mock.owner, mock.pages = "vllm", {"/version": b'{"version": "0.8.5.post1"}'}
    for _ in range(2):
        measure(mock, requests=1, seed=1)
    assert not any("cache_salt" in body for body in mock.bodies)
    assert mock.prompts[0][:20] != mock.prompts[1][:20]


def test_the_users_own_field_is_never_left_out(mock):
    mock.refusal = lambda body: "temperature" in body and 400
    result = measure(mock, requests=2, extra_body={"temperature": 0.5})
    assert result.error and all(body["temperature"] == 0.5 for body in mock.bodies)


def test_a_refusal_for_another_reason_stays_a_failure(mock):
    mock.refusal = lambda body: body["max_tokens"] > 1 and 400
    result = measure(mock, requests=3)
    assert result.stages[0].requests.failures == {"http-error": 3}
    assert len(mock.bodies) == 3 + 1 and not warns(result, "refused")


def test_a_reasoning_model_gets_the_new_name_of_the_length_and_no_temperature(mock):
    mock.refusal = lambda body: bool(body.keys() & {"max_tokens", "temperature"}) and 400
    result = measure(mock, requests=3, concurrency=2)
    assert (result.stages[0].requests.ok, result.stages[0].requests.failed) == (3, 0)
    assert mock.bodies[-1]["max_completion_tokens"] == 3 and "stream_options" in mock.bodies[-1]
    assert warns(result, "max_completion_tokens was sent") and warns(result, "field temperature")


def test_an_old_server_that_knows_only_the_old_name_keeps_it(mock):
    mock.refusal = lambda body: (
        bool(body.keys() & {"max_completion_tokens", "stream_options"}) and 400
    )
    assert measure(mock, requests=2).stages[0].requests.ok == 2


def test_a_check_of_fields_that_is_turned_away_is_made_again(mock):
    mock.refusal = lambda body: 429 if len(mock.bodies) == 2 else "temperature" in body and 400
    assert measure(mock, requests=2).stages[0].requests.ok == 2


@pytest.mark.parametrize("visible", [0, 3])
def test_hidden_reasoning_counts_as_output_and_not_in_tpot(mock, visible):
    counts = usage(90 + visible, completion_tokens_details={"reasoning_tokens": 90})
    mock.script = lambda _: [*list(mock.answer(visible))[:-2], event("", "length"), counts]
    result = diagnose(mock.url, Load(requests=1, slo="ttft=1ms"), html=False)
    (stage,) = result.stages
    assert (stage.requests.ok, stage.output_tokens) == (1, 90 + visible)
    assert stage.ttft_ms.count == bool(visible) and not result.slo.met
    assert stage.tpot_ms.mean == pytest.approx(stage.chunk_gap_ms.mean, abs=1e-3)
    assert warns(result, "reasoning that was not sent") and not result.findings
    with pytest.raises(InputError, match="no steps to fit"):
        predict(result.run)
