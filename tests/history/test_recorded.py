"""What Prometheus scraped of real engines, written into another."""

import json

import pytest
from incident_scores import score
from monitoring import load, prometheus, write
from report.test_screen import check_screen

from stallscope import history
from support import unpack

pytestmark = pytest.mark.needs("prometheus")


def scored(name, tmp_path):
    folder = unpack("history", tmp_path) / name
    series, periods = load(folder), json.loads((folder / "truth.json").read_text())
    end_s = max(one["end_s"] for one in periods)
    with prometheus(tmp_path / "prometheus") as url:
        write(url, series)
        result = history(url, end=end_s + 12, html=False)
    check_screen(result)
    return score(result, periods)


def test_the_labs_incidents_are_dated_and_all_but_pauses_are_named(tmp_path):
    scores, false = scored("cpu", tmp_path)
    assert (len(scores), false) == (22, [])
    assert all(one.dated and not one.wrong for one in scores)
    assert [one.period["kind"] for one in scores if not one.named] == ["pauses"] * 2


def test_on_a_gpu_what_no_series_shows_is_slow_steps(tmp_path):
    scores, false = scored("h200", tmp_path)
    named = ["slow-steps", "slow-steps", "failed-requests", "prefill-interference"]
    assert ([one.cause for one in scores], false) == (named, [])
    assert max(abs(s) for one in scores for s in (one.start_error_s, one.end_error_s)) <= 6


def test_a_quiet_span_between_two_incidents_has_none(tmp_path):
    """Nothing after its end is read, so the early ones have only minutes to go by."""
    folder, found = unpack("history", tmp_path) / "cpu", []
    quiet = [p for p in json.loads((folder / "truth.json").read_text()) if not p["cause"]]
    with prometheus(tmp_path / "prometheus") as url:
        write(url, load(folder))
        for number, one in enumerate(quiet):
            span = {"start": one["start_s"], "end": one["end_s"], "out": str(number)}
            found += history(url, **span, match=[f"pod={one['replica']}-0"], html=False).incidents
    assert (len(quiet), found) == (24, [])


def test_sglang_times_no_gaps_of_answers_that_are_not_streamed(tmp_path):
    scores, false = scored("sglang", tmp_path)
    assert (len(scores), false) == (8, [])
    assert all(one.dated and not one.wrong for one in scores)
    assert [one.period["kind"] for one in scores if not one.named] == ["pauses"]


def test_replicas_of_one_job_are_set_against_each_other(tmp_path):
    scores, false = scored("fleet", tmp_path)
    assert (len(scores), false) == (6, [])
    assert [one.cause for one in scores] == [one.period["cause"] for one in scores]
    # Its backlog outlasted it.
    assert [one.period["kind"] for one in scores if not one.dated] == ["surge"]
