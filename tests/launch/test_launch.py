"""`diagnose URL -- COMMAND` with a mock server that leaves a stubborn tree behind it."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from stallscope import InputError, Load, diagnose
from stallscope.lab.servers import free_port
from stallscope.launch import server as launch_module
from stallscope.launch.log import first_error, log_tail
from support import COMMAND, stallscope, wait_for_outcomes, wait_until

SERVER = f"""
import os, subprocess, sys, time
from importlib.metadata import entry_points
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from mock_server import MockServer
print("arguments", sys.argv, os.environ["STALLSCOPE_PROBE"])
print([point.value for point in entry_points(group="vllm.platform_plugins")])
orphan = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True, text=True)
with open("pids", "w") as pids:
    print(os.getpid(), orphan, file=pids)
time.sleep(float(sys.argv[2]))
with MockServer(port=int(sys.argv[1])):
    time.sleep(600)
"""


@pytest.fixture
def port():
    return free_port()


def launching(port, *options, delay_s=0.3, more=()):
    server = [sys.executable, "-c", SERVER, port, delay_s, *more]
    return ["diagnose", f"127.0.0.1:{port}", "--out", "run", "--no-html", *options, "--", *server]


def survivors():
    pids = map(int, Path("pids").read_text().split())
    return [p for p in pids if psutil.pid_exists(p) and psutil.Process(p).status() != "zombie"]


def test_the_server_is_started_watched_and_stopped_whole(port, monkeypatch):
    monkeypatch.setenv("STALLSCOPE_LOGS", "logs")
    done = stallscope(*launching(port, "--requests", 2, "--json", more=["--api-key", "hush-hush"]))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["stages"][0]["requests"]["ok"] == 2
    assert survivors() == []
    log = next(Path("logs").iterdir()).read_text()
    assert "stallscope.probe:register" in log
    assert "'--api-key', '*********'" in log
    assert json.loads(Path("run/manifest.json").read_text())["server"]["ready_after_s"] > 0.3
    assert stallscope("report", "run", "--no-html").returncode == 0


def test_a_server_that_fails_to_start_shows_the_end_of_its_log(port):
    script = "sleep 600 & echo $! > pids; printf 'out of memory\\033[2J\\n'; exit 7"
    done = stallscope("diagnose", f"127.0.0.1:{port}", "--json", "--", "sh", "-c", script)
    assert done.returncode == 3
    assert "status 7" in json.loads(done.stdout)["error"]
    assert "out of memory" in done.stderr and "\x1b" not in done.stderr
    assert survivors() == []


def test_a_server_that_is_never_ready_is_stopped(port):
    done = stallscope(*launching(port, "--ready-timeout", 4, delay_s=600))
    assert (done.returncode, "--ready-timeout" in done.stderr) == (3, True)
    assert survivors() == []


def test_a_command_that_puts_its_server_in_the_background_works(port):
    arguments = launching(port, "--requests", 1)
    at = arguments.index("--") + 1
    done = stallscope(*arguments[:at], "sh", "-c", '"$@" &', "sh", *arguments[at:])
    assert done.returncode == 0, done.stderr
    assert survivors() == []


@pytest.mark.parametrize(
    ("number", "delay_s"), [(signal.SIGINT, 600), (signal.SIGTERM, 0), (signal.SIGKILL, 0)]
)
def test_the_server_does_not_outlive_stallscope(port, number, delay_s):
    command = [*COMMAND, *map(str, launching(port, "--duration", 100, delay_s=delay_s))]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        wait_until(lambda: Path("pids").exists() and Path("pids").read_text())
        if not delay_s:
            wait_for_outcomes(Path("run"), 1)
        process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == (-number if number == signal.SIGKILL else 130)
    wait_until(lambda: not survivors())


def test_another_server_at_the_address_is_not_diagnosed_in_its_place(mock):
    with pytest.raises(InputError, match="already answers"):
        diagnose(mock.url, launch=["touch", "started"])
    assert not Path("started").exists() and not mock.bodies


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "no-such-program"], "no such program"),
        (["--concurrency", "1", "true"], "goes after --"),
        (["--pid", "1", "--", "true"], "--pid"),
        (["--ready-timeout", "5"], "needs a server's command"),
        (["--kernels", "always"], "after or stalls"),
        (["--dcgm", "ftp://exporter"], "http"),
    ],
)
def test_bad_usage_starts_nothing(port, arguments, message):
    done = stallscope("diagnose", f"127.0.0.1:{port}", *arguments)
    assert (done.returncode, message in done.stderr) == (2, True)
    assert not Path("stallscope-runs").exists()


def test_the_first_error_outlives_the_noise_of_a_shutdown():
    warning = "WARNING 01-01 This can cause errors like `OSError: Too many open files`\n"
    warning += "ERROR 01-01 No kernels. Error: No module named 'triton'\n"
    Path("log").write_text(warning + "ValueError: too small\n" + "RuntimeError: it died\n" * 40)
    assert first_error(Path("log")) == "ValueError: too small"
    with Path("log").open("rb") as log:
        assert log_tail(log).startswith("ValueError: too small\n...\nRuntimeError")


def test_a_port_that_closed_connections_hold_is_waited_for(port, monkeypatch):
    held = iter([True, True, False])
    monkeypatch.setattr(launch_module, "_has_closed_connections", lambda _: next(held))
    once = "os.path.exists('tried') or (open('tried', 'x'), sys.exit('Address already in use'))"
    command = [sys.executable, "-c", f"import os, sys; {once}\n{SERVER}", str(port), "0"]
    result = diagnose(f"127.0.0.1:{port}", Load(requests=1), launch=command, html=False)
    assert result.stages[0].requests.ok == 1 and not list(held)
