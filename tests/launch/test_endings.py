"""However stallscope ends, nothing that holds a secret stays in the temporary folder."""

import fcntl
import json
import os
import pty
import signal
import subprocess
import sys
import termios
from pathlib import Path

import psutil
import pytest
import tomli_w

from stallscope.lab.servers import free_port
from stallscope.launch.log import private_log
from support import COMMAND, wait_for_outcomes, wait_until

KEY = "planted-key"
SERVER = f"""
import os, psutil, signal, sys, time
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from mock_server import MockServer
print("arguments", sys.argv)
recorder = psutil.Process().parent().ppid()
if "SHELL_HANGS_UP" in os.environ:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(os.kill(recorder, signal.SIGHUP)))
with MockServer(port=int(sys.argv[1])):
    time.sleep(600)
"""


@pytest.fixture(autouse=True)
def temporary(monkeypatch, tmp_path):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("HF_TOKEN", KEY)
    return tmp_path / "tmp"


def diagnosing(*options):
    port = str(free_port())
    server = [sys.executable, "-c", SERVER, port, "--api-key", KEY]
    load = ["--duration", "100", "--out", "run", *options]
    return [*COMMAND, "diagnose", f"127.0.0.1:{port}", *load, "--", *server]


def ended(processes):
    return not any(p.is_running() and p.status() != "zombie" for p in processes)


def kill_and_wait_for_its_tree(process):
    tree = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    wait_until(lambda: ended(tree))


def test_sigkill_leaves_no_log_and_no_folder(temporary):
    with subprocess.Popen(diagnosing("--profile")) as process:
        wait_for_outcomes(Path("run"), 1)
        files = [file for file in temporary.rglob("*") if file.is_file()]
        readable = [file for file in files if KEY.encode() in file.read_bytes()]
        kill_and_wait_for_its_tree(process)
    assert files and readable == []
    assert list(temporary.iterdir()) == []


def test_logs_that_were_asked_for_lose_their_secrets_after_sigkill(mock, monkeypatch, temporary):
    monkeypatch.setenv("STALLSCOPE_LOGS", "logs")
    change = {"apply": "echo on $HF_TOKEN; touch on", "undo": "sleep 0.5; echo off $HF_TOKEN"}
    plan = {"hypothesis": "It helps", "predicted_speedup": 2, "server": {"url": mock.url}}
    plan |= {"workloads": {"w": {"requests": 1, "warmup": 0}}, "factors": {"f": change}}
    Path("plan.toml").write_text(tomli_w.dumps(plan))

    def hang_once_applied(number):
        wait_until(lambda: not Path("on").exists() or process.poll())
        yield from mock.answer(2)

    mock.script = hang_once_applied
    with subprocess.Popen([*COMMAND, "experiment", "plan.toml"]) as process:
        wait_until(Path("on").exists)
        kill_and_wait_for_its_tree(process)
    (log,) = Path("logs").iterdir()
    assert log.read_text() == f"on {'*' * len(KEY)}\noff {'*' * len(KEY)}\n"
    assert list(temporary.iterdir()) == []


def test_a_closed_terminal_ends_the_run_as_ctrl_c_does(temporary, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    # A second SIGHUP then comes in the middle of the cleanup.
    monkeypatch.setenv("SHELL_HANGS_UP", "1")
    screen, terminal = pty.openpty()

    def log_in():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(diagnosing(), **streams, start_new_session=True, preexec_fn=log_in) as p:
        os.close(terminal)
        wait_for_outcomes(Path("run"), 1)
        os.close(screen)
    assert p.returncode == 130
    assert json.loads(Path("run/manifest.json").read_text())["ending"] == "interrupted"
    assert Path("run/report.html").exists()
    assert list(temporary.iterdir()) == []


def test_under_nohup_the_run_goes_on(mock):
    def hang_up(number):
        process.send_signal(signal.SIGHUP)
        yield from mock.answer(2)

    mock.script = hang_up
    command = ["nohup", *COMMAND, "bench", mock.url, "--requests", "2", "--no-html"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    assert process.wait(60) == 0


def test_a_very_short_key_is_redacted_only_where_it_is_named(monkeypatch):
    monkeypatch.setenv("STALLSCOPE_LOGS", "logs")
    lines = "args: {{'api_key': ['{0}', '{1}'], 'tp': 1}}\n--api-key {0}\nBearer {1}\n"
    rest = "loaded a model in 1.1 s, 1 slot\n"
    with private_log("server") as log:
        os.write(log.open({"a", "1"}).fileno(), (lines.format("a", "1") + rest).encode())
    assert log.path.read_text() == lines.format("*", "*") + rest
