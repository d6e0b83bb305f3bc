"""Real watches of llama.cpp and of a job. The analysis is given a run, never its name."""

import shutil

import pytest

from misses import assert_gains, outside_interval
from stallscope import analyse
from stallscope.run.reader import read_run
from stallscope.run.tables import Metric
from stallscope.signals.metrics import Metrics
from stallscope.timeline.gauges.concurrency import read_gauges
from support import cases_in, causes, unpack

CAUSES = {
    "healthy": [],
    "light": [],
    "idle": [],
    "idle-paused": [],
    "idle-quota": [],
    "restart": [],
    "job": [],
    "quota": ["cpu-quota"],
    "quota-makes-queue": ["cpu-quota"],
    "job-quota": ["cpu-quota"],
    "neighbour": ["cpu-contention"],
    "paused": ["process-paused"],
    "job-paused": ["process-paused"],
    "one-slot": ["queueing"],
}
# By the client. A job has none.
MEASURED = {
    "quota": 3.91,
    "quota-makes-queue": 9.76,
    "neighbour": 2.19,
    "paused": 1.67,
    "one-slot": 0.92,
}


@pytest.fixture(scope="module")
def watches(tmp_path_factory):
    return unpack("watch", tmp_path_factory.mktemp("watches"))


@pytest.fixture
def watched(watches, tmp_path):
    return lambda name: analyse(shutil.copytree(watches / name, tmp_path / name), html=False)


@pytest.mark.parametrize("name", cases_in("watch"))
def test_only_the_injected_cause_is_named(watched, name):
    assert causes(watched(name)) == CAUSES[name]


def test_the_predicted_gains_are_near_the_clients(watched):
    faulty = [name for name in cases_in("watch") if CAUSES[name] and not name.startswith("job")]
    best = {name: watched(name).findings[0] for name in faulty}
    gains = {name: (best[name].predicted_speedup, MEASURED[name]) for name in faulty}
    assert_gains(gains, within=0.2, misses={})
    assert outside_interval(best, MEASURED) == set()


def test_more_slots_gain_what_a_server_with_them_did(tmp_path):
    """Of `benchmarks/watched_queues.py`. SGLang has 13 streams, and the others a rate."""
    measured = {"llama.cpp-111": 0.70, "vllm-cpu-102": 2.18, "sglang-101": 1.73}
    folder = unpack("watched-queues", tmp_path)
    best = {name: analyse(folder / name, html=False).findings[0] for name in measured}
    gains = {name: (best[name].predicted_speedup, gain) for name, gain in measured.items()}
    assert_gains(gains, within=0.2, misses={})
    assert outside_interval(best, measured) == set()
    assert [name for name in best if "add a replica" in best[name].advice] == ["llama.cpp-111"]
    assert min(one.predicted_ttft_speedup for one in best.values()) >= 1


def test_a_request_whose_end_the_gauges_show_late_ends_once(tmp_path):
    folder = unpack("watched-queues", tmp_path) / "sglang-101"
    metrics = Metrics(read_run(next(folder.rglob(f"{Metric.table}.arrows")).parent))
    assert read_gauges(metrics).left[-1] == pytest.approx(metrics.gained("e2e_s.count"), abs=1)


def test_each_pause_is_an_incident(watched):
    incidents = watched("paused").incidents
    assert [incident.cause for incident in incidents] == ["process-paused"] * 3
    assert [incident.duration_s for incident in incidents] == pytest.approx([1.5] * 3, abs=0.2)


def test_tokens_are_counted_across_a_restart(watched):
    result = watched("restart")
    assert (result.coverage.restarts, result.stages[0].output_tokens) == (1, 2 * 4 * 24)


def test_each_fault_of_a_server_on_a_gpu_is_an_incident(tmp_path):
    """Of `benchmarks/on_call.py`, without the probe. Each fault lasted 18 s."""
    result = analyse(unpack("watch-h200", tmp_path) / "run", html=False)
    named = ["process-paused", "gpu-contention", "failed-requests", "prefill-interference"]
    assert [one.cause for one in result.incidents] == named
    assert [one.start_s for one in result.incidents] == pytest.approx([36, 72, 108, 144], abs=1.5)
    assert [one.duration_s for one in result.incidents] == pytest.approx([18] * 4, abs=1.5)
    assert result.incidents[2].failed_requests == 59
    # Its four streams got 484 tokens a second, and otherwise 990.
    assert result.incidents[1].lost_seconds == pytest.approx(4 * 18 * (1 - 484 / 990), rel=0.1)
