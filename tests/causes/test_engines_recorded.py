"""Real recordings of vLLM 0.36 on an H200 and a CPU, of SGLang 1.0.1, and of several engines."""

from dataclasses import replace

import pytest

from stallscope import analyse
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.run.experiment import Change
from stallscope.run.reader import read_run
from stallscope.run.tables import Metric
from support import causes, unpack, warns

# Replays that are more than the usual 3% off their run.
REPLAY_MISSES = {"h200-8b-steps-of-64": 0.051, "sglang-small-kv": 0.031}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return unpack("engines", tmp_path_factory.mktemp("engines"))


@pytest.mark.parametrize(
    ("name", "assessment", "found", "words"),
    [
        (
            "h200-8b",
            "healthy",
            [],
            "which is normal: a decode step takes 4.66 ms, 1.0x the 4.86 ms",
        ),
        ("h200-8b-long-prompts", "healthy", [], "which is normal"),
        # These take 8.4 and 2.8 times as long as the two above.
        ("h200-8b-cpu-offload", "slow", ["weights-on-host"], "within reach"),
        ("h200-8b-steps-of-64", "slow", ["small-prefill-chunks"], "within reach"),
        ("h200-0.5b-eager", "slow", ["launch-bound"], "within reach"),
        ("sglang-healthy", "unknown", [], "whether that speed is normal is not known"),
        ("sglang-small-kv", "slow", ["kv-preemption"], "within reach"),
    ],
)
def test_the_assessment_and_its_words(runs, name, assessment, found, words):
    diagnosis = analyse(runs / name, html=False)
    assert (diagnosis.assessment, causes(diagnosis)) == (assessment, found)
    assert words in diagnosis.verdict
    assert diagnosis.replay_error == pytest.approx(REPLAY_MISSES.get(name, 0.015), abs=0.015)
    assert assessment != "slow" or diagnosis.limit is None


@pytest.mark.parametrize(
    ("name", "words", "change"),
    [
        ("h200-8b-cpu-offload", "51 GB/s over PCIe", Change(drop=("--cpu-offload-gb",))),
        ("h200-8b-steps-of-64", "A prefill takes", Change(("--max-num-batched-tokens", "2048"))),
    ],
)
def test_a_run_from_before_options_were_recorded_gets_a_remedy(runs, name, words, change):
    diagnosis = analyse(runs / name, html=False)
    assert words in diagnosis.findings[0].evidence
    assert [one.changes for one in diagnosis.remedies] == [(change,)]


def test_a_steps_kernels_are_split_by_class(tmp_path):
    terms = analyse(unpack("untuned-h200", tmp_path), html=False).step_costs
    decode = {one.term: one for one in terms if one.phase == "decode"}
    assert {"experts", "matmul", "elementwise"} <= decode.keys()
    assert max(decode.values(), key=lambda one: one.ms).term == "experts"
    assert 0 < decode["matmul"].floor_ms < decode["matmul"].ms < 2 * decode["matmul"].floor_ms


def test_a_speed_that_could_not_be_checked_is_not_healthy(tmp_path):
    for name in ("h100-0.5b-healthy", "llama-healthy"):
        assert analyse(unpack(name, tmp_path / name), html=False).assessment == "unknown"


@pytest.mark.parametrize("name", ["h200-two-engines-paused", "cpu-two-engines-paused"])
def test_the_paused_one_of_two_data_parallel_engines_is_named(runs, name):
    """With the probe on the GPU, and without it on the CPU."""
    diagnosis = analyse(runs / name, html=False)
    assert [(f.cause, f.replica) for f in diagnosis.findings] == [("process-paused", "engine 1")]
    assert [(one.name, one.causes) for one in diagnosis.replicas] == [
        ("engine 0", ()),
        ("engine 1", ("process-paused",)),
    ]


def test_a_watch_reads_each_engine_on_its_own(runs):
    result = analyse(runs / "cpu-two-engines-watched", html=False)
    assert [(one.name, one.requests) for one in result.replicas] == [
        ("engine 0", 8),
        ("engine 1", 7),
    ]
    assert [one.kv_usage for one in result.replicas] == pytest.approx([2 / 44] * 2)
    assert result.coverage.busy_s <= result.coverage.watched_s == pytest.approx(25, abs=0.5)


def test_replicas_behind_a_gateway_invent_no_cause(runs):
    diagnosis = analyse(runs / "llama-gateway", html=False)
    assert (diagnosis.assessment, causes(diagnosis)) == ("unknown", [])
    assert warns(diagnosis, "/metrics answered for another server")


def from_tokens_alone(run):
    bare = replace(run, engines=(), tables=run.tables | {Metric: run.tables[Metric].slice(0, 0)})
    return warns(Analysis(bare, "run").measure(), "Several engines")


def test_replicas_show_in_the_timing_of_their_tokens(runs, tmp_path):
    cluster = unpack("cluster", tmp_path)
    assert all(from_tokens_alone(read_run(cluster / name)) for name in ("healthy", "h200-healthy"))
    singles = (cluster / "ranks-healthy", runs / "h200-8b", runs / "sglang-small-kv")
    assert not any(from_tokens_alone(read_run(single)) for single in singles)
