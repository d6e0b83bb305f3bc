"""What the page is given: thinned, with its spikes, and true to the budget."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.diagnosis.engine.stalls import find_stalls
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.diagnosis.overview.lanes import MOST_PIECES, Axis
from stallscope.diagnosis.overview.moments import densest
from stallscope.diagnosis.trace.analysis import DiagnosedTrace
from stallscope.report.plots import Series, plot
from stallscope.report.render import html
from stallscope.report.results.load import document
from stallscope.run.reader import read_run
from stallscope.run.tables import Chunk, Outcome, Request
from stallscope.run.trace_reader import read_trace_run
from stallscope.signals.packing import Lanes, NestingLanes
from stallscope.signals.series import Intervals
from support import cases_in, causes, recordings, unpack

AMOUNTS = st.lists(st.floats(0, 1e6), min_size=1, max_size=30).map(np.array)
WORDED = {"queueing": "a slot", "kv-preemption": "KV cache", "prefill-interference": "prefill"}


def examined(name, directory):
    analysis = Analysis(read_run(unpack(name, directory)), "")
    return analysis.diagnose(), analysis.overview().timeline


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9)), min_size=1, max_size=30))
def test_packed_intervals_never_overlap_and_take_the_fewest_rows(intervals):
    starts, lengths = np.array(intervals, float).T
    rows = Lanes().place(starts, starts + lengths)
    open_rows = [rows[(starts <= time) & (time < starts + lengths)] for time in starts]
    assert all(len(set(taken)) == len(taken) for taken in open_rows)
    assert rows.max() + 1 == max(map(len, open_rows))


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9)), min_size=1, max_size=30))
def test_nested_intervals_never_cross_in_a_lane(intervals):
    starts, lengths = np.array(intervals).T
    ends = starts + lengths
    lanes = NestingLanes().place(starts, ends)
    crossing = (starts[:, None] < starts) & (starts < ends[:, None]) & (ends[:, None] < ends)
    assert not (crossing & (lanes[:, None] == lanes)).any()
    assert crossing.any() or not lanes.any()


@given(AMOUNTS)
def test_the_densest_stretch_is_never_below_the_mean(amounts):
    first, end = densest(amounts)
    assert 0 <= first < end <= len(amounts)
    assert amounts[first:end].mean() >= amounts.mean() * (1 - 1e-9)


@given(st.integers(0, 2**32))
def test_a_thinned_gauge_keeps_its_highest_and_lowest(seed):
    values = np.random.default_rng(seed).normal(size=3 * MOST_PIECES).round(3)
    (curve,) = Axis(0, len(values)).gauge("", np.arange(len(values), dtype=float), values)
    assert len(curve.values) <= MOST_PIECES
    assert (min(curve.values), max(curve.values)) == (values.min(), values.max())


@given(st.lists(st.floats(1e-9, 1e12) | st.just(0.0), min_size=1, max_size=5), st.booleans())
def test_every_point_lies_within_its_axes(values, log):
    drawn = plot("", [Series("", [(value, value) for value in values])], "", "", "xy" * log)
    assert all(drawn.x.pixels[0] <= drawn.x(value) <= drawn.x.pixels[1] for value in values)


@pytest.mark.parametrize("name", ["h100-0.5b-small-kv", "llama-long-prompts", "llama-one-slot"])
def test_the_requests_own_budgets_add_up_to_the_runs(name, tmp_path):
    result, timeline = examined(name, tmp_path)
    own = [line for request in timeline.requests for line in request.budget]
    total_s = sum(line.seconds for line in result.budget)
    for line in result.budget:
        seconds = sum(s for *key, s in own if key == [line.phase, line.state])
        assert seconds == pytest.approx(line.seconds, abs=0.001 * total_s)
    assert set(timeline.moments) == {finding.cause for finding in result.findings}
    for request in timeline.requests:
        assert request.id not in [delay.request for delay in request.delays]
        assert sum(d.seconds for d in request.delays) < request.parts[-1][2] - request.parts[0][1]


def check_timeline(result, timeline):
    by_id = {request.id: request for request in timeline.requests}
    for request in filter(lambda one: one.budget, timeline.requests):
        own = {"computing", "host-work"}
        lost_s = sum(
            seconds
            for phase, state, seconds in request.budget
            if state != "transit" and (state not in own or phase == "queue")
        )
        took_s, named_s = sum(s for *_, s in request.budget), sum(d.seconds for d in request.delays)
        assert named_s == pytest.approx(lost_s, abs=0.015 * took_s), request
    for cause, moment in timeline.moments.items():
        victim = by_id[moment.request]
        assert victim.parts[0][1] < moment.end_s and moment.start_s < victim.parts[-1][2]
        whys = " ".join(delay.why for delay in victim.delays)
        assert WORDED.get(cause, cause) in whys
    ends_s = [stall.start_s + stall.seconds for stall in result.stalls]
    for spikes in (spikes for lane in timeline.lanes for spikes in lane.spikes):
        ends_s += list(np.add(spikes.starts_s, np.divide(spikes.lengths_ms, 1000)))
    assert max(ends_s, default=0) <= timeline.length_s + 1e-3


@pytest.mark.parametrize(
    "name", [*recordings("h100-*"), *recordings("llama-*"), "vllm-cpu-small-kv"]
)
def test_delays_add_up_to_the_budget_and_each_moment_has_a_victim(name, tmp_path):
    check_timeline(*examined(name, tmp_path))


@pytest.mark.parametrize("case", ["llama.cpp-441", "llama.cpp-442", "vllm-cpu-296", "vllm-cpu-316"])
def test_so_behind_a_proxy_that_buffers(case, tmp_path):
    analysis = Analysis(read_run(unpack("lab", tmp_path) / case / "run"), "")
    result = analysis.diagnose()
    assert "proxy-buffering" in causes(result)
    check_timeline(result, analysis.overview().timeline)


def test_so_on_each_replica(tmp_path):
    folder = unpack("cluster", tmp_path)
    for case in cases_in("cluster"):
        analysis = Analysis(read_run(folder / case), "")
        result, timeline = analysis.diagnose(), analysis.overview().timeline
        check_timeline(result, timeline)
        assert set(timeline.moments) == {finding.cause for finding in result.findings}


def test_a_stall_ends_with_the_load(tmp_path):
    engine = Analysis(read_run(unpack("h100-8b-long-prompts-kernels", tmp_path)), "").engines[0]
    seen, last = engine.seen, engine.stalls[-1]
    from_s = seen.load.span_s[0]
    until_s = from_s + last.start_s + last.seconds / 2
    cut = find_stalls(seen.run, seen.timeline, seen.probed, (from_s, until_s))[-1]
    assert cut.seconds == pytest.approx(last.seconds / 2, abs=1e-3)
    spikes = Axis(1, 2).spikes("", Intervals(np.array([0.5, 1.5]), np.array([1.25, 9])), ())
    assert (spikes.starts_s, spikes.lengths_ms) == ([0, 0.5], [250, 500])


def test_a_large_trace_is_thinned_but_keeps_its_longest_gap_and_its_moment(tmp_path, monkeypatch):
    monkeypatch.setattr("stallscope.diagnosis.trace.timeline._MOST_EVENTS", 400)
    run = read_trace_run(unpack("traces-h200", tmp_path) / "0.5b-eager")
    traced = DiagnosedTrace(run, "", drawn=True)
    lanes = {lane.title: lane for lane in traced.timeline.lanes}
    starts_s = np.concatenate([spikes.starts_s for spikes in lanes["Kernels"].spikes])
    moment = traced.timeline.moments["launch-bound"]
    assert len(starts_s) <= 400 < traced.result.kernels and lanes["Kernels"].note
    assert ((starts_s >= moment.start_s) & (starts_s < moment.end_s)).sum() >= 200
    longest_ms = 1000 * traced.result.longest_gaps[0].seconds
    assert lanes["Idle gaps"].highest == pytest.approx(longest_ms, abs=1e-3)


def test_a_pauses_worst_moment_is_a_gap_between_chunks(tmp_path):
    _, timeline = examined("llama-paused", tmp_path)
    moment, (gaps,) = timeline.moments["process-paused"], timeline.lanes[0].spikes
    starts_s, lengths_s = np.array(gaps.starts_s), np.array(gaps.lengths_ms) / 1000
    overlap_s = np.minimum(starts_s + lengths_s, moment.end_s) - starts_s.clip(min=moment.start_s)
    assert overlap_s.max() > 0.7 * (moment.end_s - moment.start_s)


def test_a_million_chunks_give_a_small_page_with_their_one_spike(tmp_path):
    """4,000 requests, 8 at a time, of which one stands still for 300 ms."""
    run = read_run(unpack("llama-healthy", tmp_path))
    ids, tokens, victim = np.arange(4000), 250, 2345
    sent_ns = run.manifest.started_ns + ids // 8 * 3_000_000_000
    times_ns = sent_ns[:, None] + 10_000_000 * np.arange(1, tokens + 1)
    times_ns[victim, 100:] += 300_000_000

    def table(kind, **columns):
        rows = run.tables[kind].take(np.full(len(columns["request"]), len(run.tables[kind]) // 2))
        return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | columns)

    tables = {kind: rows.slice(0, 0) for kind, rows in run.tables.items()} | {
        Request: table(Request, request=ids, scheduled_ns=sent_ns, sent_ns=sent_ns),
        Outcome: table(
            Outcome, request=ids, end_ns=times_ns[:, -1], output_tokens=0 * ids + tokens
        ),
        Chunk: table(Chunk, request=ids.repeat(tokens), time_ns=times_ns.ravel()),
    }
    analysis = Analysis(replace(run, tables=tables), "")
    result, overview = analysis.diagnose(), analysis.overview()
    assert len(html.page(document(result, overview)).encode()) < 10_000_000
    (gaps,) = overview.timeline.lanes[0].spikes
    assert max(zip(gaps.lengths_ms, gaps.notes, strict=True)) == (310, f"request {victim}")
    assert victim in [request.id for request in overview.timeline.requests]
    assert overview.distributions[-1].values_ms[-1] == pytest.approx(310)
