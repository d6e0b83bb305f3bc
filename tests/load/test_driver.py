import asyncio
import time

import pytest

from mock_server import event, usage
from stallscope import InputError, Load, analyse, diagnose
from support import measure, warns


def test_each_stage_sends_its_count_and_keeps_to_its_streams(mock):
    result = measure(mock, concurrency=[1, 3], requests=6, warmup=2, output_tokens=5)
    assert [(s.concurrency, s.requests.ok, s.output_tokens) for s in result.stages] == [
        (1, 6, 30),
        (3, 6, 30),
    ]
    assert len(mock.bodies) == 14
    assert mock.most_in_flight <= 3
    assert result.stages[0].chunk_gap_ms.count == 24
    assert result.stages[0].ttft_ms.p50 >= 1000 * mock.first_s


def test_latency_counts_from_the_scheduled_send(mock):
    mock.first_s = 0.2
    result = measure(mock, rate=100, arrival="constant", concurrency=1, requests=4)
    stage = result.stages[0]
    assert stage.client_wait_ms.max >= 3 * 200 - 30
    assert stage.ttft_ms.max >= stage.client_wait_ms.max + 200
    assert stage.sent_per_s < 6 < stage.offered_per_s
    assert warns(result, "rate was not reached")


def test_an_open_loop_sends_what_is_due_within_the_duration(mock):
    stages = measure(mock, rate=[20, 40], arrival="constant", duration=0.5).stages
    assert [(stage.rate_per_s, stage.requests.ok) for stage in stages] == [(20, 10), (40, 20)]


def test_tpot_leaves_out_the_tokens_of_the_first_chunk(mock):
    def script(_):
        yield event(usage={"completion_tokens": 4})
        time.sleep(0.05)
        yield event(finish="length", usage={"completion_tokens": 6})

    mock.script = script
    stage = measure(mock, requests=1).stages[0]
    assert stage.output_tokens == 6
    assert stage.tpot_ms.mean == pytest.approx(stage.chunk_gap_ms.mean / 2)
    assert stage.user_tokens_per_s.mean == pytest.approx(1000 / stage.tpot_ms.mean)


def test_a_stall_shows_in_the_gaps_and_reasoning_before_the_answer(mock):
    def script(_):
        yield event(delta={"reasoning": "hm"})
        time.sleep(0.5)
        yield event() * 9 + event("", "stop") + usage(10)

    mock.script = script
    stage = measure(mock, requests=1).stages[0]
    assert stage.chunk_gap_ms.max == pytest.approx(stage.first_answer_ms.max - stage.ttft_ms.max)
    assert stage.chunk_gap_ms.p50 < stage.tpot_ms.mean < stage.chunk_gap_ms.max
    assert stage.chunk_gap_ms.too_few_for == ("p90", "p95", "p99")


def test_choices_add_tokens_but_do_not_shorten_the_time_of_each(mock):
    mock.gap_s = 0.02
    stage = measure(mock, requests=1, output_tokens=5, extra_body={"n": 4}).stages[0]
    assert (stage.output_tokens, stage.output_length.asked.mean) == (20, 20)
    assert stage.chunk_gap_ms.count == 16
    assert stage.tpot_ms.mean == pytest.approx(stage.chunk_gap_ms.mean)


def test_short_answers_and_missing_counts_are_pointed_out(mock):
    mock.script = lambda _: [event(), event("x", "stop")]
    result = measure(mock, requests=2, output_tokens=50)
    assert result.stages[0].token_sources == {"chunks": 2}
    assert warns(result, "each chunk is counted as one token")
    assert warns(result, "2 tokens on average, not the 50 requested")


def test_a_conversation_carries_its_history_and_waits_between_turns(mock):
    measure(mock, requests=3, turns=3, think_time=0.2)
    first, _, third = (body["messages"] for body in mock.bodies)
    assert [message["role"] for message in third] == ["user", "assistant"] * 2 + ["user"]
    assert (third[0], third[1]["content"]) == (first[0], "xxx")
    assert mock.times_s[2] - mock.times_s[0] >= 0.4


@pytest.mark.parametrize("arrivals", [{"concurrency": 5}, {"rate": 200}])
def test_several_processes_send_the_same_prompts_as_one(mock, arrivals):
    for workers in (1, 2):
        result = measure(
            mock, **arrivals, requests=21, seed=7, input_tokens="5-20", workers=workers
        )
        assert (result.stages[0].requests.ok, result.stages[0].chunk_gap_ms.count) == (21, 42)
    assert sorted(mock.prompts[:21]) == sorted(mock.prompts[21:])
    assert len(set(mock.prompts)) == 21


def test_each_class_has_its_own_options_and_figures(mock):
    heavy = {"requests": 1, "output_tokens": 2, "extra_body": {"n": 8, "logprobs": 20}}
    result = measure(mock, requests=9, concurrency=2, mix={"chat": {"weight": 3}, "heavy": heavy})
    figures = {
        part.name: (part.requests.ok, part.output_tokens) for part in result.stages[0].classes
    }
    assert figures == {"chat": (8, 24), "heavy": (1, 16)}
    (body,) = [body for body in mock.bodies if "n" in body]
    assert (body["logprobs"], body["top_logprobs"]) == (True, 20)
    assert analyse(result.run, html=False).stages == result.stages


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_server_without_metrics_gets_an_answer(mock, tokens):
    load = Load(requests=4, concurrency=2, output_tokens=tokens)
    diagnosis = diagnose(mock.url, load, html=False)
    total_s = diagnosis.stages[0].e2e_ms.mean * 4 / 1000
    assert sum(line.seconds for line in diagnosis.budget) == pytest.approx(total_s, rel=1e-3)
    assert any("engine metrics" in spot for spot in diagnosis.not_seen)
    assert "prefill-interference" not in [item.cause for item in diagnosis.ruled_out]


def test_the_api_works_inside_a_running_event_loop(mock):
    async def notebook_cell():
        return measure(mock, requests=1)

    assert asyncio.run(notebook_cell()).stages[0].requests.ok == 1


@pytest.mark.parametrize(
    "load",
    [
        {"rate": float("nan")},
        {"concurrency": [1, 0]},
        {"duration": -1},
        {"endpoint": "x"},
        {"requests": 10**9},
        {"input_tokens": "9-3"},
        {"ramp_to": 5},
        {"slo": "ttft=5"},
        {"find_max_rate": True},
    ],
)
def test_a_bad_load_names_its_option(load):
    with pytest.raises(InputError, match=f"--{next(iter(load)).replace('_', '-')}"):
        Load(**load)
