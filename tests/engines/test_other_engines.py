"""SGLang's pages as its source writes them, and Ollama's as 0.24.0 sent them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from stallscope import Load, diagnose
from stallscope.engines import llamacpp, ollama, sglang, vllm
from stallscope.observe import tree
from stallscope.run.manifest import Server
from stallscope.run.startup import Setting

SHORT = Load(concurrency=1, requests=2, output_tokens=3, warmup=0)
INFO = {
    "api_key": "hush-hush",
    "version": "0.5.9",
    "tp_size": 2,
    "attention_backend": "triton",
    "disable_cuda_graph": True,
    "disable_radix_cache": False,
    "internal_states": [{"effective_max_running_requests_per_dp": 48}] * 2,
}
METRICS = b"""\
sglang:num_running_reqs{dp_rank="0",model_name="m"} 3.0
sglang:num_running_reqs{dp_rank="1",model_name="m"} 4.0
sglang:num_retracted_reqs{model_name="m"} 9.0
sglang:num_retracted_requests_total{model_name="m"} 2.0
sglang:queue_time_seconds_sum{model_name="m"} 1.5
"""


@pytest.mark.parametrize("route", ["/server_info", "/get_server_info"])
def test_sglang_is_recognised_and_its_key_is_not_stored(mock, route):
    mock.owner, mock.pages = "sglang", {route: json.dumps(INFO).encode(), "/metrics": METRICS}
    result = diagnose(mock.url, SHORT, out="run", html=False)
    stored = Path("run/manifest.json").read_text()
    server = json.loads(stored)["server"]
    assert (server["engine"], server["version"], server["slots"]) == ("sglang", "0.5.9", 96)
    assert "hush" not in stored and mock.bodies[0]["ignore_eos"]
    assert result.startup.settings[0] == Setting("cuda_graphs", "none", may_slow=True)
    assert any("--log FILE" in line for line in result.not_seen)


@pytest.mark.parametrize(
    ("command", "fell_back"),
    [
        ("--model-path m --attention-backend fa3", ["attention_backend", "cuda_graphs"]),
        ("--model-path m --attention-backend=triton --disable-cuda-graph", []),
        ("--model-path m --config options.yaml", []),
        ("", []),
    ],
)
def test_sglang_fell_back_only_from_what_its_command_shows(command, fell_back):
    found = sglang.ENGINE.in_effect(command.split(), "m", lambda path: json.dumps(INFO).encode())
    assert [setting.name for setting in found if setting.fell_back] == fell_back


@pytest.mark.parametrize("engine", [sglang.ENGINE, ollama.ENGINE])
@pytest.mark.parametrize("page", [None, b"<html>", b"[]", b'{"models": 1}', b'{"a": "\xff"}'])
def test_a_route_that_answers_something_else_says_nothing(engine, page):
    assert list(engine.in_effect([], "m", lambda path: page)) == []


@pytest.mark.parametrize("engine", [vllm.ENGINE, llamacpp.ENGINE, sglang.ENGINE, ollama.ENGINE])
@pytest.mark.parametrize(
    "page", [b'{"version": "\xff", "build_info": "\xff"}', b'{"a":' * 10**5], ids=["bytes", "deep"]
)
def test_a_malformed_reply_leaves_the_version_unknown(engine, page):
    assert engine.describe(Server("url", engine.name), lambda path: page).version is None


@pytest.mark.parametrize(
    ("on_gpu", "expected"), [(60, [("40%", True)]), (0, [("100%", False)]), (100, [])]
)
def test_ollama_says_how_much_of_the_model_is_on_the_cpu(mock, on_gpu, expected):
    loaded = [
        {"name": "mock:latest", "size": 100, "size_vram": on_gpu},
        {"name": "another:latest", "size": 100, "size_vram": 10},
    ]
    mock.owner, mock.pages = "library", {"/api/ps": json.dumps({"models": loaded}).encode()}
    result = diagnose(mock.url, SHORT, html=False)
    found = result.startup.settings if result.startup else ()
    assert (result.engine, [(s.in_effect, s.fell_back) for s in found]) == ("ollama", expected)


def test_a_child_that_comes_later_and_then_opens_a_gpu_is_the_engine(monkeypatch):
    opened, rows = set(), []
    monkeypatch.setattr(tree, "_accelerator_devices", lambda pid: opened)
    watched = tree.ProcessTree(os.getpid(), {})
    with subprocess.Popen([sys.executable, "-c", "open(0).read()"], stdin=subprocess.PIPE) as child:
        watched.sample(rows.append)
        opened.add("/dev/nvidia0")
        watched.sample(rows.append)
        assert child.pid in watched.engine_pids()
    assert [row.uses_accelerator for row in rows if row.pid == child.pid] == [False, True]
