"""Failed requests come first in a verdict. The mock only says which requests fail, and how."""

import time
from dataclasses import replace
from pathlib import Path

import pytest

from mock_server import HANG_UP, event
from stallscope import Load, bench, diagnose, watch
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.run.reader import read_run
from stallscope.run.tables import Chunk, Outcome, Request
from support import stallscope, unpack


def diagnosed(mock, **load):
    return diagnose(mock.url, Load(**{"output_tokens": 3, "warmup": 0, **load}), out="run")


@pytest.mark.parametrize(("every", "failed"), [(2, 10), (10, 18)])
def test_errors(mock, every, failed):
    mock.refusal = lambda body: len(mock.bodies) % every != 1 and 500
    result = diagnosed(mock, requests=20)
    assert result.assessment == "failing"
    opening = f"{failed} of 20 requests failed ({failed / 20:.0%}: {failed} HTTP 500)."
    assert result.verdict.startswith(f"{opening} Those that succeeded take ")
    assert f"<h1>{opening}" in Path("run/report.html").read_text()


@pytest.mark.parametrize(("ending", "kind"), [(HANG_UP, "cut"), (None, "timeout")])
def test_streams_that_break_or_hang(mock, ending, kind):
    def script(number):
        if number % 2:
            yield from mock.answer(3)
            return
        yield event()
        if ending is None:
            time.sleep(3)
        yield HANG_UP

    mock.script = script
    result = diagnosed(mock, requests=4, concurrency=2, timeout=1.0)
    assert result.assessment == "failing"
    assert result.verdict.startswith(f"2 of 4 requests failed (50%: 2 {kind})")


def test_every_request_failing(mock):
    mock.refusal = lambda body: 503
    result = diagnosed(mock, requests=2)
    assert (result.assessment, result.verdict[:23]) == ("failing", "2 of 2 requests failed ")


def test_one_failure_in_hundreds_is_said_but_is_no_failing_server(mock):
    mock.first_s = mock.gap_s = 0
    mock.refusal = lambda body: len(mock.bodies) == 7 and 500
    result = diagnosed(mock, requests=200)
    assert result.verdict.startswith("1 of 200 requests failed (0.50%")
    assert result.assessment not in ("failing", "healthy")


def test_a_stream_that_was_silent_for_long_when_the_run_was_cut_had_hung(tmp_path):
    run = read_run(unpack("h200-probe-8b-healthy", tmp_path))
    assert Analysis(run, "run").diagnose().assessment == "healthy"
    # Its first request never gets an answer, and was sent a minute earlier.
    requests = run.tables[Request]
    place = requests["purpose"].to_pylist().index("load")
    first, sent_ns = requests["request"][place].as_py(), requests["sent_ns"].to_numpy().copy()
    sent_ns[place] -= 60 * 10**9
    tables = {Request: requests}
    for column in ("scheduled_ns", "sent_ns"):
        index = requests.column_names.index(column)
        tables[Request] = tables[Request].set_column(index, column, [sent_ns])
    for kind in (Chunk, Outcome):
        tables[kind] = run.tables[kind].filter(run.column(kind, "request") != first)
    result = Analysis(replace(run, tables=run.tables | tables), "run").diagnose()
    assert "1 hung" in result.verdict and result.assessment == "failing"


def test_a_benchmark_says_it_before_its_figures(mock):
    mock.refusal = lambda body: len(mock.bodies) % 2 and 500
    lines = stallscope("bench", mock.url, "--requests", 4, "--out", "run").stdout.splitlines()
    assert lines[1].startswith("2 of 4 requests failed")
    assert "<h1>2 of 4 requests failed" in Path("run/report.html").read_text()
    assert bench(mock.url, Load(requests=2), html=False).stages[0].requests.failed == 1


def test_a_watch_counts_the_engines_own_errors(mock):
    def page():
        count = len(mock.paths)
        answers = 'http_requests_total{{handler="/v1/completions",status="{}"}} {}\n'.format
        text = "vllm:num_requests_running 1\n" + answers("2xx", count) + answers("5xx", count)
        return text.encode()

    mock.owner, mock.pages = "vllm", {"/metrics": page}
    result = watch(mock.url, duration=1.5, html=False)
    assert result.assessment == "failing" and " requests failed (50%" in result.verdict[:40]
