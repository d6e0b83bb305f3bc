"""The analysis on real recordings. It is given the run alone, never the name or the truth."""

import json
from collections import defaultdict
from dataclasses import replace

import msgspec
import pytest

from misses import assert_gains, assert_replays, first_gain, outside_interval
from stallscope import analyse
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.diagnosis.saved.analysis import judge_saved
from stallscope.run.catalogue import TABLES
from stallscope.run.reader import read_run
from stallscope.run.saved import Page, SavedManifest
from stallscope.run.tables import (
    CgroupCpu,
    Chunk,
    Gpu,
    Metric,
    Outcome,
    Request,
    ThreadState,
)
from support import RECORDINGS, cases_in, causes, checked, recordings, unpack

TRUTH = json.loads((RECORDINGS / "truth.json").read_text())
MEASURED = {name: gain for name, truth in TRUTH.items() if (gain := truth["measured_speedup"])}
HOST_TABLES = set(TABLES) - {Request, Chunk, Outcome, Metric}

MISSED_GAINS = {
    "h200-0.5b-two-slots": 0.664,
    "llama-one-slot": 0.758,
    "llama-quota": 0.574,
    "llama-quota-makes-queue": 0.747,
}
MISSED_INTERVALS = {"llama-one-slot"}


def examined(run, without):
    tables = run.tables | {table: run.tables[table].slice(0, 0) for table in without}
    return Analysis(replace(run, tables=tables), "run").diagnose()


@pytest.fixture
def diagnosed(tmp_path):
    def diagnose(name, without=()):
        return examined(read_run(unpack(name, tmp_path / name)), without)

    return diagnose


def reason(diagnosis, cause):
    return {item.cause: item.reason for item in diagnosis.ruled_out}[cause]


@pytest.mark.parametrize("name", TRUTH)
def test_the_injected_cause_comes_first_and_no_fault_gives_no_finding(diagnosed, name):
    diagnosis, cause = checked(diagnosed(name)), TRUTH[name]["cause"]
    assert causes(diagnosis)[:1] == ([cause] if cause else [])
    assert diagnosis.unexplained_share <= 0.1


def test_every_recording_of_one_run_has_its_truth():
    singles = {name for name in recordings() if not cases_in(name)}
    # Those two are the subjects of test_sglang.py and tuning/test_untuned.py.
    assert singles == {*TRUTH, "sglang-cpu-small-kv", "untuned-h200"}


def test_the_predicted_gains_are_near_the_measured_ones(diagnosed):
    found = {name: diagnosed(name) for name in MEASURED}
    gains = {name: (first_gain(found[name]), gain) for name, gain in MEASURED.items()}
    assert_gains(gains, within=0.2, misses=MISSED_GAINS)
    best = {name: diagnosis.findings[0] for name, diagnosis in found.items()}
    assert outside_interval(best, MEASURED) == MISSED_INTERVALS


def test_so_are_those_from_the_first_and_last_scrape_alone(tmp_path):
    found = {}
    for name in (name for name in TRUTH if not name.startswith("llama")):
        scrapes = defaultdict(dict)
        for row in read_run(unpack(name, tmp_path / name)).rows(Metric):
            scrapes[row.time_ns][row.name] = row.value
        first, *_, last = (values for values in scrapes.values() if "e2e_s.le.+Inf" in values)
        pages = tuple(Page(file="page", engine="vllm", values=each) for each in (first, last))
        found[name] = first_gain(judge_saved(SavedManifest(pages=pages), "run"))
    gains = {name: (found[name], MEASURED[name]) for name in MEASURED if found.get(name)}
    misses = {
        "h100-0.5b-long-prompts-nonstop": 0.251,
        "h200-0.5b-two-slots": 0.659,
        "h200-8b-long-prompts-nonstop": 0.321,
    }
    assert_gains(gains, within=0.2, misses=misses)
    assert {name for name in found if found[name]} == {
        *misses,
        "h100-0.5b-small-kv",
        "vllm-cpu-small-kv",
    }


def test_the_gains_and_replays_of_newer_engines(tmp_path):
    runs = unpack("engines", tmp_path)
    loads = [name for name in cases_in("engines") if not name.endswith("watched")]
    results = {name: analyse(runs / name, html=False) for name in loads}
    mean_ms = {name: result.stages[0].e2e_ms.mean for name, result in results.items()}
    # Without the fault. Two of those runs are not stored.
    control_ms = {
        "h200-0.5b-eager": 58,
        "h200-8b-cpu-offload": mean_ms["h200-8b"],
        "h200-8b-steps-of-64": mean_ms["h200-8b-long-prompts"],
        "h200-two-engines-paused": 87,
    }
    gains = {n: (first_gain(results[n]), mean_ms[n] / ms) for n, ms in control_ms.items()}
    misses = {"h200-0.5b-eager": 0.486, "h200-8b-cpu-offload": 0.790}
    assert_gains(gains, within=0.2, misses=misses)
    off = {
        "h200-8b-steps-of-64": 0.0509,
        "h200-two-engines-paused": 0.0630,
        "sglang-small-kv": 0.0307,
    }
    assert_replays(results, misses=off)


def test_a_stall_whose_reason_was_not_seen_stays_unexplained(diagnosed):
    diagnosis = diagnosed("llama-paused", without=[ThreadState])
    assert diagnosis.unexplained_share == pytest.approx(0.3, abs=0.05)
    assert "unexplained" in diagnosis.verdict


def test_a_queue_that_a_quota_made_is_its_symptom(diagnosed):
    diagnosis = diagnosed("llama-quota-makes-queue")
    assert causes(diagnosis) == ["cpu-quota"]
    assert "symptom" in reason(diagnosis, "queueing")


def test_an_idle_quota_is_ruled_out(diagnosed):
    assert "1.5 CPU" in reason(diagnosed("llama-idle-quota"), "cpu-quota")


def test_two_fixes_together_gain_more_than_each(diagnosed):
    diagnosis = diagnosed("llama-quota-beside-neighbour")
    quota, contention = diagnosis.findings
    assert contention.predicted_speedup < 1.1 < 1.8 < contention.speedup_after_other_fixes
    assert diagnosis.joint_speedup > 1.5 * quota.predicted_speedup * contention.predicted_speedup


def test_a_quota_that_cannot_be_read_is_not_taken_for_a_neighbour(diagnosed):
    diagnosis = diagnosed("llama-quota", without=[CgroupCpu])
    assert causes(diagnosis) == []
    assert diagnosis.unexplained_share > 0.6


def test_waits_that_overlap_the_gpu_cost_nothing(diagnosed):
    seen, blind = diagnosed("h200-8b-neighbours"), diagnosed("h200-8b-neighbours", without=[Gpu])
    measured = TRUTH["h200-8b-neighbours"]["measured_speedup"]
    assert seen.findings[0].predicted_speedup < 1.2 * measured < blind.findings[0].predicted_speedup
    assert blind.findings[0].predicted_speedup_low == 1


@pytest.mark.parametrize("name", ["llama-one-slot", "llama-long-prompts", "h200-0.5b-long-prompts"])
def test_the_url_alone_is_enough_for_the_scheduler(diagnosed, name):
    diagnosis = checked(diagnosed(name, without=HOST_TABLES))
    assert causes(diagnosis) == [TRUTH[name]["cause"]]
    assert not {"cpu-quota", "cpu-contention"} & {item.cause for item in diagnosis.ruled_out}


def test_without_metrics_a_stall_is_not_guessed_at(diagnosed):
    diagnosis = diagnosed("llama-long-prompts", without=[Metric])
    assert causes(diagnosis) == []
    assert diagnosis.unexplained_share > 0.3


def test_slots_show_in_the_streams_alone(tmp_path):
    run = read_run(unpack("h200-0.5b-two-slots", tmp_path))
    server = msgspec.structs.replace(run.manifest.server, slots=None)
    manifest = msgspec.structs.replace(run.manifest, server=server)
    for without in ([], [Metric]):
        (finding,) = examined(replace(run, manifest=manifest), without).findings
        assert "runs 2 requests" in finding.evidence


@pytest.mark.parametrize(
    ("name", "kind"),
    [("llama-healthy", "cpu"), ("h200-0.5b-healthy", "host-work"), ("h200-8b-healthy", "gpu")],
)
def test_a_healthy_server_has_a_limit(diagnosed, name, kind):
    assert diagnosed(name).limit.kind == kind


def test_histograms_hold_this_run_alone(diagnosed):
    diagnosis = diagnosed("h200-8b-healthy")
    stage, e2e = diagnosis.stages[0], diagnosis.engine_histograms["e2e_s"]
    assert e2e.count == e2e.buckets["+Inf"] == stage.requests.ok
    assert 1000 * e2e.mean == pytest.approx(stage.e2e_ms.mean, rel=0.05)


@pytest.mark.parametrize(
    "name",
    [
        "h200-0.5b-neighbours",
        "h100-8b-sync",
        "h100-8b-gpu-neighbour",
        "h100-0.5b-heavy-class",
        "h100-8b-long-prompts-kernels",
        "vllm-cpu-small-kv",
    ],
)
def test_a_run_that_lost_any_table_still_opens(tmp_path, name):
    run = unpack(name, tmp_path)
    # That server also had four slots for six streams.
    real = {TRUTH[name]["cause"], *(["queueing"] if name == "vllm-cpu-small-kv" else [])}
    for file in sorted(run.glob("*.arrows")):
        file.rename(tmp_path / "aside")
        diagnosis = analyse(run, html=False)
        assert diagnosis.cut_short
        assert set(causes(diagnosis)) <= real, file.name
        (tmp_path / "aside").rename(file)
