"""`diagnose --log FILE`, and what is taken from the server's environment."""

import json
import shutil
from pathlib import Path

import pytest

from stallscope import InputError, Load, analyse, diagnose
from stallscope.engines.variables import slowing_variables
from stallscope.lab.downloads import fetch_gguf, fetch_llama_server
from stallscope.lab.servers import free_port
from support import causes, stallscope

GRAPH = Path(__file__).parent / "logs" / "vllm-gpu-graph.txt.gz"
SHORT = Load(concurrency=1, requests=1, input_tokens=4, output_tokens=3, warmup=0)


def test_the_start_is_shown_apart_and_stays_with_the_run(mock):
    shutil.copy(GRAPH, "log.gz")
    done = stallscope("diagnose", mock.url, "--requests", 1, "--log", "log.gz", "--out", "run")
    assert "Start-up took 100.0 s" in done.stdout and "cold-compile" in done.stdout
    assert "cold-compile" in Path("run/report.html").read_text()
    assert "qwen" not in Path("run/manifest.json").read_text()
    Path("log.gz").unlink()
    again = analyse("run", html=False)
    assert causes(again.startup) == ["cold-compile"] and "cold-compile" not in causes(again)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"log": "absent"}, "cannot read absent"),
        ({"log": "."}, r"cannot read \."),
        ({"log": __file__}, "no start-up or serving line"),
        ({"log": GRAPH}, "a log of vllm, but the server is llama.cpp"),
        ({"log": GRAPH, "launch": ["true"]}, "already runs"),
    ],
)
def test_a_bad_log_is_refused_before_any_load(mock, options, message):
    mock.owner = "llamacpp"
    with pytest.raises(InputError, match=message):
        diagnose(mock.url, SHORT, out="run", **options)
    assert not mock.bodies and not Path("run").exists()


def test_only_listed_variables_that_are_on_are_kept():
    environment = {"CUDA_LAUNCH_BLOCKING": "1", "NCCL_P2P_DISABLE": "0", "HF_TOKEN": "1"}
    environment |= {"NCCL_DEBUG": "INFO", "VLLM_LOGGING_LEVEL": "debug"}
    kept = {setting.name: setting.in_effect for setting in slowing_variables(environment)}
    assert kept == {"CUDA_LAUNCH_BLOCKING": "on", "VLLM_LOGGING_LEVEL": "DEBUG"}


@pytest.mark.llama
def test_a_launched_server_needs_no_option():
    port = str(free_port())
    command = ["env", "CUDA_LAUNCH_BLOCKING=1", str(fetch_llama_server()), "--port", port]
    command += ["--model", str(fetch_gguf()), "--threads", "1", "--ctx-size", "512", "--offline"]
    startup = diagnose(f"127.0.0.1:{port}", SHORT, launch=command, out="run", html=False).startup
    manifest = json.loads(Path("run/manifest.json").read_text())
    assert [part.phase for part in startup.phases] == ["weight-load", "warm-up", "other"]
    assert startup.total_s >= manifest["server"]["ready_after_s"] - 0.01
    assert manifest["server"]["weight_bytes"] == pytest.approx(fetch_gguf().stat().st_size, 0.05)
    assert manifest["log"]["storage_read_bytes"] is not None
    assert "CUDA_LAUNCH_BLOCKING" in [setting.name for setting in startup.settings]
