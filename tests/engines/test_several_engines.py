"""Which engine a request goes to, and whose counters a page holds. The mocks count tokens only."""

import time
from collections import Counter

import pytest

from mock_server import MockServer
from stallscope import Load, bench, diagnose, watch
from stallscope.lab.proxies import gateway
from support import warns

LOAD = Load(requests=8, concurrency=2, output_tokens=4)


def counting(mock, engines=1, engine_of=lambda headers: 0, start=0):
    tokens = [start] * engines

    def script(number):
        asked = mock.bodies[number]["max_tokens"]
        tokens[engine_of(mock.headers[number])] += asked
        yield from mock.answer(asked)

    def page():
        return "".join(
            f'vllm:num_requests_running{{engine="{rank}"}} 0\n'
            f'vllm:generation_tokens_total{{engine="{rank}"}} {count}\n'
            f'vllm:prompt_tokens_total{{engine="{rank}"}} {start}\n'
            for rank, count in enumerate(tokens)
        ).encode()

    mock.owner, mock.script, mock.pages = "vllm", script, {"/metrics": page, "/health": b""}
    return mock


def named_rank(headers):
    return int(headers["X-Data-Parallel-Rank"])


def test_one_engine_is_not_taken_for_several(mock):
    result = diagnose(counting(mock).url, LOAD, html=False)
    assert not result.replicas and not warns(result, "engines")
    assert not any("X-Data-Parallel-Rank" in headers for headers in mock.headers)


def test_a_stream_that_ends_long_after_its_last_text_is_not_missed_by_the_counter(mock):
    ended = [0]

    def script(number):
        *text, last = mock.answer(4)
        yield from text
        time.sleep(1.2)
        ended[0] += 4
        yield last

    counting(mock).script = script
    mock.pages["/metrics"] = lambda: f"vllm:generation_tokens_total {ended[0]}\n".encode()
    load = Load(requests=1, output_tokens=4, warmup=0)
    assert not warns(diagnose(mock.url, load, html=False), "engines")


def test_each_data_parallel_engine_is_warmed_up_and_gets_its_share(mock):
    result = diagnose(counting(mock, 2, named_rank).url, LOAD, html=False)
    assert sorted(map(named_rank, mock.headers[:2])) == [0, 1]
    assert [one.name for one in result.replicas] == ["engine 0", "engine 1"]
    sent = Counter(map(named_rank, mock.headers[2:10]))
    assert [one.requests for one in result.replicas] == [sent[0], sent[1]] and min(sent.values())
    assert warns(result, "own balancing was not tested")


def test_a_server_that_ignores_the_rank_is_not_believed_to_follow_it(mock):
    result = diagnose(counting(mock, 2).url, LOAD, html=False)
    assert len(result.replicas) == 2 and warns(result, "not known which served each request")


def test_a_benchmark_leaves_the_choice_to_the_server(mock):
    bench(counting(mock, 2).url, LOAD, html=False)
    assert not any("X-Data-Parallel-Rank" in headers for headers in mock.headers)


@pytest.mark.parametrize("count", [2, 3])
def test_nothing_is_drawn_from_the_counters_of_replicas_in_turn(count):
    with MockServer() as a, MockServer() as b, MockServer() as c:
        replicas = [counting(one, start=1000 * n) for n, one in enumerate((a, b, c)[:count])]
        for one in replicas:
            one.first_s = 0.3
        with gateway(*replicas) as url:
            result = diagnose(url, Load(requests=7, output_tokens=4), html=False)
    assert warns(result, "Several engines seem to answer") and not result.engine_histograms
    assert "prefill-interference" not in [item.cause for item in result.ruled_out]


def test_a_page_of_one_replica_does_not_speak_for_all():
    with MockServer() as a, MockServer() as b, gateway(counting(a), counting(b)) as url:
        result = diagnose(url, LOAD, metrics=a.url, html=False)
    assert warns(result, "/metrics counted only")


def test_a_watch_draws_nothing_from_them_either():
    with MockServer() as a, MockServer() as b, gateway(counting(a), counting(b, start=99)) as url:
        result = watch(url, duration=5, html=False)
    assert warns(result, "several replicas in turn")
    assert (result.stages[0].output_tokens, result.budget, result.assessment) == (0, (), "unknown")
