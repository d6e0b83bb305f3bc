"""The command's protocol, against a mock server and plain processes."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mock_server import MockServer
from stallscope import InputError, ServerError, analyse, watch
from stallscope.engines.address import parse_address
from stallscope.lab.processes import child
from stallscope.lab.servers import free_port
from stallscope.run.watch import SUMMARY_FILE, stored_segments
from stallscope.workflows.watch import recorder
from stallscope.workflows.watch.api import record_watch
from stallscope.workflows.watch.recorder import Limits
from stallscope.workflows.watch.target import TargetFinder
from support import COMMAND, stallscope, wait_until, warns

KEYS = {"budget", "findings", "limit", "not_seen", "steps", "stages", "warnings"}


def serve_metrics(server, tokens):
    server.owner = "vllm"
    page = f"vllm:num_requests_running 0\nvllm:generation_tokens_total {tokens}\n"
    server.pages["/metrics"] = page.encode()


def scraped_again(server):
    """Twice, since one request may have been under way."""
    before = server.paths.count("/metrics")
    wait_until(lambda: server.paths.count("/metrics") >= before + 2)


@pytest.fixture
def elsewhere(monkeypatch):
    """As if on another host: the mock's process is this one, which never ends."""
    monkeypatch.setattr("stallscope.workflows.watch.target._process", lambda pid: None)
    monkeypatch.setattr("stallscope.observe.scraper._INTERVAL_S", 0.05)
    monkeypatch.setattr(recorder, "_GONE_AFTER_S", 0.2)
    monkeypatch.setattr(recorder, "_RETRY_S", 0.1)


def test_it_sends_no_load_and_a_signal_gives_the_verdict(mock):
    serve_metrics(mock, 0)
    command = [*COMMAND, "watch", mock.url, "--json", "--out", "run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            wait_until(lambda: list(Path("run").glob("segments/*/metrics.arrows")))
            assert warns(analyse("run", html=False), "still running")
        finally:
            process.send_signal(signal.SIGTERM)
        result = json.loads(process.communicate(timeout=60)[0])
    assert process.returncode == 0
    assert result.keys() >= KEYS
    assert (result["findings"], result["warnings"], mock.bodies) == ([], [], [])
    assert "idle" in result["verdict"]
    assert result["verdict"] in Path("run/report.html").read_text()
    assert result["verdict"] in stallscope("report", "run").stdout


def test_it_counts_on_through_segments_and_a_restart(elsewhere, monkeypatch):
    run, made, make = Path("run"), [], recorder.Recorder.__init__
    monkeypatch.setattr(recorder.Recorder, "__init__", lambda s, *a: made.append(s) or make(s, *a))
    with ThreadPoolExecutor(1) as pool:
        try:
            with MockServer() as first:
                serve_metrics(first, 100)
                finder = TargetFinder(parse_address(first.url), None, None)
                done = pool.submit(record_watch, run, finder, Limits(None, 10**8, segment_s=0.3))
                wait_until(lambda: len(stored_segments(run)) >= 2)
                serve_metrics(first, 130)
                scraped_again(first)
            wait_until(lambda: b'"gone":true' in read(run / SUMMARY_FILE))
            second, before = MockServer(port=first.server_port), len(stored_segments(run))
            serve_metrics(second, 0)
            with second:
                wait_until(lambda: len(stored_segments(run)) > before)
                serve_metrics(second, 12)
                scraped_again(second)
                made[0].stopping.set()
                done.result()
        finally:
            made[0].stopping.set()
    result = analyse(run, html=False)
    assert (result.stages[0].output_tokens, result.coverage.restarts) == (42, 1)
    assert result.error is None


def read(file):
    return file.read_bytes() if file.exists() else b""


def test_it_ends_with_its_job_and_a_sleeping_one_has_no_finding():
    wait_for_the_watch = (
        "import os, time\nwhile not os.path.exists('run/segments/000001'): time.sleep(.3)"
    )
    with child([sys.executable, "-S", "-c", wait_for_the_watch]) as job:
        result = watch(pid=job.pid, out="run", html=False)
    assert (result.ending, result.findings, result.stages) == ("complete", (), ())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "URL, or the --pid"),
        ({"pid": 2**22 + 1}, "--pid"),
        ({"pid": os.getpid(), "duration": 0}, "--duration"),
        ({"pid": os.getpid(), "duration": float("nan")}, "--duration"),
        ({"pid": os.getpid(), "max_disk_mb": 1}, "--max-disk-mb"),
        ({"pid": os.getpid(), "metrics": "http://127.0.0.1/metrics"}, "--metrics needs"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        watch(**options)


def test_a_server_that_is_not_there_leaves_no_run():
    with pytest.raises(ServerError):
        watch(f"http://127.0.0.1:{free_port()}", out="run")
    assert not Path("run").exists()


def test_a_server_of_which_nothing_can_be_seen_is_refused(mock, elsewhere):
    with pytest.raises(InputError, match="nothing to watch"):
        watch(mock.url)


def test_no_flag_is_suggested_that_watch_lacks(mock):
    mock.models = []
    with pytest.raises(ServerError, match=r"OpenAI-style server$"):
        watch(mock.url)
