"""Where replicas come from, what they are sent, and what happens when one is away. On mocks."""

import json
import socket
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import msgspec
import pytest

import stallscope
from mock_server import MockServer
from stallscope import InputError, Load, ServerError, bench, diagnose, watch
from stallscope.engines.address import parse_address
from stallscope.engines.replica_list import MAX_REPLICAS, ReplicaList, listed_by_router
from stallscope.engines.routers import Worker
from stallscope.workflows.watch import replicas as watching
from support import conforming, stallscope_json, wait_until, warns

LOAD = Load(requests=3, output_tokens=2)
PAGE = b'vllm:num_requests_running{model_name="mock"} 0\nvllm:prompt_tokens_total 1\n'


def engine(stack, *arguments, **named):
    server = stack.enter_context(MockServer(*arguments, **named))
    server.owner, server.pages["/metrics"] = "vllm", PAGE
    return server


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


@pytest.fixture
def pair(stack):
    return [engine(stack), engine(stack)]


def name(server):
    return server.url.removeprefix("http://")


def names(result):
    return [one.name for one in result.replicas]


def run(mock, **given):
    return diagnose(mock.url, LOAD, trials=False, html=False, **given)


def keys(server):
    return {(one["Authorization"], one["X-Team"]) for one in server.page_headers}


def as_gateway(mock, *urls, kinds=("regular", "regular")):
    workers = [{"url": url, "worker_type": kind} for url, kind in zip(urls, kinds, strict=True)]
    mock.owner, mock.pages["/workers"] = "vllm", {"workers": workers}


def as_production_stack(mock, *urls):
    series = ("vllm:healthy_pods_total", "vllm:num_requests_running")
    page = "".join(f'{one}{{server="{url}"}} 1.0\n' for one in series for url in urls)
    mock.owner, mock.pages["/metrics"] = "vllm", page.encode()


def test_the_option_may_be_repeated_and_the_run_opens_again(mock, pair):
    listed = [word for one in pair for word in ("--metrics", f"{one.url}/metrics")]
    load = "--requests", 2, "--no-trials", "--out", "run"
    result = stallscope_json("diagnose", mock.url, *listed, *load)
    assert [one["name"] for one in result["replicas"]] == list(map(name, pair))
    assert not any(one.bodies for one in pair) and "/metrics" not in mock.paths[3:]
    assert names(stallscope.analyse("run")) == list(map(name, pair))
    assert name(pair[1]) in Path("run/report.html").read_text()
    assert set(stallscope.tables("run")["raw_metrics"]["replica"].to_pylist()) >= {name(pair[0])}


def test_a_list_of_one_engine_is_that_engine(mock, pair):
    twice = [pair[0].url, pair[0].url.replace("127.0.0.1", "localhost") + "/metrics"]
    result = run(mock, metrics=twice)
    assert (result.engine, result.replicas) == ("vllm", ())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(encoding):
    text = "# ours\r\n\r\n a:1/metrics  # first\r\nhttp://b:2 weight=2.5\r\na:1\r\n"
    Path("list").write_bytes(text.encode(encoding))
    listed = ReplicaList(parse_address("front:1"), None, Path("list")).read()
    assert [(one.name, one.weight) for one in listed] == [("a:1", 1), ("b:2", 2.5)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:1\nftp://b\n", "list, line 2: the URL must start"),
        ("a:1 weight=0", "positive number"),
        ("# none", "empty"),
        ("\n".join(f"a:{n}" for n in range(MAX_REPLICAS + 1)), "the limit is 64"),
    ],
)
def test_a_bad_file_is_refused(text, message):
    Path("list").write_text(text)
    with pytest.raises(InputError, match=message):
        ReplicaList(parse_address("front:1"), None, "list")


@pytest.mark.parametrize("option", [{"pid": 1}, {"prove": True}, {"profile": True}])
def test_what_is_for_one_server_is_refused(mock, pair, option):
    with pytest.raises(InputError, match="leave it or the other replicas out"):
        run(mock, metrics=[one.url for one in pair], **option)
    assert not mock.paths


@pytest.mark.needs("linux")
def test_every_address_of_a_name_is_a_replica(mock, stack, monkeypatch):
    first = engine(stack)
    port, resolve = first.server_port, socket.getaddrinfo
    second = engine(stack, "127.0.0.2", port=port)

    def resolved(host, *more, **named):
        hosts = ("127.0.0.1", "127.0.0.2") if host == "pods.test" else [host]
        return [entry for one in hosts for entry in resolve(one, *more, **named)]

    monkeypatch.setattr(socket, "getaddrinfo", resolved)
    result = run(mock, replicas=f"dns:pods.test:{port}", api_key="secret-key")
    assert names(result) == [name(first), name(second)]
    assert keys(second) == {(None, None)} and second.page_headers[0]["Host"].startswith("pods.test")


@pytest.mark.parametrize("become", [as_gateway, as_production_stack])
def test_a_router_is_no_engine_and_its_list_is_read_only_on_request(mock, pair, become):
    become(mock, *(one.url for one in pair))
    result = run(mock)
    assert result.engine != "vllm" and warns(result, "it is a router")
    assert mock.bodies[0]["ignore_eos"] and result.assessment == "unknown"
    with pytest.raises(InputError, match="--replicas router"):
        watch(mock.url, duration=1)
    assert not any(one.paths for one in pair)

    result = run(mock, replicas="router", api_key="secret-key", headers={"X-Team": "t"})
    assert (result.engine, names(result)) == ("vllm", list(map(name, pair)))
    assert keys(pair[0]) == {(None, None)}


def test_named_replicas_get_the_key_only_on_the_urls_host(mock, stack):
    near, far = engine(stack), engine(stack)
    urls = [near.url, far.url.replace("127.0.0.1", "localhost")]
    bench(mock.url, LOAD, metrics=urls, api_key="secret-key", headers={"X-Team": "t"}, html=False)
    assert (keys(near), keys(far)) == ({("Bearer secret-key", "t")}, {(None, None)})


def test_a_server_without_a_list_is_named(mock):
    with pytest.raises(ServerError, match="lists no replicas"):
        run(mock, replicas="router")


def test_only_a_servers_address_is_taken_from_a_router(mock):
    here, elsewhere = parse_address(mock.url), parse_address("192.0.2.1:80")
    assert listed_by_router(Worker(f"{mock.url}/admin/x"), here).address.full_url == mock.url
    assert listed_by_router(Worker(mock.url), elsewhere).address is None
    assert "no HTTP" in listed_by_router(Worker(mock.url.replace("http", "grpc")), here).refusal


def test_prefill_and_decode_servers_are_shown_with_the_time_between(mock, pair):
    as_gateway(mock, f"{pair[0].url}@0", pair[1].url, kinds=("prefill", "decode"))
    timed = b"vllm:nixl_xfer_time_seconds_sum %f\nvllm:nixl_xfer_time_seconds_count %d\n"
    pair[1].pages["/metrics"] = lambda: PAGE + timed % (0.02 * len(mock.bodies), len(mock.bodies))
    pair[1].pages["/version"], pair[0].pages["/version"] = {"version": "1"}, {"version": "2"}
    result = run(mock, replicas="router")
    assert [one.role for one in result.replicas] == ["prefill", "decode"]
    assert result.replicas[1].kv_transfer_ms == pytest.approx(20) and "20" in result.verdict
    assert not warns(result, "differs")


def test_another_model_is_always_said_and_another_version_is_a_warning(mock, stack):
    every = [engine(stack) for _ in range(3)]
    for one, version in zip(every, "112", strict=True):
        one.pages["/version"] = {"version": version}
    every[0].models = ["other"]
    urls = [one.url for one in every]
    for result in run(mock, metrics=urls), watch(mock.url, metrics=urls, duration=0.6, html=False):
        found = result.findings[-1]
        assert (found.cause, found.replica) == ("different-model", name(every[0]))
        assert warns(result, f"{name(every[2])} differs from the others in version 2 (usually 1)")
    mock.models = ["mock", "other"]
    assert not watch(mock.url, metrics=urls, duration=0.6, html=False).findings


def test_one_that_is_down_is_named_and_all_down_is_an_error(mock, pair):
    with MockServer() as gone, MockServer() as also:
        pass
    result = run(mock, metrics=[gone.url, *(one.url for one in pair)])
    assert [one.name for one in result.replicas if one.lost] == [name(gone)]
    assert name(gone) in result.verdict and not result.cut_short
    with pytest.raises(ServerError, match="no replica can be read"):
        run(mock, metrics=[gone.url, also.url])


def test_a_watch_follows_the_list_and_outlasts_a_replica(mock, stack, monkeypatch):
    monkeypatch.setattr(watching, "_LIST_EVERY_S", 0.2)
    monkeypatch.setattr(watching, "_LEAST_SEGMENT_S", 0.3)
    stays, leaves, dies, joins = (engine(stack) for _ in range(4))
    Path("list").write_text(f"{stays.url}\n{leaves.url}\n{dies.url}")

    def change():
        wait_until(Path("run/segments/000001/parts/2").exists)
        Path("list").write_text("")
        time.sleep(0.5)
        Path("list").write_text(f"{stays.url}\n{dies.url}\n{joins.url}")
        dies.__exit__()

    threading.Thread(target=change).start()
    result = watch(mock.url, replicas="list", duration=7, out="run")
    conforming(json.loads(msgspec.json.encode(result)), ["watch"])
    assert names(result) == [name(one) for one in (stays, leaves, dies, joins)]
    assert result.verdict.startswith(f"{name(dies)} went away") and result.assessment == "failing"
    assert warns(result, f"{name(leaves)} left the list") and not result.error
    assert stallscope.analyse("run").replicas == result.replicas
