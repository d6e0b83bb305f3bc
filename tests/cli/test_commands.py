import json
import signal
import subprocess
import sys

import pytest

from stallscope.lab.servers import free_port
from support import COMMAND, stallscope, stallscope_json, wait_for_outcomes

SHORT = ("--requests", 2, "--output-tokens", 3)


def test_json_has_the_documented_keys_and_report_repeats_it(mock, tmp_path):
    result = stallscope_json("diagnose", mock.url, *SHORT, "--out", "run")
    assert result.keys() >= {
        "stages",
        "warnings",
        "budget",
        "findings",
        "limit",
        "not_seen",
        "steps",
    }
    stage = result["stages"][0]
    assert (stage["concurrency"], stage["requests"]["ok"], stage["output_tokens"]) == (1, 2, 6)
    for name in ("ttft_ms", "tpot_ms", "e2e_ms", "chunk_gap_ms", "client_wait_ms"):
        assert stage[name]["p50"] <= stage[name]["p99"] <= stage[name]["max"]
    assert result["budget"][0].keys() == {"phase", "state", "seconds"}
    assert (tmp_path / "run/report.html").exists()
    assert stallscope_json("report", "run", "--no-html") == result


def test_an_unreachable_server_is_status_3_and_leaves_no_run(tmp_path):
    result = stallscope_json("diagnose", f"127.0.0.1:{free_port()}", status=3)
    assert "connection refused" in result["error"]
    assert not list(tmp_path.iterdir())


def test_a_url_that_is_no_llm_server(mock):
    mock.models = []
    assert "OpenAI-style" in stallscope_json("bench", mock.url, status=3)["error"]


def test_a_wrong_model_is_named_with_the_right_ones(mock):
    result = stallscope_json("diagnose", mock.url, "--model", "typo", "--no-html", status=3)
    assert "no model 'typo'; it lists: mock" in result["error"]
    assert result["stages"][0]["requests"]["failed"] > 0


def test_a_name_that_the_terminal_cannot_show_is_escaped(mock, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (tmp_path / "mix.toml").write_text('["größe"]\nrequests = 1\n[chat]\n', encoding="utf-8")
    done = stallscope("bench", mock.url, *SHORT, "--mix", "mix.toml")
    assert done.returncode == 0, done.stderr
    assert r"gr\xf6\xdfe" in done.stdout


def test_a_key_is_sent_but_never_stored_or_shown(mock, monkeypatch, tmp_path):
    mock.key = "right-secret"
    assert "wants an API key" in stallscope_json("bench", mock.url, *SHORT, status=3)["error"]
    monkeypatch.setenv("STALLSCOPE_API_KEY", "wrong-secret")
    refused = stallscope("diagnose", mock.url, *SHORT)
    assert refused.returncode == 3
    assert "rejected the API key" in refused.stderr
    assert "-secret" not in refused.stdout + refused.stderr
    monkeypatch.setenv("STALLSCOPE_API_KEY", mock.key)
    stallscope_json("diagnose", mock.url, *SHORT)
    prompt = mock.bodies[-1]["messages"][0]["content"].encode()
    for file in tmp_path.glob("*/*/*"):
        assert b"-secret" not in file.read_bytes()
        assert prompt not in file.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "URL", "--concurrency", "many"], "--concurrency"),
        (["diagnose", "URL", "--pid", "99999999"], "no such process"),
        (["diagnose", "URL", "--out", "."], "never overwritten"),
        (["diagnose", "URL", "--out", "file/run"], "cannot write"),
        (["report", "nowhere"], "does not exist"),
        (["report", "file"], "manifest.json"),
    ],
)
def test_bad_input_is_status_2_before_any_load(mock, tmp_path, arguments, message):
    (tmp_path / "file").touch()
    done = stallscope(*(mock.url if argument == "URL" else argument for argument in arguments))
    assert done.returncode == 2
    assert message in done.stderr
    assert not mock.bodies


@pytest.mark.parametrize(
    ("number", "status", "ending"),
    [
        (signal.SIGINT, 130, "interrupted"),
        (signal.SIGTERM, 130, "interrupted"),
        (signal.SIGKILL, -9, "recorder-gone"),
    ],
)
def test_a_stopped_recorder_leaves_a_run_that_says_so(mock, tmp_path, number, status, ending):
    command = [*COMMAND, "diagnose", mock.url, "--duration", "100", "--out", "run", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as recorder:
        wait_for_outcomes(tmp_path / "run", 3)
        recorder.send_signal(number)
        printed, _ = recorder.communicate(timeout=60)
    assert recorder.returncode == status
    assert number == signal.SIGKILL or json.loads(printed)["cut_short"]
    result = stallscope_json("report", "run")
    assert (result["ending"], result["stages"][0]["requests"]["failed"]) == (ending, 0)
    assert result["stages"][0]["requests"]["ok"] >= 2
    assert "cut short" in stallscope("report", "run", "--no-html").stdout


@pytest.mark.needs("mount")
def test_a_full_disk_stops_the_load_and_keeps_the_run(mock, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=160k", "tmpfs", disk], check=True)
    try:
        stallscope_json("diagnose", mock.url, "--duration", 100, "--out", disk / "run", status=2)
        result = stallscope_json("report", disk / "run")
    finally:
        subprocess.run(["umount", disk], check=True)
    assert result["ending"] == "write-failed"
    assert result["stages"][0]["requests"]["ok"] > 0
    assert any("report.html was not written" in warning for warning in result["warnings"])


def test_help_imports_nothing_heavy():
    check = """import sys
from stallscope.cli.main import app
app(["diagnose", "--help"], standalone_mode=False)
print({"numpy", "pyarrow", "plotly", "rich", "msgspec", "pydantic"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", check], text=True).endswith("\nset()\n")
