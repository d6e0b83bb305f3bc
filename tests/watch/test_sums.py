"""What holds for any readings, and for any number of segments."""

import tempfile
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope.diagnosis.accounts import Account
from stallscope.diagnosis.watch.analysis import judge_watch
from stallscope.diagnosis.watch.caveats import has_mixed_replicas
from stallscope.diagnosis.watch.history import MAX_BINS, History
from stallscope.diagnosis.watch.incidents import note_incident
from stallscope.diagnosis.watch.results import Incident
from stallscope.diagnosis.watch.segment import enter_segment
from stallscope.diagnosis.watch.totals import MAX_INCIDENTS, WatchTotals
from stallscope.engines.engine import Signal
from stallscope.report.render import html
from stallscope.report.results.any_result import document_of
from stallscope.run.catalogue import TABLES
from stallscope.run.reader import Run
from stallscope.run.schema import arrow_schema
from stallscope.run.tables import Metric
from stallscope.run.watch import WatchManifest, segment_name, stored_segments
from stallscope.timeline.state import State
from stallscope.workflows.watch.retention import Retention, disk_bytes
from stallscope.workflows.watch.summary import Summary
from support import manifest, unpack, warns

EMPTY = {table: arrow_schema(table).empty_table() for table in TABLES}
NAMES = [
    *(Signal.RUNNING, Signal.WAITING, Signal.STEPS, Signal.PROMPT_TOKENS, Signal.OUTPUT_TOKENS),
    *(Signal.KV_USAGE, Signal.PREEMPTIONS, Signal.DECODE_TOTAL_S, Signal.PREFILL_TOTAL_S),
    *(f"{Signal.E2E_S}.{part}" for part in ("count", "sum", "le.1.0", "le.+Inf")),
]


def watched(series):
    """The totals and the result for pages that came twice a second."""
    rows = [
        msgspec.structs.asdict(Metric(n * 500_000_000, n * 500_000_000, str(name), float(value)))
        for name, values in series.items()
        for n, value in enumerate(values)
    ]
    own, totals = manifest(), WatchTotals()
    table = pa.Table.from_pylist(rows, arrow_schema(Metric))
    enter_segment(totals, Run(own, EMPTY | {Metric: table}), 0)
    return totals, judged(totals)


def judged(totals):
    own = manifest()
    whole = WatchManifest(started_ns=0, wall_clock=own.wall_clock, versions={}, server=own.server)
    return judge_watch(whole, totals, "run", {})


readings = st.integers(0, 9) | st.sampled_from([0, 300, 1e18, -1, float("nan"), float("inf")])


@settings(max_examples=100)
@given(st.dictionaries(st.sampled_from(NAMES), st.lists(readings, min_size=1, max_size=12)))
def test_any_pages_give_a_summary_that_can_be_read_back(series):
    totals, result = watched({Signal.RUNNING: [1, 2, 0, 2, 2, 2, 2, 1]} | series)
    assert msgspec.json.decode(msgspec.json.encode(totals), type=WatchTotals) == totals
    total_s = sum(line.seconds for line in result.budget)
    assert total_s == pytest.approx(0 if has_mixed_replicas(totals) else totals.total_s, abs=1e-4)
    assert sum(finding.lost_seconds for finding in result.findings) <= total_s * 1.001
    for found in result.findings:
        assert 0 < found.predicted_speedup_low <= found.predicted_speedup
        assert found.predicted_speedup <= found.predicted_speedup_high
    assert msgspec.json.encode(result)


def test_the_budget_is_the_integral_of_the_gauges():
    _, result = watched({Signal.RUNNING: [2] * 21, Signal.WAITING: [3] * 21})
    assert {line.phase: line.seconds for line in result.budget} == pytest.approx(
        {"queue": 30, "running": 20}
    )


def test_a_counter_that_is_reset_counts_on():
    _, result = watched({Signal.RUNNING: [1] * 6, Signal.OUTPUT_TOKENS: [50, 60, 70, 5, 15, 25]})
    assert (result.stages[0].output_tokens, result.coverage.counter_resets) == (45, 1)
    assert warns(result, "reset 1 time")


def test_replicas_that_take_turns_are_not_judged():
    turns = {Signal.RUNNING: [1] * 20, Signal.WAITING: [5] * 20, Signal.STEPS: [900, 10] * 10}
    _, result = watched(turns)
    assert not result.findings
    assert warns(result, "several replicas")


def test_percentiles_are_the_bounds_of_buckets():
    parts = {"count": 100, "sum": 70, "le.0.5": 40, "le.1.0": 99, "le.+Inf": 100}
    _, result = watched({f"{Signal.E2E_S}.{part}": [7, 7 + n] for part, n in parts.items()})
    e2e_ms = result.stages[0].e2e_ms
    assert (e2e_ms.count, e2e_ms.mean, e2e_ms.p50, e2e_ms.p99) == (100, 700, 1000, 1000)
    assert e2e_ms.max is None


def test_a_servers_words_stay_text_on_the_page():
    _, result = watched({Signal.RUNNING: [1] * 9})
    page = html.page(document_of(msgspec.structs.replace(result, model="<b>model</b>")))
    assert "<b>model" not in page
    assert "&lt;b&gt;model" in page


@given(st.lists(st.tuples(st.floats(0, 1e6), st.floats(0.01, 60)), min_size=1, max_size=8))
def test_the_history_keeps_every_second_in_a_fixed_number_of_bins(segments):
    history = History()
    for start_s, length_s in segments:
        history.add(np.array([start_s, start_s + length_s]), {"busy": np.array([length_s])})
    assert len(history.series["busy"]) <= MAX_BINS
    assert sum(history.series["busy"]) == pytest.approx(sum(s for _, s in segments), abs=0.05)


def test_the_costliest_stalls_and_the_latest_are_kept():
    totals, costs = WatchTotals(), [(37 * n) % 500 + 1.0 for n in range(500)]
    for n, cost_s in enumerate(costs):
        note_incident(totals, Incident(10.0 * n, 2.0, cost_s, "cpu-quota", "", n))
    kept = [incident.lost_seconds for incident in totals.incidents]
    assert (totals.incident_count, len(kept), kept[-1]) == (500, MAX_INCIDENTS, costs[-1])
    assert set(kept) >= set(sorted(costs)[1 - MAX_INCIDENTS :])


def test_a_stall_across_two_segments_is_one():
    totals = WatchTotals()
    note_incident(totals, Incident(55.0, 5.0, 5.0, "process-paused", "", 1))
    note_incident(totals, Incident(60.0, 8.0, 16.0, "process-paused", "", 2))
    assert totals.incidents == [Incident(55.0, 13.0, 21.0, "process-paused", "", 2)]


def test_quiet_segments_go_before_a_stall_and_its_neighbours():
    cap_bytes = 200_000
    with tempfile.TemporaryDirectory() as scratch:
        watch = Path(scratch)
        retention = Retention(watch, cap_bytes)
        for number in range(1, 101):
            (watch / segment_name(number)).mkdir(parents=True)
            (watch / segment_name(number) / "table").write_bytes(bytes(12_000))
            retention.add(number, 9.0 if number == 20 else 0.0)
            kept = stored_segments(watch)
            assert sum(disk_bytes(watch / segment_name(n)) for n in kept) <= cap_bytes
    assert kept == [19, 20, 21, 98, 99, 100]


def test_one_page_of_another_replica_adds_nothing_to_the_counts():
    tokens = [*range(100), 10**6, *range(101, 200), 0, *range(201, 300)]
    totals, result = watched({Signal.RUNNING: [1] * 300, Signal.OUTPUT_TOKENS: tokens})
    assert (totals.resets, result.stages[0].output_tokens) == (2, 0)


def test_a_cause_with_a_stall_is_never_ruled_out():
    totals, _ = watched({Signal.RUNNING: [1] * 9})
    totals.running[State.COMPUTING] += 1e6
    totals.accounts["cpu-contention"] = Account(lost_s=90, ruled_out_reason="it took 0%")
    totals.accounts["cpu-quota"] = Account(ruled_out_reason="it took 0%")
    note_incident(totals, Incident(1.0, 45.0, 90.0, "cpu-contention", "", 1))
    result = judged(totals)
    assert not result.findings and "cpu-contention" in result.verdict
    assert {"cpu-contention", "cpu-quota"} & {one.cause for one in result.ruled_out} == {
        "cpu-quota"
    }


def test_a_small_loss_is_a_finding_if_it_came_in_stalls():
    totals, _ = watched({Signal.RUNNING: [1] * 9})
    totals.running[State.COMPUTING] += 2000
    totals.accounts["cpu-contention"] = Account(lost_s=90, saved_s=90, ruled_out_reason="4%")
    assert not judged(totals).findings
    note_incident(totals, Incident(1.0, 45.0, 80.0, "cpu-contention", "", 1))
    assert [finding.cause for finding in judged(totals).findings] == ["cpu-contention"]


def test_stalls_of_two_causes_stay_apart_across_segments():
    totals = WatchTotals()
    for start_s, cause in (50.0, "cpu-quota"), (55.0, "gc-pause"), (60.0, "cpu-quota"):
        note_incident(totals, Incident(start_s, 10.0, 5.0, cause, "", 1))
    assert [(i.cause, i.lost_seconds) for i in totals.incidents] == [
        ("cpu-quota", 10),
        ("gc-pause", 5),
    ]


def test_a_segment_that_fails_midway_adds_nothing(monkeypatch, tmp_path):
    summary = Summary(unpack("watch", tmp_path) / "quota", 0)
    monkeypatch.setattr("stallscope.diagnosis.watch.segment.note_incident", lambda *_: 1 / 0)
    summary.fold(1)
    assert summary.totals == WatchTotals(last_segment=1, unreadable=1)
