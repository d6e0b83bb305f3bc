"""Every secret here holds the word "planted", which no file that we write may hold."""

import json
import sys
import tempfile
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from stallscope import Load, ServerError, diagnose, experiment, explain, export, watch
from stallscope.engines.credentials import hide, named_secrets, secrets_in
from stallscope.engines.echoes import only_common_words, without_echo
from stallscope.experiments.commands import without_secrets
from stallscope.lab.servers import free_port

FORMATS = ("perfetto", "csv", "markdown", "vllm", "otlp")
FLAGS = [
    *("--api-key", "planted-flag", "--hf-token=planted-joined"),
    *("--store", "https://me:planted-password@store/x?sig=planted-query"),
    *("--extra", '{"access_token": "planted-json"}'),
]


@pytest.fixture(autouse=True)
def _planted(monkeypatch, tmp_path):
    for name in ("HF_TOKEN", "DATABASE", "STALLSCOPE_API_KEY"):
        monkeypatch.setenv(name, f"planted-in-{name.lower()}")
    Path("logs").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "logs"))
    Path("prompts.jsonl").write_text(json.dumps({"prompt": "Dear plantedprompt, hello"}))


def server(port, *more):
    script = Path(__file__).with_name("indiscreet.py")
    return [sys.executable, str(script), str(port), *FLAGS, *more]


def leaks(folder):
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    assert files
    return [file for file in files if b"planted" in (file.name.encode() + file.read_bytes())]


def test_a_launched_run_and_its_exports_hold_none():
    port, body = free_port(), {"user": "planted-body"}
    load = Load(dataset="prompts.jsonl", requests=4, output_tokens=3, warmup=0, extra_body=body)
    headers = {"X-Team": "planted-header"}
    result = diagnose(f"127.0.0.1:{port}", load, launch=server(port), headers=headers, out="run")
    assert any("invalid input" in warning for warning in result.warnings)
    for form in FORMATS:
        export("run", form)
    assert "planted" not in repr(result)
    assert leaks("run") == []
    assert list(Path("logs").iterdir()) == []


def test_an_experiment_holds_none_even_of_a_start_that_failed():
    port = free_port()
    plan = {
        "hypothesis": "It helps",
        "predicted_speedup": 2,
        "repeats": 1,
        "server": {"url": f"127.0.0.1:{port}", "command": server(port)},
        "workloads": {"w": {"dataset": "prompts.jsonl", "requests": 3, "warmup": 0}},
        "factors": {
            "way": {
                "levels": [
                    {"flags": "--crash --admin-key planted-level"},
                    {"env": {"LICENSE": "planted-env"}, "check": "env; echo planted-check"},
                ]
            }
        },
    }
    Path("plan.toml").write_text(tomli_w.dumps(plan))
    result = experiment("plan.toml", out="out")
    assert "ValueError: cannot use" in result.variants[1].failure.reason
    assert "planted" not in repr(result)
    assert leaks("out") == []


def test_the_log_of_a_failed_start_is_private_and_outside_the_run():
    port = free_port()
    with pytest.raises(ServerError) as caught:
        diagnose(f"127.0.0.1:{port}", launch=server(port, "--crash"), out="run")
    (log,) = Path("logs").absolute().iterdir()
    assert str(log) in str(caught.value) and not Path("run").exists()
    assert log.stat().st_mode & 0o077 == 0
    assert "cannot use" in caught.value.__notes__[0]
    assert "planted" not in log.read_text() + caught.value.__notes__[0]


def test_watching_and_explaining_keep_no_label_or_line(mock):
    page = b'vllm:num_requests_running{model_name="m",tenant="planted-label"} %d\n'
    mock.owner, mock.pages["/metrics"] = "vllm", page % 1
    watch(mock.url, duration=0.5, out="runs/watched")
    Path("now.prom").write_bytes(page % 2)
    Path("server.log").write_text(
        "INFO 01-01 10:00:00 [api_server.py:1] vLLM API server version 0.26.0\n"
        "INFO 01-01 10:00:00 [utils.py:2] non-default args: {'api_key': ['planted-key']}\n"
        "INFO 01-01 10:00:09 [logger.py:3] Received request 1: prompt: 'planted words'\n"
    )
    explain(["now.prom", "server.log"], out="runs/explained")
    assert leaks("runs") == []


def test_secrets_are_found_in_flags_variables_and_shell_lines():
    command = ["sh", "-c", "HF_TOKEN='a' serve --api-key b c --max-tokens 5 --hf-token=d model"]
    assert secrets_in(command, {"VLLM_API_KEY": "e", "HOME": "f"}) == set("abcde")


def test_a_plan_keeps_the_settings_of_a_command_and_none_of_its_secrets():
    settings = ["VLLM_ATTENTION_BACKEND=FLASHINFER", "vllm", "serve", "org/model"]
    settings += ["--limit-mm-per-prompt", '{"image": 2}', "--max-num-batched-tokens", "8192"]
    written = without_secrets(["env", "DB=planted-variable", *settings, *FLAGS])
    assert list(written[2 : 2 + len(settings)]) == settings
    assert "planted" not in " ".join(written)


def test_a_variables_value_is_shown_as_its_name():
    assert hide("no planted-in-database", named_secrets(())) == "no ${DATABASE}"


def test_an_error_keeps_its_own_words():
    error = "This model's maximum context length is 2048 tokens. However, you requested 4000"
    request = {"model": "m", "messages": [{"role": "user", "content": "the length of a river"}]}
    assert without_echo(error, json.dumps(request).encode()) == error


@given(st.text(max_size=20), st.text(max_size=20), st.sampled_from([str, ascii, json.dumps]))
def test_a_prompt_is_taken_out_however_it_is_quoted(before, after, quote):
    prompt = f"{before} planted {after}"
    error = f"invalid input: {quote(prompt)}"
    assert "planted" not in without_echo(error, json.dumps({"prompt": prompt}).encode())
    assert "planted" not in only_common_words(error)
