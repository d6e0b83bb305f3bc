"""Slowdowns of vLLM 0.36 on an H200, diagnosed again. The rules were developed on these."""

import dataclasses

import pytest
from msgspec.structs import replace

from misses import assert_gains
from stallscope import analyse
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.lab.scoring.api import score_stored
from stallscope.lab.scoring.levels import LAUNCHED
from stallscope.run.reader import read_run
from support import cases_in, unpack

pytestmark = pytest.mark.xdist_group("random-gpu")

# The findings when launched, and how the first one's culprit begins.
FOUND = {
    "blocking": (["debug-mode"], "CUDA_LAUNCH_BLOCKING=1"),
    # A plugin in the sampler, for which the GPU waits between two of the probe's events.
    "d-0": (["host-work"], "rwzalzx.hooks.wrap.xfzfqbl"),
    # This recording has no options, so none is named.
    "o-prefill-schedule-interval": (["queueing"], ""),
    "vllm-gpu-7020": ([], ""),
    "vllm-gpu-7068": (["launch-bound"], "--max-cudagraph-capture-size 1"),
    # Chunks of 4 tokens, in steps that are each quicker than a healthy prefill.
    "vllm-gpu-7111": (["small-prefill-chunks"], "--long-prefill-token-threshold 4"),
    # Its host's speed was measured.
    "vllm-gpu-9000": (["host-work"], "sucgzck.hooks.wrap.fsvmzbx"),
}
MISSED_GAINS = {"d-0": 0.741, "vllm-gpu-7068": 0.652}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack("lab-random-gpu", tmp_path_factory.mktemp("random-gpu"))


def diagnosed(stored, name):
    return analyse(stored / name / "run", html=False)


def test_no_case_is_left_out():
    assert cases_in("lab-random-gpu") == sorted(FOUND)


@pytest.mark.parametrize("name", FOUND)
def test_the_finding_names_the_culprit(stored, name):
    result, (causes, culprit) = diagnosed(stored, name), FOUND[name]
    assert [one.cause for one in result.findings] == causes
    assert result.assessment == ("slow" if causes else "healthy")
    assert all((one.culprit or "").startswith(culprit) for one in result.findings)


def test_no_slowdown_is_healthy_at_any_level_and_the_gains_are_near(stored):
    cases = zip(sorted(FOUND), score_stored([stored]).cases, strict=True)
    slow = {name: case for name, case in cases if case.truth.culprits}
    assert len(slow) == 6
    assert not any(a.assessment == "healthy" for c in slow.values() for a in c.answers.values())
    gains = {n: (c.answers[LAUNCHED].predicted_speedup, c.truth.gain) for n, c in slow.items()}
    assert_gains(gains, within=0.2, misses=MISSED_GAINS)


def test_a_missing_graph_has_a_remedy_with_its_flag(stored):
    (remedy,) = (
        r for r in diagnosed(stored, "vllm-gpu-7068").remedies if r.cause == "launch-bound"
    )
    assert [change.drop for change in remedy.changes] == [("--max-cudagraph-capture-size",)]


def test_a_scheduler_that_passes_requests_over_is_given_no_more_slots(stored):
    result = diagnosed(stored, "o-prefill-schedule-interval")
    assert "had a free slot" in result.findings[0].evidence
    assert "queueing" not in [remedy.cause for remedy in result.remedies]


def on_host(run, *host_work_us):
    hardware = replace(run.manifest.hardware, host_work_us=host_work_us)
    manifest = replace(run.manifest, hardware=hardware)
    return Analysis(dataclasses.replace(run, manifest=manifest), "")


def test_a_host_bound_step_is_judged_by_the_hosts_speed(stored):
    run = read_run(stored / "vllm-gpu-7020" / "run")
    assert on_host(run, 138).diagnose().assessment == "healthy"
    assert on_host(run, 100).diagnose().assessment == "unknown"
    assert on_host(run, 50).diagnose().assessment == "slow"


def test_the_steps_excess_corrects_few_samples_only_within_their_error(stored):
    run = read_run(stored / "d-0" / "run")
    sampled, usual, far = (
        on_host(run, *us).seen.account.code[0].share for us in ((), (240,), (24,))
    )
    assert sampled < usual < far < sampled + 0.2


def test_a_launched_server_gets_a_kernel_window_and_its_variable_named(tmp_path):
    result = analyse(unpack("launched-h200", tmp_path) / "launched", html=False)
    assert [(one.cause, one.culprit.split(",")[0]) for one in result.findings] == [
        ("debug-mode", "CUDA_LAUNCH_BLOCKING=1")
    ]
    assert "matmul" in [one.term for one in result.step_costs]
