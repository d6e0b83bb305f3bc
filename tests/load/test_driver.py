import asyncio
import itertools
import time

import numpy as np
import pytest

from mock_server import event
from stallscope import InputError, Load, bench, diagnose
from stallscope.load.arrivals import arrival_offsets_s


def run(mock, **load):
    return bench(mock.url, Load(**{"output_tokens": 5, **load}), html=False)


def test_each_stage_sends_its_count_and_keeps_to_its_streams(mock):
    result = run(mock, concurrency=[1, 3], requests=6, warmup=2)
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
    result = run(mock, rate=100, arrival="constant", concurrency=1, requests=4)
    stage = result.stages[0]
    assert stage.client_wait_ms.max >= 3 * 200 - 30
    assert stage.ttft_ms.max >= stage.client_wait_ms.max + 200
    assert any("rate was not reached" in warning for warning in result.warnings)


def test_an_open_loop_sends_what_is_due_within_the_duration(mock):
    assert run(mock, rate=20, arrival="constant", duration=0.49).stages[0].requests.ok == 10


def test_tpot_leaves_out_the_tokens_of_the_first_chunk(mock):
    def script(_):
        yield event(usage={"completion_tokens": 4})
        time.sleep(0.05)
        yield event(finish="length", usage={"completion_tokens": 6})

    mock.script = script
    stage = run(mock, requests=1).stages[0]
    assert stage.output_tokens == 6
    assert stage.tpot_ms.mean == pytest.approx(stage.chunk_gap_ms.mean / 2)


def test_a_seed_fixes_the_prompts_and_no_two_are_alike(mock):
    for seed in (1, 1, 2):
        run(mock, requests=2, seed=seed, endpoint="completions", input_tokens=12)
    prompts = [body["prompt"] for body in mock.bodies]
    assert prompts[:2] == prompts[2:4]
    assert len(set(prompts)) == 4
    assert len(prompts[0].split()) == 12


def _keep_alive_only():
    for _ in range(200):
        yield b": ping\n\n"
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("pieces", "kind"),
    [
        (lambda: [event()], "cut"),
        (lambda: [event(), b"data: [DONE]\n\n"], "cut"),
        (lambda: [event(), b'data: {"error": {"message": "boom"}}\n\n'], "error-event"),
        (lambda: [b"data: {oops\n\n"], "bad-stream"),
        (lambda: itertools.repeat(event() * 500), "bad-stream"),
        (lambda: [event("", "stop")], "empty"),
        (_keep_alive_only, "timeout"),
    ],
)
def test_a_broken_stream_is_a_failure_of_its_kind(mock, pieces, kind):
    mock.script = lambda number: pieces() if number == 1 else mock.answer(2)
    stage = run(mock, requests=3, timeout=2).stages[0]
    assert (stage.requests.ok, stage.requests.failures) == (2, {kind: 1})
    assert len(mock.bodies) == 3


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_server_without_metrics_gets_an_answer(mock, tokens):
    diagnosis = diagnose(
        mock.url, Load(requests=4, concurrency=2, output_tokens=tokens), html=False
    )
    total_s = diagnosis.stages[0].e2e_ms.mean * 4 / 1000
    assert sum(line.seconds for line in diagnosis.budget) == pytest.approx(total_s, rel=1e-3)
    assert any("engine metrics" in spot for spot in diagnosis.not_seen)
    assert "prefill-interference" not in [item.cause for item in diagnosis.ruled_out]


def test_the_api_works_inside_a_running_event_loop(mock):
    async def notebook_cell():
        return run(mock, requests=1)

    assert asyncio.run(notebook_cell()).stages[0].requests.ok == 1


def test_poisson_arrivals_have_the_rate_and_repeat():
    first, again = (list(itertools.islice(arrival_offsets_s("poisson", 50, 3), 5000)) for _ in "ab")
    assert first == again
    assert np.diff(first).mean() == pytest.approx(0.02, rel=0.05)
    assert np.diff(first).std() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(
    "load",
    [
        {"rate": float("nan")},
        {"concurrency": [1, 0]},
        {"duration": -1},
        {"endpoint": "x"},
        {"requests": 10**9},
    ],
)
def test_a_bad_load_names_its_option(load):
    with pytest.raises(InputError, match=f"--{next(iter(load))}"):
        Load(**load)
