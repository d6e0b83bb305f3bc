"""Real vLLM on the CPU, whose engine is a child of the listening process: `make test-vllm`."""

from pathlib import Path

import pytest

from stallscope import Load, diagnose
from stallscope.lab.faults import busy_loops, can_set_quota, cpu_quota, other_client
from stallscope.lab.processes import spare_cpu
from stallscope.lab.servers import vllm_cpu_server
from support import causes, checked

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def server():
    with vllm_cpu_server(Path(__file__).parents[2] / ".venv-vllm/bin/vllm", slots=2) as server:
        yield server


def run(server, **load):
    load = {"input_tokens": 8, "output_tokens": 12, "requests": 2} | load
    return checked(diagnose(server.url, Load(**load), html=False))


def test_healthy(server):
    diagnosis = run(server, requests=3)
    assert set(causes(diagnosis)) <= {"cpu-contention"}
    assert diagnosis.engine_histograms["e2e_s"].count == 3


def test_busy_neighbours(server):
    with busy_loops(spare_cpu(), 2):
        diagnosis = run(server)
    assert causes(diagnosis) == ["cpu-contention"]
    assert "VLLM::EngineCor" in diagnosis.findings[0].evidence


@pytest.mark.skipif(not can_set_quota(), reason="making cgroups needs root")
def test_quota(server):
    with cpu_quota(server, 0.3):
        assert causes(run(server))[0] == "cpu-quota"


def test_too_few_slots(server):
    assert causes(run(server, concurrency=6, requests=12))[0] == "queueing"


def test_another_clients_long_prompts(server):
    with other_client(server, input_tokens=600, pause_s=0.5):
        assert causes(run(server))[0] == "prefill-interference"
