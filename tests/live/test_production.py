"""Real llama.cpp as production has it: scraped by Prometheus, and as replicas behind nginx."""

import time
from datetime import datetime

import pytest
from monitoring import prometheus

from stallscope import Load, diagnose, history
from stallscope.lab.faults import cpu_quota, other_client
from stallscope.lab.proxies import balancer
from stallscope.lab.servers import llama_command, llama_server, serve
from support import OF_A_SHARED_MACHINE, causes

pytestmark = pytest.mark.llama

SHORT = {"input_tokens": 8, "output_tokens": 12, "warmup": 0}


@pytest.mark.needs("prometheus", "cpu-cgroup")
def test_history_dates_a_slow_engine_that_prometheus_scraped(tmp_path):
    with llama_server() as server:
        job = {"job_name": "llm", "static_configs": [{"targets": [server.url.partition("//")[2]]}]}
        config = {"global": {"scrape_interval": "2s"}, "scrape_configs": [job]}
        with (
            prometheus(tmp_path / "prometheus", config) as url,
            other_client(server, input_tokens=4, output_tokens=8, streams=2),
        ):
            # Prometheus takes 5 s to find its targets.
            time.sleep(18)
            with cpu_quota(server, 0.15):
                began_s = time.time()
                time.sleep(12)
            time.sleep(6)
            result = history(url, start="5m", html=False)
    worst = max(result.incidents, key=lambda one: one.lost_seconds)
    # Without cAdvisor, no series shows the quota.
    assert (worst.cause, result.assessment) == ("slow-steps", "slow")
    assert worst.slowdown > 2
    start_s = datetime.fromisoformat(worst.time).timestamp()
    assert start_s < began_s + 6 < start_s + worst.duration_s


@pytest.fixture(scope="module")
def pair():
    with serve(llama_command(), cpus={0}) as first, serve(llama_command(), cpus={1}) as second:
        yield first, second


def behind_nginx(replicas, weights=(), **load):
    with balancer(*replicas, weights=weights) as url:
        return diagnose(url, Load(**SHORT | load), metrics=[r.url for r in replicas], html=False)


@pytest.mark.needs("nginx")
def test_like_replicas_are_blamed_for_nothing_but_their_machine(pair):
    result = behind_nginx(pair, concurrency=2, requests=12)
    # A request that the sockets' counters do not place is in neither row.
    assert [one.name for one in result.replicas] == [one.url.partition("//")[2] for one in pair]
    assert min(one.requests for one in result.replicas) >= 3
    assert set(causes(result)) <= OF_A_SHARED_MACHINE | {"slow-replica"}


@pytest.mark.needs("nginx", "cpu-cgroup")
def test_a_slow_replica_is_named_with_its_own_cause(pair):
    with cpu_quota(pair[1], 0.2):
        result = behind_nginx(pair, concurrency=2, requests=8)
    first = result.findings[0]
    assert (first.cause, first.replica) == ("cpu-quota", pair[1].url.partition("//")[2])
    assert "slow-replica" in result.replicas[1].causes
