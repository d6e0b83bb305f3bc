"""Real watches of llama.cpp and of a job. The analysis is given a run, never its name."""

import shutil

import pytest

from stallscope import analyse
from support import causes, unpack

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
MEASURED_SPEEDUPS = {"quota": 3.91, "quota-makes-queue": 9.76, "neighbour": 2.19, "paused": 1.67}


@pytest.fixture(scope="module")
def watches(tmp_path_factory):
    return unpack("watch", tmp_path_factory.mktemp("watches"))


@pytest.fixture
def watched(watches, tmp_path):
    return lambda name: analyse(shutil.copytree(watches / name, tmp_path / "run"), html=False)


@pytest.mark.parametrize("name", CAUSES)
def test_only_the_injected_cause_is_named(watched, name):
    assert causes(watched(name)) == CAUSES[name]


@pytest.mark.parametrize("name", MEASURED_SPEEDUPS)
def test_the_interval_holds_the_clients_gain(watched, name):
    (finding,) = watched(name).findings
    assert finding.predicted_speedup_low < MEASURED_SPEEDUPS[name] < finding.predicted_speedup_high


def test_each_pause_is_an_incident(watched):
    incidents = watched("paused").incidents
    assert [incident.cause for incident in incidents] == ["process-paused"] * 3
    assert [incident.duration_s for incident in incidents] == pytest.approx([1.5] * 3, abs=0.2)


def test_tokens_are_counted_across_a_restart(watched):
    result = watched("restart")
    assert (result.coverage.restarts, result.stages[0].output_tokens) == (1, 2 * 4 * 24)
