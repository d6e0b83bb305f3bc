"""Real engines whose answers came whole, or that turned requests away. The machine was shared."""

import pytest

from stallscope import analyse
from support import OF_A_SHARED_MACHINE, causes, unpack


@pytest.fixture(scope="module")
def diagnosed(tmp_path_factory):
    runs = unpack("unstreamed", tmp_path_factory.mktemp("unstreamed"))
    return lambda name: analyse(runs / name)


@pytest.mark.parametrize(
    ("name", "found", "assessment"),
    [
        ("llama-messages-ungauged-remote", ["queueing"], "slow"),
        ("llama-embeddings-16-streams", ["queueing"], "slow"),
        ("vllm-rerank-3-streams-remote", ["queueing"], "slow"),
        ("vllm-probed-full-queue-remote", ["turned-away", "queueing"], "failing"),
    ],
)
def test_the_cause_is_found_and_the_budget_is_the_requests_time(diagnosed, name, found, assessment):
    result = diagnosed(name)
    assert [cause for cause in causes(result) if cause not in OF_A_SHARED_MACHINE] == found
    assert result.assessment == assessment
    (stage,) = result.stages
    assert not stage.ttft_ms.count and {one.predicted_ttft_speedup for one in result.findings} <= {
        1
    }
    total_s = stage.e2e_ms.mean * stage.requests.ok / 1000
    assert sum(line.seconds for line in result.budget) == pytest.approx(total_s, rel=0.01)
    assert not any("outside the engine" in warning for warning in result.warnings)


def test_a_queue_of_inputs_gets_more_slots_and_little_gain_on_a_cpu(diagnosed):
    result = diagnosed("llama-embeddings-16-streams")
    assert result.remedies[0].changes[0].flags[:2] == ("--parallel", "16")
    assert result.findings[0].lost_share == pytest.approx(12 / 16, abs=0.12)
    assert result.findings[0].predicted_speedup < 1.2
    assert any("open requests" in line for line in result.not_seen)


def test_being_turned_away_names_the_engines_limit(diagnosed):
    finding = diagnosed("vllm-probed-full-queue-remote").findings[0]
    assert "13 of 20 requests (13 HTTP 503)" in finding.evidence and "5 at once" in finding.evidence
    assert "--max-num-queued-reqs" in finding.advice
