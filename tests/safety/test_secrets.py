"""Every secret here holds the word "planted", which no file that we write may hold."""

import json
import sys
import tempfile
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from stallscope import (
    Load,
    ServerError,
    bench,
    diagnose,
    dry_run,
    experiment,
    explain,
    export,
    watch,
)
from stallscope.engines.address import parse_address
from stallscope.engines.credentials import hide, named_secrets, secrets_in
from stallscope.engines.echoes import only_common_words, without_echo
from stallscope.engines.http_errors import explain_status, quote_error
from stallscope.engines.secret_words import redacted_url
from stallscope.experiments.commands import without_secrets
from stallscope.experiments.reading import read_plan
from stallscope.experiments.writing import write_plan
from stallscope.lab.servers import free_port
from stallscope.load.wire import response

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


def plan_file(server, factor):
    plan = {"hypothesis": "It helps", "predicted_speedup": 2, "repeats": 1, "server": server}
    plan |= {"workloads": {"w": {"requests": 2, "warmup": 0}}, "factors": {"f": factor}}
    Path("plan.toml").write_text(tomli_w.dumps(plan))
    return Path("plan.toml")


def test_a_key_in_the_urls_path_is_used_and_never_stored(mock):
    url, load = f"{mock.url}/openai/planted/v1", Load(requests=2, output_tokens=2)
    plan = plan_file({"url": url}, {"url": mock.url + "/{value}", "values": ["planted2"]})
    results = [
        diagnose(url, load, metrics=f"{mock.url}/planted1/metrics", out="runs/diagnosed"),
        watch(url, duration=0.5, out="runs/watched"),
        experiment(plan, out="runs/tried"),
        dry_run(plan),
    ]
    for form in FORMATS:
        export("runs/diagnosed", form)
    assert "/openai/planted/v1/chat/completions" in mock.paths
    assert results[0].url.startswith(f"{mock.url}/openai/[hidden-")
    assert "planted" not in repr(results) and leaks("runs") == []
    assert "planted" not in quote_error(parse_address(url), b"Cannot POST /openai/planted/v1")


@pytest.mark.parametrize("path", ["", "/api/v2", "/llm/team-a", "/serving-endpoints/qwen3"])
def test_an_ordinary_path_is_shown(path):
    assert redacted_url(f"http://host:1{path}") == f"http://host:1{path}"


@pytest.mark.parametrize("path", ["/key/abc", "/sk-abc1", "/x9Yq2", "/a%20b", "/t/123456789012"])
def test_any_other_is_not(path):
    assert path.rpartition("/")[2] not in redacted_url(f"host:1{path}")


@given(st.text())
def test_any_text_can_be_searched_as_a_url_or_a_flags_value(text):
    assert len(without_secrets(["--x", text, text], urls=[redacted_url(text)])) == 4


def test_a_plan_with_secrets_in_its_urls_runs_once_they_are_set(monkeypatch):
    command = ["serve", "--root-path", "/planted", "--served-model-name", "planted-header"]
    server = {"url": "host:1/planted", "metrics": "host:2/planted/metrics", "command": command}
    plan = read_plan(plan_file(server, {"flags": "--fast"}))
    write_plan(plan, Path("written/plan.toml"), {"planted-header"})
    assert leaks("written") == []
    monkeypatch.setenv("SECRET_1", "planted-header")
    monkeypatch.setenv("SECRET_2", "planted")
    again = read_plan(Path("written/plan.toml"))
    assert (again.url, again.metrics, again.command) == (plan.url, plan.metrics, plan.command)


@pytest.mark.parametrize(
    "words",
    [
        ["--license", "planted-1234"],
        ["--note=planted words"],
        ["--served-model-name", "planted7Hq2xK9v"],
        ["-k", "sk-planted-0123"],
        ["--otlp-traces-endpoint", "https://host/planted/v1/traces"],
        ["--config", '{"store": {"login": "planted-1", "port": 6379}}'],
        ["--config", '{"headers": {"a": "planted"}, "api_keys": ["x", "plantedtoo"]}'],
        ["--config", r'{"password": "planted\"\u00e9\/planted"}'],
        ["--config", json.dumps({"inner": json.dumps({"login": "planted-1"})})],
        ["--config", "{'login': 'planted-1'}"],
        ["--config.store.login=planted-1"],
        ["env", 'VLLM_EXTRA={"login": "planted-1"}', "serve"],
        ["sh", "-c", """serve --config '{"login": "planted 1"}' --license planted-2"""],
    ],
)
def test_a_secret_is_found_under_any_flag(words):
    assert "planted" not in " ".join(without_secrets(words))


def test_real_settings_are_no_secrets():
    command = """docker run --rm --gpus all --shm-size 16g -p 8000:8000 -v /data/hub:/models
        vllm/vllm-openai:v0.26.0 --model meta-llama/Llama-3.1-8B-Instruct --dtype bfloat16
        --revision 0e9e39f249a16976918f6564b8830bc894c89659 --tool-call-parser llama3_json
        --served-model-name Qwen2.5-0.5B-Instruct-Q4_K_M --host 0.0.0.0 --kv-cache-dtype fp8_e4m3
        --enforce-eager --cudagraph-capture-sizes 1,2,4,8,16,32,64,128 --scheduling-policy priority
        --compilation-config {"cudagraph_mode":"FULL_AND_PIECEWISE","custom_ops":["+rms_norm"]}
        --kv-transfer-config {"kv_connector":"NixlConnector","kv_role":"kv_both"}
        --hf-overrides {"architectures":["Qwen3ForCausalLM"]} --kv-cache-memory-bytes 17179869184
        -m vllm.entrypoints.openai.api_server -hf ggml-org/gemma-3-1b-it-GGUF:Q8_0 --numa distribute
        --spec-type ngram-simple --config serve.yaml --dist-init-addr head-node:5000""".split()  # noqa: SIM905
    assert list(without_secrets(command)) == command


def test_an_error_keeps_the_names_of_fields():
    said = (
        "Parameter 'cache_salt' must be at most 128 characters and must not contain '@', '/', "
        "'\\\\', or NUL. (parameter=cache_salt); guided_planning and stream_options conflict"
    )
    prompt = "salt, 128 characters, at most; planning must not be a parameter and or contain nul"
    request = {"prompt": prompt, "cache_salt": "a/salt"}
    body = json.dumps({"error": {"message": said, "param": "cache_salt"}}).encode()
    assert said in explain_status(parse_address("host"), 400, body, json.dumps(request).encode())
    assert only_common_words("invalid cache_salt") == "invalid cache_salt"


def test_a_very_short_key_leaves_an_error_readable():
    said = quote_error(parse_address("host", "a"), b"a bad header: Bearer a; invalid key a")
    assert said == "a bad header: Bearer [hidden]; invalid key [hidden]"


def test_only_the_failure_that_is_shown_is_searched(mock, monkeypatch):
    searched = []
    monkeypatch.setattr(response, "explain_status", lambda *told: searched.append(told) or "no")
    bench(mock.url, Load(model="unknown", requests=5), html=False)
    assert (len(mock.bodies), len(searched)) == (5, 1)
