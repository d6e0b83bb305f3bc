"""What `watch --prometheus` serves, and what the live view is told."""

import re
import socket
import threading
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from mock_server import MockServer
from stallscope import InputError, watch
from stallscope.diagnosis.accounts import Account
from stallscope.diagnosis.watch.counters import take_totals
from stallscope.diagnosis.watch.totals import WatchTotals
from stallscope.engines.address import parse_address
from stallscope.lab.servers import free_port
from stallscope.workflows.watch import api, endpoint, recorder
from stallscope.workflows.watch.exposition import Exposition
from stallscope.workflows.watch.status import Status
from stallscope.workflows.watch.summary import Summary
from support import unpack, wait_until

ROOT = Path(__file__).parents[2]
UP, LOST = ("stallscope_server_up",), ("stallscope_lost_seconds_total", "queueing")
REQUESTS = ("stallscope_request_seconds_total",)


def samples(page):
    families = text_string_to_metric_families(page.decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def scrape(port):
    return samples(parse_address(f"http://127.0.0.1:{port}").get("/metrics", 30).body)


def counters(page):
    return {key: value for key, value in page.items() if key[0].endswith("_total")}


def serve_a_queue(server):
    server.owner = "vllm"
    server.pages["/metrics"] = b"vllm:num_requests_running 2\nvllm:num_requests_waiting 6\n"
    return server


@pytest.fixture
def hurried(monkeypatch):
    """The mock's process is this one, so it is taken to be on another host."""
    monkeypatch.setattr("stallscope.observe.listener._local_addresses", lambda host: set())
    monkeypatch.setattr("stallscope.observe.scraper._INTERVAL_S", 0.05)
    monkeypatch.setattr(api, "_REPORT_EVERY_S", 0.1)
    monkeypatch.setattr(recorder, "_GONE_AFTER_S", 0.2)


def test_counters_exist_at_once_outlive_their_segments_and_end_at_the_verdict(hurried, monkeypatch):
    monkeypatch.setattr(api, "Limits", lambda *given: recorder.Limits(*given, segment_s=0.5))
    monkeypatch.setattr("stallscope.workflows.watch.retention._MAX_SEGMENTS", 1)
    status, pages, lines = Status(), [], []
    monkeypatch.setattr(api, "Status", lambda: status)
    port, server_port = free_port(), free_port()
    with ExitStack() as serving:

        def direct(line, budget):
            lines.append(line)
            pages.append(scrape(port))
            if len(pages) == 1:
                serving.enter_context(serve_a_queue(MockServer(port=server_port)))
            elif pages[-1]["stallscope_busy_seconds_total",] > 2.2:
                serving.close()
                if "no answer" in line:
                    raise KeyboardInterrupt

        url = f"http://127.0.0.1:{server_port}"
        result = watch(url, prometheus=port, progress=direct, html=False)
    pages.append(samples(generate_latest(Exposition(status))))

    assert (pages[0][UP], max(page[UP] for page in pages), pages[-2][UP]) == (0, 1, 0)
    assert lines[0].startswith("Waiting")
    assert set(counters(pages[0]).values()) == {0}
    for before, after in pairwise(map(counters, pages)):
        assert before.keys() == after.keys()
        assert all(before[key] <= after[key] for key in before)
    assert result.coverage.segments_kept < result.coverage.segments
    assert pages[-1][LOST] == result.findings[0].lost_seconds
    assert pages[-1][REQUESTS] == pytest.approx(sum(line.seconds for line in result.budget))
    socket.create_server(("127.0.0.1", port)).close()


def test_the_budget_is_shown_before_a_segment_closes_but_not_counted(hurried, mock, monkeypatch):
    monkeypatch.setattr(recorder, "_PREVIEW_EVERY_S", 0.1)
    port, seen = free_port(), []

    def stop_at_a_budget(line, budget):
        if budget:
            seen.append(({line.phase for line in budget}, scrape(port)[REQUESTS]))
            raise KeyboardInterrupt

    watch(serve_a_queue(mock).url, prometheus=port, progress=stop_at_a_budget, html=False)
    assert seen == [({"queue", "running"}, 0)]


def test_no_recording_brings_a_series_that_was_not_there_at_first(tmp_path):
    first, runs = take_totals(WatchTotals()), unpack("watch", tmp_path)
    for name in ("quota", "job-paused", "one-slot"):
        summary = Summary(runs / name, 0)
        summary.fold(1)
        totals = take_totals(summary.totals)
        assert summary.totals.accounts
        for sums in ("lost_s", "symptom_s", "state_s"):
            assert getattr(totals, sums).keys() == getattr(first, sums).keys()
        assert sum(totals.state_s.values()) == pytest.approx(totals.request_s)


@given(st.lists(st.tuples(st.floats(0, 1e6), st.sampled_from([0.3, 1.0]))))
def test_rounding_never_lowers_a_counter(segments):
    summed = WatchTotals(accounts={"queueing": (account := Account())})
    before = take_totals(summed)
    for lost_s, left in segments:
        account.lost_s += lost_s
        account.queue_left_s += lost_s * left
        after = take_totals(summed, before)
        assert after.symptom_s["queueing"] >= before.symptom_s["queueing"]
        before = after


def test_idle_clients_keep_no_scrape_out_and_hold_few_threads(capfd):
    port, threads = free_port(), threading.active_count()
    with endpoint.serving("127.0.0.1", port, Exposition(Status())), ExitStack() as clients:
        for _ in range(3 * endpoint.MAX_CLIENTS):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", port)))
            with suppress(OSError):
                client.sendall(b"GET /metrics HTTP/1.1\r\n")
        assert scrape(port)[UP] == 0
        wait_until(lambda: threading.active_count() <= threads + endpoint.MAX_CLIENTS + 1)
    assert capfd.readouterr().err == ""


def test_a_scrape_may_name_its_series_and_a_bad_request_prints_nothing(capfd):
    with endpoint.serving("127.0.0.1", port := free_port(), Exposition(Status())):
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(b"GET http://[ HTTP/1.1\r\n\r\n")
            assert b"stallscope" not in client.recv(4096)
        reply = parse_address(f"http://127.0.0.1:{port}").get(f"/metrics?name[]={UP[0]}", 30)
    assert samples(reply.body) == {UP: 0}
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("text", "listener"),
    [(9464, ("127.0.0.1", 9464)), ("0.0.0.0:80", ("0.0.0.0", 80)), ("[::1]:1", ("::1", 1))],
)
def test_it_listens_on_loopback_unless_told_otherwise(text, listener):
    assert endpoint.parse_listener(text) == listener


@pytest.mark.parametrize("text", ["", 0, -1, 65536, True, ":9464", "host", "::1:80", "http://h:1"])
def test_a_bad_listener_is_refused(mock, text):
    with pytest.raises(InputError, match="--prometheus takes"):
        watch(mock.url, prometheus=text)


def test_a_port_in_use_is_named_and_leaves_no_run(mock):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InputError, match=rf"port {port} of 127.0.0.1: .* in use"):
            watch(mock.url, prometheus=port, out="run")
    with pytest.raises(InputError, match="the server's"):
        watch(mock.url, prometheus=mock.server_port, out="run")
    assert not Path("run").exists()


def test_the_manual_lists_every_metric():
    listed = re.findall(r"^\| `(stallscope_\w+)", (ROOT / "docs/watch.md").read_text(), re.M)
    assert set(listed) == {key[0] for key in samples(generate_latest(Exposition(Status())))}
