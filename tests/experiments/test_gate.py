"""The gate's test under repeated looks, and its protocol on mock servers."""

import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from mock_server import MockServer
from stallscope import InputError, Load, gate
from stallscope.comparison.intervals import at_any_look
from stallscope.lab.servers import free_port
from stallscope.report.results.regression import gate_document
from support import stallscope_json

LOAD = Load(output_tokens=4)


def ever_excludes(values, truth):
    looks = (at_any_look(values[:count], 0.95) for count in range(1, len(values) + 1))
    return any(one.low is not None and not one.low <= truth <= one.high for one in looks)


def test_the_interval_holds_at_every_look_at_once():
    rows = np.random.default_rng(0).normal(0.1, 0.1, (300, 100))
    assert np.mean([ever_excludes(row, 0.1) for row in rows]) <= 0.05
    assert all(ever_excludes(row, 0.0) for row in rows)


@pytest.fixture
def other():
    with MockServer() as server:
        yield server


def test_a_slower_server_fails_and_a_faster_one_passes(mock, other):
    other.first_s = 0.1
    result = stallscope_json("gate", mock.url, other.url, "--output-tokens", 4, status=1)
    assert result["verdict"] == "slower" and result["ratio"]["low"] > 1
    assert (faster := gate(other.url, mock.url, LOAD)).verdict == "pass"
    assert gate_document(faster).next_steps[0].blocks[0].text == f"stallscope predict {mock.url}"


def test_a_gate_that_could_not_look_long_enough_does_not_pass(mock, other):
    result = stallscope_json("gate", mock.url, other.url, "--time-budget", 0.01, status=1)
    assert (result["verdict"], result["pairs"]) == ("inconclusive", 1)


def test_shorter_answers_do_not_pass(mock, other):
    other.script = lambda number: other.answer(1)
    assert gate(mock.url, other.url, LOAD, time_budget=2).verdict == "inconclusive"


def test_requests_that_fail_on_b_fail_the_gate(mock, other):
    other.refusal = lambda body: 500
    assert gate(mock.url, other.url, LOAD).verdict == "failing"


def paced(port, *flags):
    program = Path(__file__).with_name("paced.py")
    return shlex.join(map(str, (sys.executable, program, "--port", port, *flags)))


@pytest.mark.parametrize("missing", [False, True])
def test_a_server_that_does_not_start_is_skipped_by_git_bisect(mock, missing):
    port = free_port()
    command = "build/server" if missing else paced(port, "--crash")
    result = stallscope_json(
        "gate", mock.url, f"127.0.0.1:{port}", "--start-b", command, status=125
    )
    assert result["verdict"] == "no-start"


def test_with_one_url_each_block_has_its_own_start():
    url = f"127.0.0.1:{(port := free_port())}"
    result = gate(url, url, LOAD, start_a=paced(port), start_b=paced(port, "--host-ms", 90))
    assert result.verdict == "slower"
    assert len(Path("pids").read_text().split()) == 2 * result.pairs
    with pytest.raises(InputError, match="give both"):
        gate(url, url, start_a=paced(port))
