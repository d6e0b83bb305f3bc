"""Real faults on real llama.cpp. A shared machine may add its own, so these assert on large
effects and on order; `stallscope lab run` measures how close the predictions come."""

import json
import os
import signal
import subprocess
from dataclasses import replace

import pytest
from counters import counter
from typer.testing import CliRunner

from stallscope import Load, bench, diagnose, predict
from stallscope.cli.main import app
from stallscope.lab import demo
from stallscope.lab.faults import busy_loops, cpu_quota, other_client
from stallscope.lab.processes import spare_cpu
from stallscope.lab.proxies import gateway
from stallscope.lab.servers import llama_server
from support import (
    COMMAND,
    OF_A_SHARED_MACHINE,
    causes,
    checked,
    conforming,
    stallscope_json,
    wait_for_outcomes,
)

pytestmark = pytest.mark.llama

SHORT = {"endpoint": "completions", "input_tokens": 4, "output_tokens": 16, "warmup": 0}


@pytest.fixture(scope="module")
def roomy():
    with llama_server() as server:
        yield server


@pytest.fixture(scope="module")
def narrow():
    with llama_server(slots=1) as server:
        yield server


def run(server, **load):
    return checked(diagnose(server.url, Load(**SHORT | load), html=False))


def test_a_server_left_alone_is_blamed_for_nothing_of_its_own(roomy):
    diagnosis = run(roomy, endpoint="chat", concurrency=2, requests=4)
    assert set(causes(diagnosis)) <= OF_A_SHARED_MACHINE
    assert diagnosis.stages[0].output_tokens == 64


def test_tokens_match_the_servers_counters(roomy):
    names = ("llamacpp:prompt_tokens_total", "llamacpp:tokens_predicted_total")
    before = [counter(roomy, name) for name in names]
    load = Load(concurrency=2, requests=4, input_tokens="4-12", output_tokens="4-12", cache="cold")
    (stage,) = bench(roomy.url, load, html=False).stages
    gained = [counter(roomy, name) - old for name, old in zip(names, before, strict=True)]
    assert gained == [4 * stage.input_length.real.mean, stage.output_tokens]


def test_busy_neighbours(roomy):
    with busy_loops(spare_cpu(), 2):
        diagnosis = run(roomy, requests=3)
    assert causes(diagnosis) == ["cpu-contention"]
    assert diagnosis.findings[0].predicted_speedup > 2
    assert "% of a CPU" in diagnosis.findings[0].evidence


@pytest.mark.needs("cpu-cgroup")
def test_a_quota_on_a_parent(roomy):
    with cpu_quota(roomy, 0.2, on_parent=True):
        diagnosis = run(roomy, requests=2)
    assert causes(diagnosis)[0] == "cpu-quota"
    assert "an ancestor" in diagnosis.findings[0].evidence


@pytest.mark.needs("cpu-cgroup")
def test_a_quota_that_never_throttles_is_not_blamed_for_neighbours(roomy):
    with cpu_quota(roomy, 1.5), busy_loops(spare_cpu(), 2):
        assert causes(run(roomy, requests=2)) == ["cpu-contention"]


def test_too_few_slots(narrow):
    diagnosis = run(narrow, concurrency=4, requests=8)
    (finding,) = [finding for finding in diagnosis.findings if finding.cause == "queueing"]
    assert finding.predicted_ttft_speedup > 2
    assert "--parallel" in finding.advice


def test_another_clients_long_prompts():
    with llama_server() as server, other_client(server, input_tokens=300, pause_s=0.2):
        assert causes(run(server, requests=1, output_tokens=24))[0] == "prefill-interference"


def test_two_replicas_behind_a_gateway_invent_no_other_client(roomy, narrow):
    with gateway(roomy, narrow) as url:
        diagnosis = checked(diagnose(url, Load(**SHORT, duration=4), html=False))
    assert not diagnosis.findings and diagnosis.assessment != "healthy"
    assert "Several engines" in diagnosis.warnings[0]


def test_a_wrong_key(monkeypatch):
    monkeypatch.setenv("STALLSCOPE_API_KEY", "wrong")
    with llama_server("--api-key", "right") as server:
        assert "rejected the API key" in stallscope_json("diagnose", server.url, status=3)["error"]


def test_the_servers_death(tmp_path):
    with llama_server(metrics=False) as server:
        command = [
            *COMMAND,
            "diagnose",
            server.url,
            "--duration",
            "100",
            "--output-tokens",
            "8",
            "--out",
            "run",
        ]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as recorder:
            wait_for_outcomes(tmp_path / "run", 2)
            os.kill(server.pid, signal.SIGKILL)
            assert recorder.wait(timeout=60) == 3
    result = stallscope_json("report", "run")
    assert (result["ending"], result["cut_short"]) == ("server-gone", True)
    assert result["budget"]
    assert any("--metrics" in spot for spot in result["not_seen"])


def test_the_demo(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_LOAD", replace(demo._LOAD, duration=5))
    done = CliRunner().invoke(app, ["demo", "--out", "demo", "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    result = conforming(json.loads(done.stdout), ["demo"])
    assert result["disturbed"]["findings"][0]["cause"] == "cpu-contention"
    runs = (result[name] for name in ("healthy", "disturbed", "recovered"))
    before, during, after = (run["stages"][0]["e2e_ms"]["mean"] for run in runs)
    assert result["measured_speedup"] == pytest.approx(2 * during / (before + after))
    assert (tmp_path / "demo/disturbed/report.html").exists()


def test_a_prediction_is_checked_on_the_server(roomy):
    load = ("--endpoint", "completions", "--input-tokens", 40, "--output-tokens", 12)
    stage = ("--concurrency", 3, "--requests", 9)
    result = stallscope_json("predict", roomy.url, *load, *stage, "--fit-duration", 20, "--check")
    figures = {one["figure"]: one for one in result["check"]["figures"]}
    assert (result["recorded"]["slots"], result["recorded"]["batch_tokens"]) == (4, 2048)
    # A shared machine's speed may halve between the two. Recordings test the accuracy.
    assert 1 / 3 < figures["e2e_ms.mean"]["predicted"] / figures["e2e_ms.mean"]["measured"] < 3


def test_a_cache_that_the_slots_share_is_not_filled_by_the_fit_and_fails_the_predicted_requests():
    load = {"endpoint": "completions", "input_tokens": 100, "output_tokens": 24, "requests": 4}
    with llama_server("--parallel", "-1", "--ctx-size", "256") as server:
        asked = load | {"concurrency": (2, 4)}
        result = predict(server.url, asked, fit_duration=15, html=False)
        assert "exceeded" not in server.read_log()
        measured = bench(server.url, Load(**asked), html=False)
    assert result.recorded.kv_tokens == 256
    for stages in (result.stages, measured.stages):
        assert [bool(stage.requests.failed) for stage in stages] == [False, True]
    assert "ends all running requests" in result.warnings[0]
    assert not predict(result.run, {"concurrency": 4}, kv_tokens=512).stages[0].requests.failed


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("endpoint", ["chat", "responses", "messages"])
def test_every_api_is_read_with_the_servers_own_counts(roomy, endpoint, stream):
    load = Load(
        endpoint=endpoint, stream=stream, requests=2, turns=2, input_tokens=2, output_tokens=2
    )
    (stage,) = bench(roomy.url, load, html=False).stages
    assert stage.token_sources == {"server": 2} and stage.ttft_ms.count == 2 * stream
    assert stage.input_length.real.max > stage.input_length.real.mean > 2


def test_embeddings_queue_behind_other_requests_and_not_behind_their_own_inputs():
    load = Load(endpoint="embeddings", input_tokens=4, duration=3, warmup=0)
    with llama_server("--embeddings", "--pooling", "mean", slots=2) as server:
        alone, crowded = (
            diagnose(server.url, replace(load, **more), html=False)
            for more in ({"inputs": 8}, {"concurrency": 8})
        )
    assert "queueing" in causes(crowded) and "queueing" not in causes(alone)
    assert alone.assessment != "healthy" and alone.stages[0].input_tokens_per_s > 0
