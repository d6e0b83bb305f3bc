"""Real vLLM on the CPU, whose engine is a child of the listening process: `make test-vllm`."""

from pathlib import Path

import pytest
from counters import counter

from stallscope import Load, bench, diagnose
from stallscope.lab.cgroups import tree_of
from stallscope.lab.faults import busy_loops, cpu_quota, other_client, stopper
from stallscope.lab.processes import spare_cpu
from stallscope.lab.servers import vllm_cpu_server
from stallscope.lab.timing import Timing, switched
from support import OF_A_SHARED_MACHINE, causes, checked

pytestmark = pytest.mark.vllm

VLLM = Path(__file__).parents[2] / ".venv-vllm/bin/vllm"


@pytest.fixture(scope="module")
def server():
    with vllm_cpu_server(VLLM, slots=2) as server:
        yield server


def run(server, **load):
    load = {"input_tokens": 8, "output_tokens": 12, "requests": 2} | load
    return checked(diagnose(server.url, Load(**load), html=False))


def test_healthy(server):
    diagnosis = run(server, requests=3)
    assert set(causes(diagnosis)) <= OF_A_SHARED_MACHINE
    assert diagnosis.engine_histograms["e2e_s"].count == 3


def test_a_mixtures_tokens_match_the_servers_counter(server):
    sampling = {"n": 8, "temperature": 1.0, "logprobs": True, "top_logprobs": 20}
    mix = {"chat": {}, "heavy": {"requests": 1, "extra_body": sampling}}
    before = counter(server, "vllm:generation_tokens_total")
    load = Load(mix=mix, concurrency=2, requests=4, input_tokens=8, output_tokens=6)
    (stage,) = bench(server.url, load, html=False).stages
    assert [part.output_tokens for part in stage.classes] == [3 * 6, 8 * 6]
    assert counter(server, "vllm:generation_tokens_total") - before == stage.output_tokens


def test_the_prefix_cache_is_hit_only_when_asked(server):
    def hit_share(cache):
        load = Load(requests=2, input_tokens=300, output_tokens=2, seed=1, cache=cache)
        return bench(server.url, load, html=False).prefix_cache.hit_share

    assert [hit_share(cache) for cache in ("auto", "auto", "cold")] == [0, 0, 0]
    assert hit_share("warm") > 0.7


def test_busy_neighbours(server):
    with busy_loops(spare_cpu(), 2):
        diagnosis = run(server)
    assert causes(diagnosis) == ["cpu-contention"]
    assert "VLLM::EngineCor" in diagnosis.findings[0].evidence


@pytest.mark.needs("cpu-cgroup")
def test_quota(server):
    with cpu_quota(server, 0.3):
        assert causes(run(server))[0] == "cpu-quota"


def test_too_few_slots(server):
    assert causes(run(server, concurrency=6, requests=12))[0] == "queueing"


def test_another_clients_long_prompts(server):
    with other_client(server, input_tokens=600, pause_s=0.5):
        assert causes(run(server))[0] == "prefill-interference"


def test_two_data_parallel_engines_are_reported_apart():
    flags = "--data-parallel-size=2", "--distributed-executor-backend=uni"
    with vllm_cpu_server(VLLM, *flags, slots=2) as server:
        second = [one.pid for one in tree_of(server.pid) if one.cmdline()[0].endswith("Core_DP1")]
        load = Load(concurrency=2, requests=8, input_tokens=8, output_tokens=12)
        with switched(stopper(second), Timing(0.5, 0.5, repeats=True)):
            diagnosis = diagnose(server.url, load, html=False)
    assert [one.name for one in diagnosis.replicas] == ["engine 0", "engine 1"]
    assert ("process-paused", "engine 1") in [(f.cause, f.replica) for f in diagnosis.findings]
    assert "process-paused" not in diagnosis.replicas[0].causes
