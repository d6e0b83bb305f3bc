"""Experiments on mock servers: the protocol, not what is fast."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import tomli_w

from mock_server import MockServer
from stallscope import InputError, analyse, compare, diagnose, experiment
from stallscope.lab.servers import free_port
from support import COMMAND, wait_until


def write(factors, repeats=1, url=None, requests=3):
    port = free_port()
    command = [sys.executable, str(Path(__file__).with_name("paced.py")), "--port", port]
    plan = {
        "hypothesis": "It helps",
        "predicted_speedup": 5,
        "repeats": repeats,
        "server": {"url": url} if url else {"url": f"127.0.0.1:{port}", "command": command},
        "workloads": {"short": {"requests": requests, "output_tokens": 4, "warmup": 0}},
        "factors": factors,
    }
    Path("plan.toml").write_text(tomli_w.dumps(plan))
    return "plan.toml"


def survivors():
    pids = map(int, Path("pids").read_text().split())
    return [p for p in pids if psutil.pid_exists(p) and psutil.Process(p).status() != "zombie"]


def test_what_is_no_result_never_wins():
    fast = "--host-ms 1 --device-ms 1"
    levels = [
        {"flags": f"{fast} --bias 1"},
        {"flags": f"{fast} --bias 2", "ablation": True},
        {"flags": fast, "expect_log": "fast path on"},
        {"flags": "--crash"},
    ]
    result = experiment(write({"way": {"levels": levels}}), out="out", html=False)
    statuses = [variant.status for variant in result.variants]
    assert statuses == ["result", "wrong", "bound", "not-applied", "failed"]
    assert (result.winner, result.complete) == (None, True)
    assert "so that is a bound" in result.summary
    failure = result.variants[-1].failure
    assert (failure.phase, failure.out_of_memory) == ("start", True)
    assert survivors() == []
    assert analyse("out", html=False) == result
    assert "at most" in Path("out/report.md").read_text()


def test_a_variant_whose_requests_fail_has_no_speed():
    plan = write({"fast": {"flags": "--host-ms 1 --device-ms 1 --drop-every 2"}}, requests=8)
    result = experiment(plan, out="out")
    variant = result.variants[1]
    assert result.summary.startswith("50% of fast's requests failed")
    assert (variant.status, variant.measured, variant.failures.failed) == ("failing", None, 4)
    assert (result.winner, result.outcome) == (None, "open")
    assert "requests failed" in Path("out/report.html").read_text()


def test_a_killed_experiment_leaves_nothing_behind_and_goes_on():
    hold = "touch applied; while [ ! -e go ]; do sleep 0.05; done"
    factor = {"apply": hold, "undo": "rm applied", "after_start": True, "check": "test -e applied"}
    command = [*COMMAND, "experiment", write({"change": factor}), "--json", "--no-html"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        wait_until(Path("applied").exists)
        (directory,) = Path("stallscope-runs").iterdir()
        first.send_signal(signal.SIGKILL)
    wait_until(lambda: not survivors() and not Path("applied").exists())
    Path("go").touch()

    result = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    assert (result["run"], result["complete"]) == (str(directory), True)
    assert len(Path("pids").read_text().split()) == 3
    assert result["variants"][1]["checks"][0]["standing"] == "confirmed"
    assert result["variants"][1]["correctness"]["status"] == "passed"
    assert not Path("applied").exists()
    assert len(compare(directory / "0-baseline", directory / "1-change").b) == 1
    with pytest.raises(InputError, match="another plan"):
        experiment(write({"other": {"flags": "--bias 0"}}), out=directory)


def test_servers_that_run_take_turns_and_a_failed_command_is_undone(mock):
    with MockServer() as other:
        levels = [{"url": other.url}, {"apply": "touch half; false", "undo": "rm half"}]
        plan = write({"server": {"levels": levels}}, 2, mock.url)
        result = experiment(plan, out="out", html=False)
    streamed = sorted(
        (time_s, name)
        for name, server in (("A", mock), ("B", other))
        for time_s, body in zip(server.times_s, server.bodies, strict=True)
        if body.get("stream")
    )
    assert "".join(name for _, name in streamed[::3]) == "ABBA"
    assert result.variants[1].correctness.status == "unchecked"
    assert result.variants[2].failure.phase == "apply"
    assert not Path("half").exists()


def test_a_baseline_that_fails_ends_it():
    plan = write({"change": {"flags": "--bias 0"}})
    result = experiment(plan, launch=[sys.executable, "-c", "exit(4)"], out="out", html=False)
    assert "status 4" in result.error
    assert [variant.trials for variant in result.variants] == [1, 0]


def test_a_server_that_it_did_not_start_is_never_changed(mock):
    with pytest.raises(InputError, match="only a server that it starts"):
        diagnose(mock.url, prove=True)
    plan = write({"change": {"flags": "--bias 0"}}, url=mock.url)
    with pytest.raises(InputError, match="already answers"):
        experiment(plan, launch=[sys.executable, "-c", ""])
    assert mock.bodies == []
