"""The probe in real vLLM on the CPU, whose environment has no stallscope: `make test-vllm`."""

import os
import re
import subprocess
from pathlib import Path

import psutil
import pytest

from stallscope import Load, diagnose
from stallscope.lab.faults import VLLM_FAULT_FLAGS, busy_loops, other_client, stopper, worker_fault
from stallscope.lab.processes import spare_cpu
from stallscope.lab.servers import (
    SMALL_CPU_CACHE,
    LabServer,
    free_port,
    vllm_cpu_command,
    vllm_cpu_server,
)
from stallscope.lab.timing import Timing, switched
from stallscope.lab.vllm_faults import BLOCK_HEADER
from stallscope.launch.plugin import probe_environment
from stallscope.observe.probe_reader import find_spools
from support import OF_A_SHARED_MACHINE, causes, checked

pytestmark = pytest.mark.vllm

BIN = Path(__file__).parents[2] / ".venv-vllm/bin"
SHORT = {"input_tokens": 8, "output_tokens": 12, "requests": 4}


def test_a_launched_server_with_too_small_a_cache():
    port = free_port()
    command = vllm_cpu_command(BIN / "vllm", *SMALL_CPU_CACHE, "--host=127.0.0.1", f"--port={port}")
    load = Load(
        endpoint="completions", concurrency=6, requests=8, input_tokens=20, output_tokens=60
    )
    diagnosis = checked(diagnose(f"127.0.0.1:{port}", load, launch=command, html=False))
    assert causes(diagnosis)[0] == "kv-preemption"
    assert diagnosis.steps > 120
    assert "kv-preemption" in {stall.cause for stall in diagnosis.stalls}
    assert not any(f"--port={port}" in p.cmdline() for p in psutil.process_iter())


def test_a_launched_server_is_profiled_after_the_measurement():
    port = free_port()
    command = vllm_cpu_command(BIN / "vllm", "--host=127.0.0.1", f"--port={port}")
    diagnosis = diagnose(f"127.0.0.1:{port}", Load(**SHORT), launch=command, profile=True)
    assert diagnosis.stages[0].requests.ok == SHORT["requests"]
    assert [(p.phase, p.count) for p in diagnosis.profile.trace.phases] == [
        ("prefill", 1),
        ("decode", SHORT["output_tokens"] - 1),
    ]
    assert diagnosis.profile.slowdown > 0


@pytest.mark.parametrize("choice", ["1", "auto"])
def test_the_probe_leaves_the_front_end_alone_and_records_behind_either(choice, monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", choice)
    with vllm_cpu_server(BIN / "vllm", probed=True) as server:
        diagnosis = run(server, requests=2)
        (selection,) = re.findall("Frontend selection.*", server.read_log())
    # The plugin that runs vLLM on a CPU is a general one, so `auto` comes to Python here.
    assert "stallscope" not in selection
    assert diagnosis.steps and not any("engine steps" in line for line in diagnosis.not_seen)
    assert any("Rust front end" in line for line in diagnosis.not_seen) == (choice == "1")


def test_a_torch_compilation_is_noted():
    script = (
        "import torch, torch._dynamo; from stallscope.probe.pauses import TorchCompiles\n"
        "part = TorchCompiles(); part.attach()\n"
        "twice = torch.compile(lambda x: 2 * x, backend='eager')\n"
        "twice(torch.ones(2)); twice(torch.ones(2)); part.detach()\n"
        "print([pause.name for pause in part.drain()])"
    )
    with probe_environment() as environment:
        printed = subprocess.check_output(
            [BIN / "python", "-c", script], env=os.environ | environment
        )
    assert printed.strip() == b"['torch.compile']"


@pytest.fixture(scope="module")
def server():
    with vllm_cpu_server(BIN / "vllm", *VLLM_FAULT_FLAGS, slots=10, probed=True) as server:
        yield server


def run(server, options=None, **load):
    return checked(diagnose(server.url, Load(**SHORT | load), html=False, **options or {}))


def engine(server):
    (engine,) = [p for p in psutil.Process(server.pid).children() if "EngineCor" in p.name()]
    return LabServer(server.url, engine.pid, server.log)


def test_healthy(server):
    diagnosis = run(server, concurrency=2)
    assert set(causes(diagnosis)) <= OF_A_SHARED_MACHINE
    assert not any("engine steps" in line for line in diagnosis.not_seen)
    assert sum(second.decode for second in diagnosis.device_seconds) > 0


def test_a_neighbour_that_samples_heavily(server):
    heavy = {"n": 8, "logprobs": 20, "temperature": 1.0}
    with other_client(server, input_tokens=60, output_tokens=8, sampling=heavy, pause_s=0.5):
        best = run(server).findings[0]
    assert best.cause == "heavy-sampling" and "n=8, logprobs=20" in best.culprit


def test_a_neighbours_long_prompts(server):
    with other_client(server, input_tokens=600, pause_s=0.5):
        diagnosis = run(server, requests=2)
    assert causes(diagnosis)[0] == "prefill-interference"
    stall = next(stall for stall in diagnosis.stalls if stall.cause == "prefill-interference")
    # The prompt is made without the model's tokenizer.
    tokens = re.fullmatch(r"another client's request .* \((\d+) prompt tokens\)", stall.culprit)[1]
    assert int(tokens) == pytest.approx(600, abs=5)


def test_a_blocked_event_loop(server):
    assert causes(run(server, {"headers": {BLOCK_HEADER: "900"}}))[0] == "frontend-bound"


def test_a_large_heap(server):
    with worker_fault(server, "collect_large_heap"):
        assert "gc-pause" in causes(run(server))


def test_too_few_slots(server):
    assert causes(run(server, concurrency=30, requests=30))[0] == "queueing"


def test_busy_neighbours(server):
    with busy_loops(spare_cpu(), 2):
        assert causes(run(server, requests=2)) == ["cpu-contention"]


def test_a_stopped_engine(server):
    with switched(stopper([engine(server).pid]), Timing(0.6, 0.6, repeats=True)):
        diagnosis = run(server)
    assert causes(diagnosis)[0] == "process-paused"
    assert diagnosis.unexplained_share < 0.1


def test_without_our_ids_the_steps_are_inferred(server):
    diagnosis = run(server, {"headers": {"X-Request-Id": "mine"}}, requests=2)
    assert diagnosis.steps and any("request id" in line for line in diagnosis.not_seen)


def test_a_full_disk_leaves_the_server_serving(server):
    (spool,) = find_spools([engine(server).pid])
    for number in range(200):
        segment = spool.directory / f"{number}.frames"
        segment.unlink(missing_ok=True)
        segment.symlink_to("/dev/full")
    for _ in range(2):
        diagnosis = run(server, requests=2)
        assert diagnosis.stages[0].requests.ok == 2
    assert server.read_log().count("No space left on device") == 1
    assert any("does not answer" in line for line in diagnosis.not_seen)
