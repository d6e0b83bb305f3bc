"""The settings that are proposed for real recordings, and the plans that hold them."""

from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from stallscope import Load, analyse, dry_run
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.load.slo import parse_slo
from stallscope.run.reader import read_run
from stallscope.workflows.experiment.remedy_plans import DiagnosedSetup, with_plans
from support import unpack


def values(tmp_path, name, slo=None):
    run = read_run(unpack(name, tmp_path))
    workload = msgspec.structs.replace(run.manifest.workload, slo=slo and parse_slo(slo, 0.95))
    run = replace(run, manifest=msgspec.structs.replace(run.manifest, workload=workload))
    (remedy,) = Analysis(run, "").diagnose().remedies
    return {change.flags[0] for change in remedy.changes}, [int(c.flags[1]) for c in remedy.changes]


def test_a_gpu_gets_a_slot_for_each_stream(tmp_path):
    assert values(tmp_path, "h200-0.5b-two-slots") == ({"--max-num-seqs"}, [8])


def test_an_slo_on_the_first_token_leaves_only_enough_slots(tmp_path):
    assert values(tmp_path, "llama-one-slot")[1] == [2, 4]
    assert values(tmp_path, "llama-one-slot", "ttft=1s")[1] == [4]


def test_the_kv_cache_is_sized_for_the_load(tmp_path):
    flags, (size,) = values(tmp_path, "h100-0.5b-small-kv")
    stage = analyse(tmp_path / "run", html=False).stages[0]
    tokens = stage.concurrency * (stage.input_length.real.mean + stage.output_length.real.mean)
    assert flags == {"--kv-cache-memory-bytes"}
    assert 1 < size / (tokens * 12_288) < 1.5


def test_a_tighter_slo_on_gaps_takes_smaller_steps(tmp_path):
    loose, tight = (
        values(tmp_path, "h200-8b-long-prompts", f"chunk_gap={ms}ms")[1] for ms in (150, 20)
    )
    assert max(tight) < min(loose)


@pytest.mark.parametrize("name", ["h100-8b-healthy", "llama-neighbour"])
def test_what_no_setting_fixes_has_no_remedy(tmp_path, name):
    assert analyse(unpack(name, tmp_path), html=False).remedies == ()


@pytest.mark.parametrize("launched", [True, False])
def test_the_plan_is_ready_to_run(tmp_path, launched):
    run, command = unpack("h100-0.5b-eager", tmp_path), ("vllm", "serve", "m", "--enforce-eager")
    subject = DiagnosedSetup(
        "127.0.0.1:1", command * launched, Load(concurrency=[1, 2]), None, None
    )
    (remedy,) = with_plans(analyse(run, html=False), subject, run).remedies
    planned = dry_run(remedy.plan, launch=None if remedy.has_command else command)
    assert [trial.command for trial in planned.schedule[:2]] == [" ".join(command), "vllm serve m"]
    assert ("vllm" in Path(remedy.plan).read_text()) == launched
    assert analyse(run, html=False).remedies == (remedy,)
