"""Every probed recording of a load, taken as one segment of a watch."""

import json
import math
from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from misses import assert_gains
from stallscope.causes.base.cause import Source
from stallscope.causes.base.evidence import RateLimitEvidence
from stallscope.causes.base.registry import CAUSES
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.diagnosis.watch.analysis import judge_watch
from stallscope.diagnosis.watch.segment import enter_segment
from stallscope.diagnosis.watch.totals import WatchTotals
from stallscope.run.manifest import Stage
from stallscope.run.probe_tables import Pause, PauseKind, Step
from stallscope.run.reader import read_run
from stallscope.run.schema import arrow_schema
from stallscope.run.stored import command_of
from stallscope.run.watch import SEGMENT_COMMAND, WatchManifest
from support import RECORDINGS, causes, recordings, unpack

TRUTH = json.loads((RECORDINGS / "truth.json").read_text())
MISSED_GAINS = {"h100-0.5b-blocked-frontend": 0.793}

pytestmark = [pytest.mark.xdist_group("against-diagnose"), pytest.mark.filterwarnings("error")]


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    """A cluster's parts are on other clocks, which a watch never has."""
    folder, runs = tmp_path_factory.mktemp("recordings"), {}
    for name in recordings():
        top = unpack(name, folder / name)
        for file in top.rglob(f"{Step.table}.arrows"):
            if command_of(file.parent) == "diagnose" and "parts" not in file.parts:
                run = read_run(file.parent)
                if len(run.tables[Step]) and not run.engines:
                    runs[f"{name}/{file.parent.relative_to(top)}".removesuffix("/.")] = run
    assert len(runs) > 70
    return runs


WITH_LOAD = (Source.LOAD_AND_HOST, Source.LOAD_AND_PROBE)


def watched(run):
    own, totals = run.manifest, WatchTotals()
    enter_segment(totals, run, own.started_ns)
    assert msgspec.json.decode(msgspec.json.encode(totals), type=WatchTotals) == totals
    whole = WatchManifest(started_ns=0, wall_clock=own.wall_clock, versions={}, server=own.server)
    return judge_watch(whole, totals, "run", {})


def segment(run, from_s, length_s):
    """With the steps that a recorder would have got in that time."""
    started_ns = run.manifest.started_ns + round(from_s * 1e9)
    ended_ns = run.column(Step, "end_ns") - started_ns
    steps = run.tables[Step].filter((ended_ns >= 0) & (ended_ns < length_s * 1e9))
    workload = msgspec.structs.replace(
        run.manifest.workload, stages=(Stage(None, duration_s=length_s),)
    )
    manifest = msgspec.structs.replace(
        run.manifest, command=SEGMENT_COMMAND, started_ns=started_ns, workload=workload
    )
    return replace(run, manifest=manifest, tables=run.tables | {Step: steps})


def test_both_name_the_same_first_cause_where_both_can_see_it(probed):
    differing, agreeing = {}, set()
    for name, run in probed.items():
        analysis = Analysis(run, name)
        found = [one for one in causes(analysis.diagnose()) if CAUSES[one].needs not in WITH_LOAD]
        found = [one for one in found if not CAUSES[one].looks_at(RateLimitEvidence)][:1]
        # A watch would also count the warm-up, in which kernels compile.
        from_s, until_s = analysis.sent.answered_load().span_s
        seen = causes(watched(segment(run, from_s, until_s - from_s) if not found else run))[:1]
        if found and CAUSES[found[0]].needs is Source.LOAD:
            found = []
        if seen != found:
            differing[name] = found, seen
        agreeing.update(seen)
    assert differing == {}
    with_the_probe = {cause.id for cause in CAUSES.values() if cause.needs is Source.PROBE}
    assert with_the_probe - agreeing == {"gpu-throttled"}


def test_the_predicted_gains_are_near_the_measured_ones(probed):
    gains = {
        name: (watched(probed[name]).findings[0].predicted_speedup, truth["measured_speedup"])
        for name, truth in TRUTH.items()
        if name in probed and truth["measured_speedup"]
    }
    assert_gains(gains, within=0.2, misses=MISSED_GAINS)


def test_waits_beside_a_small_batch_do_not_inflate_the_gain(probed):
    """`--prefill-schedule-interval 64`, whose removal gained 1.65."""
    first = watched(probed["lab-random-gpu/o-prefill-schedule-interval/run"]).findings[0]
    assert first.predicted_speedup == pytest.approx(1.65, rel=0.2)


def assert_the_same_sums(result):
    total_s = sum(line.seconds for line in result.budget)
    assert sum(finding.lost_seconds for finding in result.findings) <= total_s * 1.001
    for finding in result.findings:
        stalled_s = sum(i.lost_seconds for i in result.incidents if i.cause == finding.cause)
        assert stalled_s <= finding.lost_seconds * 1.001
        assert finding.lost_share == pytest.approx(finding.lost_seconds / total_s, rel=0.01)
        assert 0 < finding.predicted_speedup_low <= finding.predicted_speedup_high < math.inf
        assert "nan" not in finding.evidence.split()
    assert not {one.cause for one in result.incidents} & {one.cause for one in result.ruled_out}


def test_incidents_findings_and_what_is_ruled_out_agree(probed):
    for run in probed.values():
        assert_the_same_sums(watched(run))


@pytest.mark.parametrize("length_s", [0.002, 0.05, 0.5, 3.0, 20.0])
def test_a_segment_may_begin_and_end_anywhere(probed, length_s):
    places = np.random.default_rng(round(1000 * length_s)).uniform(0, 1.05, len(probed))
    for place, name in zip(places, sorted(probed), strict=True):
        run = probed[name]
        from_s = place * (run.column(Step, "end_ns").max() - run.manifest.started_ns) / 1e9
        assert_the_same_sums(watched(segment(run, from_s, length_s)))


@pytest.mark.parametrize("steps_usable", [True, False])
def test_a_collection_inside_a_compilation_counts_once(probed, steps_usable):
    run = probed["h100-0.5b-cold-compile"]
    if not steps_usable:
        twice = run.tables[Step].to_pylist()
        twice[0]["pid"] += 1
        run = replace(
            run, tables=run.tables | {Step: pa.Table.from_pylist(twice, arrow_schema(Step))}
        )
    compiles = [row for row in run.rows(Pause) if row.kind == PauseKind.COMPILE]
    nested = [msgspec.structs.asdict(row) | {"kind": PauseKind.GC.value} for row in compiles]
    pauses = pa.concat_tables(
        [run.tables[Pause], pa.Table.from_pylist(nested, arrow_schema(Pause))]
    )
    before, after = (
        watched(one) for one in (run, replace(run, tables=run.tables | {Pause: pauses}))
    )
    assert sum(line.seconds for line in after.budget if line.state == "compiling") > 0.1
    assert any("second engine" in line for line in after.not_seen) != steps_usable
    assert np.allclose(*([line.seconds for line in one.budget] for one in (before, after)))
