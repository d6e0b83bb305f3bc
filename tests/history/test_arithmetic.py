"""Counters, times and slices, on any input."""

from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope import InputError
from stallscope.diagnosis.history.analysis import HistoryAnalysis
from stallscope.monitoring.counters import gains, rates, resets
from stallscope.monitoring.names import readings
from stallscope.monitoring.samples import Samples
from stallscope.monitoring.times import parse_span
from stallscope.report.results.any_result import document_of
from stallscope.run.history import (
    DOWN_S,
    RESTARTED,
    SCRAPES_FILE,
    HistoryManifest,
    HistoryRun,
    HostSignal,
    Replica,
    Scrapes,
    read_history,
    write_history,
)

NOW_S = 1_800_000_000
COLUMNS = sorted({one.column for each in readings().values() for one in each})
COLUMNS += [*HostSignal, RESTARTED, DOWN_S]


@given(st.lists(st.tuples(st.integers(0, 1000), st.booleans(), st.booleans()), min_size=2))
def test_gains_add_up_over_restarts_and_missing_samples(steps):
    rises, restarts, missing = map(np.array, zip(*steps, strict=True))
    totals = np.cumsum(rises, dtype=float)
    restarts[0] = missing[0] = missing[-1] = False
    # What rose before a restart is lost unless it was read.
    missing[:-1] &= ~restarts[1:]
    missing &= ~restarts
    for place in np.flatnonzero(restarts):
        totals[place:] -= totals[place - 1]
    assert gains(np.where(missing, np.nan, totals), restarts).sum() == rises[1:].sum()


def test_a_small_fall_is_no_restart_and_is_not_gained_twice():
    values = np.array([1000.0, 1100, 1090, 1200, 5])
    assert resets(values).tolist() == [False] * 4 + [True]
    assert gains(values, np.zeros(5, bool)).tolist() == [0, 100, 0, 100, 5]


@given(st.floats(0.1, 1e6), st.floats(0, 14), st.integers(1, 60))
def test_a_steady_rate_is_the_same_at_another_exporters_times(rate, shift_s, every_s):
    own_s, asked_s = every_s * np.arange(600.0), shift_s + 15 * np.arange(30)
    found = rates(Samples("", {}, own_s, 1e3 + rate * own_s), asked_s)
    assert found[1:] == pytest.approx(rate)


@given(st.integers(60, 300 * 86400), st.integers(-12, 12))
def test_a_time_means_the_same_however_it_is_written(ago_s, zone_h):
    moment = datetime.fromtimestamp(NOW_S - ago_s, UTC)
    hours, seconds = divmod(ago_s, 3600)
    for start in (
        *(moment, moment.astimezone(timezone(timedelta(hours=zone_h))).isoformat()),
        *(f"{moment:%Y-%m-%dT%H:%M:%SZ}", f"{moment:%Y-%m-%d %H:%M:%S}", NOW_S - ago_s),
        *(f"{1000 * (NOW_S - ago_s)}", f"-{ago_s}s", f"now-{hours}h{seconds}s"),
        f"{hours} Hours {seconds} seconds ago",
    ):
        assert parse_span(start, None, NOW_S) == (NOW_S - ago_s, NOW_S)


@given(st.text(max_size=40))
def test_any_other_time_is_refused_or_in_the_past(text):
    try:
        start_s, end_s = parse_span(text, None, NOW_S)
    except InputError:
        return
    assert start_s < end_s == NOW_S


def random_run(seed):
    """Any signals, with gaps, zeros and bursts, and with no regard for each other."""
    rng, scrapes = np.random.default_rng(seed), []
    for _ in range(rng.integers(1, 4)):
        count = rng.choice([2, 3, 30, 200])
        time_s = NOW_S + np.cumsum(rng.choice([1, 15, 15, 15, 900], count), dtype=float)
        columns = {}
        for name in rng.choice(COLUMNS, rng.integers(1, 2 * len(COLUMNS))).tolist():
            values = rng.lognormal(rng.uniform(-4, 8), rng.uniform(0, 2), count)
            values[rng.random(count) < rng.choice([0, 0.3, 0.97])] = rng.choice([0, np.nan])
            columns[name] = values.astype(np.float32)
        scrapes.append(Scrapes(time_s, {n: c for n, c in columns.items() if not np.isnan(c).all()}))
    replicas = tuple(Replica(name=str(n), engine="vllm") for n in range(len(scrapes)))
    span = {"start_s": NOW_S, "end_s": float(max(one.time_s[-1] for one in scrapes))}
    return HistoryRun(HistoryManifest(**span, step_s=15, scrape_s=15, replicas=replicas), scrapes)


@settings(max_examples=150, deadline=None)
@given(st.integers(0, 2**32))
@pytest.mark.filterwarnings("error")
def test_any_series_give_a_result_whose_losses_are_within_its_budget(seed):
    result = HistoryAnalysis(random_run(seed)).diagnose("run")
    assert result.assessment != "healthy"
    assert all(line.seconds > 0 for line in result.budget)
    assert sum(finding.lost_share for finding in result.findings) <= 1.001
    assert document_of(result).headline == result.verdict


def test_a_run_that_was_cut_keeps_its_whole_replicas(tmp_path):
    run = next(run for run in map(random_run, range(99)) if len(run.scrapes) == 3)
    write_history(tmp_path / "run", run)
    file = tmp_path / "run" / SCRAPES_FILE
    file.write_bytes(file.read_bytes()[:-20])
    result = HistoryAnalysis(read_history(tmp_path / "run")).diagnose("run")
    assert (result.cut_short, len(result.replicas)) == (True, 2)
    file.unlink()
    with pytest.raises(InputError, match="missing or damaged"):
        read_history(tmp_path / "run")


def test_a_sample_that_a_step_repeats_is_no_pause():
    time_s = 15.0 * np.arange(8)
    series = Samples("a", {}, time_s, np.array([0, 15, 15, 45, 60, 60, 60, 75.0]))
    assert rates(series, time_s)[1:] == pytest.approx([1, 1, 1, 1, 0, 0, 1])
