"""Verdicts on real recordings of a Ray cluster: llama.cpp behind nginx, and vLLM's three ranks.

`benchmarks/cluster/verdicts.py` has the faults of the first. The others are named by theirs.
"""

import json
import shutil
from dataclasses import replace

import msgspec
import numpy as np
import pytest

import stallscope
from misses import assert_gains, assert_replays, first_gain, outside_interval
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.engines.engine import Signal
from stallscope.run.probe_tables import PROBE_TABLES
from stallscope.run.reader import read_run
from stallscope.run.schema import empty_table
from stallscope.run.tables import Purpose
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import read_requests
from stallscope.timeline.replicas.placing import place_requests
from support import cases_in, causes, conforming, unpack, warns
from support import stallscope as command

FIRST, SECOND = "10.77.0.2:8080", "10.77.0.3:8080"
# Each faulty run's control, or the gain over one that is not stored.
CONTROLS = {
    **dict.fromkeys(["quota", "weights", "ip-hash", "slower-format"], "healthy"),
    **dict.fromkeys(["ranks-late", "ranks-paused", "ranks-quota"], "ranks-healthy"),
    "h200-paused": "h200-healthy",
}
MEASURED = {"quota-least-conn": 1.65, "quota-rate": 5.81}
NEVER_MEASURED = {"far-away"}
MISSED_GAINS = {"quota-rate": 0.774}
MISSED_REPLAYS = {
    "h200-paused": 0.0655,
    "quota-least-conn": 0.1515,
    "slower-format": 0.0325,
    "worker-killed": 0.0587,
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return unpack("cluster", tmp_path_factory.mktemp("cluster"))


def diagnosed(path):
    result = stallscope.analyse(path, html=False)
    conforming(json.loads(msgspec.json.encode(result)), ["diagnose"])
    total_s = sum(stage.e2e_ms.mean * stage.requests.ok for stage in result.stages) / 1000
    assert sum(line.seconds for line in result.budget) == pytest.approx(total_s, rel=0.01)
    return result


def mean_ms(result):
    return result.stages[0].e2e_ms.mean


def without_probe(run):
    blank = {kind: empty_table(kind) for kind in PROBE_TABLES}
    engines = (replace(e, run=replace(e.run, tables=e.run.tables | blank)) for e in run.engines)
    return replace(run, engines=tuple(engines))


@pytest.mark.parametrize(
    ("name", "cause", "replica"),
    [
        ("quota", "cpu-quota", SECOND),
        ("quota-least-conn", "cpu-quota", SECOND),
        ("quota-rate", "cpu-quota", SECOND),
        ("weights", "uneven-routing", FIRST),
        ("ip-hash", "uneven-routing", SECOND),
        ("slower-format", "slow-replica", SECOND),
        ("far-away", "slow-link", SECOND),
        ("h200-paused", "process-paused", "127.0.0.1:8003"),
    ],
)
def test_the_replica_and_its_own_cause_are_named(runs, name, cause, replica):
    result = diagnosed(runs / name)
    assert [(finding.cause, finding.replica) for finding in result.findings] == [(cause, replica)]
    assert cause in result.verdict and replica in result.verdict
    assert [one.name for one in result.replicas if one.causes] == [replica]


@pytest.mark.parametrize("name", ["healthy", "h200-healthy"])
def test_healthy_replicas_give_no_finding(runs, name):
    result = diagnosed(runs / name)
    assert not result.findings and "uneven-routing" in [item.cause for item in result.ruled_out]


def test_the_gains_and_the_replays_are_near_what_was_measured(runs):
    results = {name: diagnosed(runs / name) for name in cases_in("cluster")}
    measured = MEASURED | {
        name: mean_ms(results[name]) / mean_ms(results[control])
        for name, control in CONTROLS.items()
    }
    faulty = {name for name in results if results[name].findings} - set(CONTROLS.values())
    assert faulty == {*measured, *NEVER_MEASURED}
    gains = {name: (first_gain(results[name]), gain) for name, gain in measured.items()}
    assert_gains(gains, within=0.2, misses=MISSED_GAINS)
    best = {name: results[name].findings[0] for name in measured}
    assert outside_interval(best, measured) == set()
    assert_replays(results, misses=MISSED_REPLAYS)


@pytest.mark.parametrize("name", ["healthy", "quota", "quota-least-conn", "weights", "far-away"])
def test_each_replica_is_given_the_prompts_that_it_counted_itself(runs, name):
    for replica in Analysis(read_run(runs / name), "").fleet.replicas:
        sent, _ = read_requests(replica.run)
        read = (sent.prompt_tokens - np.nan_to_num(sent.cached_tokens))[sent.sent_for(Purpose.LOAD)]
        assert read.sum() == Metrics(replica.run).gained(Signal.COMPUTED_PROMPT_TOKENS) > 0


@pytest.mark.parametrize("name", ["h200-healthy", "h200-paused"])
def test_sockets_place_requests_where_their_ids_do(runs, name):
    run = read_run(runs / name)
    sent, streams = read_requests(run)
    by_id, by_socket = (
        place_requests(run, sent, streams, [(engine.run, 0.001) for engine in seen.engines]).replica
        for seen in (run, without_probe(run))
    )
    assert np.mean((by_id == by_socket)[sent.sent_for(Purpose.LOAD)]) >= 0.95
    assert causes(Analysis(without_probe(run), "").diagnose()) == causes(diagnosed(runs / name))


@pytest.mark.parametrize(
    ("name", "cause", "rank"),
    [("quota", "cpu-quota", 2), ("paused", "process-paused", 1), ("late", "rank-straggler", 1)],
)
def test_the_rank_and_its_own_cause_are_named(runs, name, cause, rank):
    result, healthy = diagnosed(runs / f"ranks-{name}"), diagnosed(runs / "ranks-healthy")
    first, *others = result.findings
    assert (first.cause, first.rank, first.host) == (cause, rank, f"host{rank + 1}")
    assert f"rank {rank}" in result.verdict
    assert (
        first.predicted_speedup_low
        < mean_ms(result) / mean_ms(healthy)
        < first.predicted_speedup_high
    )
    # Three ranks on two CPUs wait for each other, which is no one rank's doing.
    assert all(finding.rank is None for finding in (*others, *healthy.findings))


@pytest.mark.parametrize(
    ("name", "cause"), [("ranks-late", "rank-straggler"), ("far-away", "slow-link")]
)
def test_nothing_is_found_that_the_clocks_cannot_resolve(runs, name, cause):
    run = read_run(runs / name)
    vague = (replace(e, clock=replace(e.clock, error_ns=400_000_000)) for e in run.engines)
    assert cause not in causes(Analysis(replace(run, engines=tuple(vague)), "").diagnose())


@pytest.mark.parametrize("name", ["cut-link", "recorder-killed"])
def test_a_replica_that_was_not_seen_to_the_end_is_not_judged_by_that(runs, name):
    result = diagnosed(runs / name)
    assert not result.findings and result.limit is None
    assert "uneven-routing" not in [item.cause for item in result.ruled_out]
    assert f"Not seen to the end: {SECOND}" in result.verdict and result.hosts[2].lost
    assert warns(result, f"The recorder of {SECOND} on host3 was lost")


def test_a_lost_worker_is_accounted_for(runs):
    result = diagnosed(runs / "worker-killed")
    counts = result.stages[0].requests
    assert (result.ending, counts.ok, counts.failures) == ("worker-gone", 24, {"worker-lost": 2})
    assert warns(result, "4 of the stage's 30 are not in the run")


@pytest.mark.parametrize("gone", ["parts/0", "parts/2/chunks.arrows", "clock_readings.arrows"])
def test_a_damaged_run_opens_and_says_so(runs, tmp_path, gone):
    run = shutil.copytree(runs / "quota", tmp_path / "run")
    shutil.move(run / gone, tmp_path / "gone")
    result = stallscope.analyse(run)
    assert result.cut_short and warns(result, "damage")
    assert "uneven-routing" not in causes(result)


def test_a_hosts_name_stays_text(runs, tmp_path):
    run, name = shutil.copytree(runs / "quota", tmp_path / "run"), "<script>x</script>\x1b[2J"
    manifest = run / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"host3"', json.dumps(name)))
    done = command("report", run, "--verbose")
    assert "Replicas" in done.stdout and "<script>x" in done.stdout and "\x1b" not in done.stdout
    page = (run / "report.html").read_text()
    assert SECOND in page and "<script>x" not in page


@pytest.mark.parametrize("name", ["quota", "ranks-late"])
def test_it_is_exported_and_compared_like_any_run(runs, tmp_path, name):
    tables = stallscope.tables(runs / name)
    assert set(tables["raw_thread_times"]["host"].to_pylist()) >= {"host2", "host3"}
    assert tables["hosts"].num_rows == 3 and tables["findings"]["replica"][0].as_py()
    for kind in ("markdown", "perfetto", "vllm", "otlp"):
        stallscope.export(runs / name, kind, out=tmp_path / kind)
        assert (tmp_path / kind).stat().st_size
    healthy = runs / ("healthy" if name == "quota" else "ranks-healthy")
    assert stallscope.compare(runs / name, healthy, html=False).stages
