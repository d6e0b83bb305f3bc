"""Searches, validations and diagnoses of gpt-oss-20b on an H200 and an H100, in format 1."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from misses import assert_gains
from stallscope import InputError, analyse
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.run.reader import read_run
from stallscope.run.tuning import Shape, range_at
from stallscope.tuning.dense import matrices_in
from stallscope.tuning.families import family_named
from stallscope.tuning.journal import Journal
from stallscope.tuning.tables import read_table
from stallscope.tuning.verdict import table_of
from stallscope.workflows.experiment.runner import RunCache
from stallscope.workflows.tuning.judging import judge_table
from stallscope.workflows.tuning.subject import subject_of
from support import causes, checked, stallscope, stallscope_json, unpack


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return unpack("tuning-h200", tmp_path_factory.mktemp("tuning"))


def test_a_stored_search_gives_its_table_its_gains_and_its_page(runs):
    result = stallscope_json("report", runs / "whole", "--out", "page")
    speedups = {size["tokens"]: size["low"] for size in result["sizes"]}
    assert speedups[1] > 1.5 and min(speedups.values()) > 1.1 and 32 in speedups
    assert (
        table_of(Journal(runs / "whole"), family_named("matmul_ogs"))
        == read_table(runs / "whole").table
    )
    assert Path(result["variables"]["STALLSCOPE_TABLE"]).is_file()
    page = Path("page/report.html").read_text()
    assert page.count("the floor") == 2 and page.count(' default"') == 18


def test_each_dense_projection_joins_the_ranges_that_it_won(tmp_path):
    run = unpack("decode-h100", tmp_path) / "short"
    result = analyse(run, html=False)
    assert table_of(Journal(run), family_named("matmul_ogs")) == result.table
    assert [len(matrices_in(span.config)) for span in result.table] == [3, 0, 0]
    assert [size.tokens for size in result.sizes] == [1, 2, 4, 8, 16, 32, 64]
    assert list(result.dense) == ["5120x2880", "2880x4096", "32x2880"]
    assert all(size.low > 1.05 for sizes in result.dense.values() for size in sizes)
    # Marlin pads the weights, so their random values differed, and so did its answers.
    assert "answers differ" in result.validation.backends[0].error
    assert "No other back end both ran and gave the same answers" in result.verdict


def test_the_server_confirms_every_range_and_gains_at_every_load(runs):
    table = read_table(runs / "whole")
    found = judge_table(table, next(runs.glob("whole/validation-*")), RunCache())
    assert [load.tokens for load in found.loads] == [1, 2, 4, 4, 8, 8, 8, 8, 16, 32, 3000]
    assert {load.verdict for load in found.loads[:-1]} == {"faster"}
    assert (found.cuts, found.error, found.correctness.status) == ((), None, "passed")
    assert len(found.confirmed) == 2 * len(table.tuned)
    extra = 24 * analyse(runs / "whole", html=False).extra_bytes_per_layer
    assert found.gpu_memory_bytes.b - found.gpu_memory_bytes.a == pytest.approx(extra, rel=0.1)


def test_the_shipped_fused_moe_is_left_alone_where_it_is_the_best(runs):
    table = table_of(Journal(runs / "fused"), family_named("fused_moe"))
    assert [range_at(table, tokens).config for tokens in range(1, 65)] == [None] * 64


def test_a_bad_tile_is_named_and_tuning_recovers_what_was_predicted(runs):
    bad, healthy, recovered = (
        checked(analyse(runs / name, html=False)) for name in ("planted", "healthy", "recovered")
    )
    assert (causes(bad), causes(healthy), causes(recovered)) == (["slow-kernel"], [], [])
    # At one stream this host hides most of what the decode kernel would save.
    for run, offered in ((healthy, True), (recovered, False)):
        (reason,) = (one.reason for one in run.ruled_out if one.cause == "slow-kernel")
        assert ("`stallscope tune`" in reason) == offered
    (finding,) = bad.findings
    assert "matmul_ogs" in finding.culprit and "64x256x64" in finding.advice
    bad_ms, healthy_ms, tuned_ms = (d.stages[0].e2e_ms.mean for d in (bad, healthy, recovered))
    assert tuned_ms < healthy_ms
    assert_gains({"planted": (finding.predicted_speedup, bad_ms / tuned_ms)}, within=0.2, misses={})
    assert finding.predicted_speedup_low < bad_ms / tuned_ms < finding.predicted_speedup_high


def test_a_device_that_is_slow_at_everything_is_not_blamed_on_a_kernel(runs):
    run = read_run(runs / "planted")
    seen = Analysis(run, "").seen.probed.slowdown.experts
    assert seen.excess_s.any() and not seen.dense.is_slow
    slow = dataclasses.replace(seen.dense, seconds=5 * seen.dense.seconds)
    assert not dataclasses.replace(seen, dense=slow).excess_s.any()
    unknown = replace(run.manifest, hardware=replace(run.manifest.hardware, gpus=("New GPU",)))
    diagnosis = Analysis(dataclasses.replace(run, manifest=unknown), "").diagnose()
    assert any("experts' kernels" in line for line in diagnosis.not_seen)
    # The bandwidth that NVML gives is enough to show which class of kernels is slow.
    (finding,) = diagnosis.findings
    assert finding.cause == "slow-kernel" and "`experts`" in finding.evidence
    slow = replace(unknown.hardware, gpu_bytes_per_s=unknown.hardware.gpu_bytes_per_s / 4)
    slow_run = dataclasses.replace(run, manifest=replace(unknown, hardware=slow))
    assert not Analysis(slow_run, "").diagnose().findings


def test_a_run_gives_its_shape_and_its_batch_sizes(runs):
    subject = subject_of(str(runs / "planted"), None, None)
    assert (subject.family.name, subject.tokens) == ("matmul_ogs", (1, 2, 4, 8, 16))
    assert subject.shape == Shape(32, 4, 2880, 2880, "mxfp4")
    with pytest.raises(InputError, match="no run of diagnose"):
        subject_of(str(runs / "whole"), None, None)


def test_a_run_whose_experts_ran_in_another_kernel_is_refused(runs):
    shutil.copytree(runs / "planted", "run")
    manifest = json.loads(Path("run/manifest.json").read_text())
    manifest["model"]["experts"]["weights"] = {"plain_parameters": 1, "plain_bytes": 2}
    Path("run/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="ran in _matmul_ogs"):
        subject_of("run", None, None)


def test_without_a_gpu_it_says_what_is_missing_and_writes_nothing(runs, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = stallscope("tune", runs / "planted", "--out", "out")
    assert done.returncode == 2 and "tuning needs a GPU" in done.stderr
    assert not Path("out").exists()


def test_a_table_that_wins_at_low_concurrency_alone_is_cut_back_to_it(runs):
    table = read_table(next(runs.glob("overreach/tried-*")))
    found = judge_table(table, next(runs.glob("overreach/validation-*")), RunCache())
    assert [load.verdict for load in found.loads[:-1]] == ["faster"] * 4 + ["slower"] * 6
    assert [(cut.min_tokens, cut.max_tokens) for cut in found.cuts] == [(5, 32)]
    # The baseline repeated four answers of five to the bit, which must not shrink its noise.
    assert found.correctness.status == "passed"
