"""`experiment` and `--prove` on real llama.cpp.

A slot has 256 tokens, so it refuses the longest prompt of the check, which is the slowest.
"""

import shutil
from pathlib import Path

import gguf
import pytest
import tomli_w

from stallscope import Load, analyse, bisect, diagnose, experiment
from stallscope.lab.downloads import fetch_gguf, fetch_llama_server
from stallscope.lab.processes import spare_cpu
from stallscope.lab.servers import free_port

pytestmark = pytest.mark.llama


def server(*flags):
    port = free_port()
    command = [fetch_llama_server(), "-m", fetch_gguf(), "--offline", "--port", port, *flags]
    return f"127.0.0.1:{port}", list(map(str, command))


def test_damaged_weights_are_rejected_and_a_restart_passes():
    model = gguf.GGUFReader(shutil.copy(fetch_gguf(), "damaged.gguf"), "r+")
    next(t for t in model.tensors if t.name == "blk.12.ffn_down.weight").data[:] = 0
    url, command = server("-c", 512, "-np", 2, "-t", 2)
    plan = {
        "hypothesis": "Neither changes anything",
        "predicted_speedup": 1,
        "repeats": 1,
        "server": {"url": url, "command": command},
        "workloads": {"short": {"requests": 1, "endpoint": "completions", "output_tokens": 2}},
        "factors": {"model": {"levels": [{"flags": "-np 2"}, {"flags": "-m damaged.gguf"}]}},
    }
    Path("plan.toml").write_text(tomli_w.dumps(plan))
    _, restarted, damaged = experiment("plan.toml", html=False).variants
    assert (restarted.status, restarted.correctness.status) == ("result", "passed")
    assert set(restarted.correctness.parts) == {"prefill", "decode", "batch"}
    assert restarted.checks[0].standing == "confirmed"
    assert damaged.status == "wrong"


def test_too_many_threads_are_found_fixed_and_proved():
    url, command = server("-c", 256, "-np", 4, "--kv-unified", "-t", 24)
    load = Load(requests=6, warmup=1, input_tokens=2, output_tokens=4, endpoint="completions")
    pinned = ["taskset", "-c", str(spare_cpu()), *command]
    proof = diagnose(url, load, launch=pinned, prove=True, out="run").proof
    assert (proof.steps[0].cause, proof.steps[0].kept) == ("thread-oversubscription", True)
    assert proof.command.endswith("--threads 1")
    assert analyse("run").proof == proof
    Path("run/proof.json").unlink()
    judged = analyse("run", html=False).proof
    assert (judged.steps, judged.comparison) == (proof.steps, proof.comparison)
    assert "The command to use" in Path("run/report.html").read_text()


def test_bisect_finds_too_many_threads_among_harmless_flags():
    url, command = server("-c", 512, "-np", 1, "-t", 1)
    good = ["taskset", "-c", str(spare_cpu()), *command]
    bad = ["LLAMA_LOG_PREFIX=1", *good[:-1], "64", "--top-k", "7", "--no-mmap"]
    load = Load(requests=3, warmup=0, input_tokens=2, output_tokens=3, endpoint="completions")
    result = bisect(url, load, good=good, bad=bad, html=False)
    assert result.culprits[0].change == "-t 64"
    assert "-t 1" in result.mended and "-t 64" not in result.mended
