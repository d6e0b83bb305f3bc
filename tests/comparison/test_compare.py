"""`compare` on real recordings, some with their clocks stretched."""

from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mock_server import HANG_UP, event
from stallscope import InputError, Load, bench, compare
from stallscope.comparison.metrics import Criterion
from stallscope.comparison.samples import sample_run
from stallscope.comparison.verdict import compare_sides
from stallscope.report.document import Document, Section, Table, Text
from stallscope.report.render.markdown import markdown
from stallscope.run.reader import read_run
from stretching import with_stages
from support import stallscope, stallscope_json, unpack


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    names = ("0.5b-healthy", "0.5b-neighbours", "0.5b-neighbours-deep", "0.5b-eager")
    return {name[5:]: unpack(f"h100-{name}", tmp_path_factory.mktemp("runs")) for name in names}


@pytest.fixture(scope="module")
def healthy(runs):
    return sample_run(read_run(runs["healthy"]), "healthy")


def against(sample, *changes, metric="e2e_ms"):
    a = with_stages(sample, *[(1, {})] * len(changes))
    return compare_sides([a], [with_stages(sample, *changes)], Criterion(metric), ())


def test_a_regression_fails_the_gate_and_shows_where_the_time_went(runs):
    pair = runs["healthy"], runs["neighbours"]
    result = stallscope_json("compare", *pair, "--fail-on", "slower", "--out", "page", status=1)
    assert result["verdict"] == "slower"
    for name in ("ttft_ms", "tpot_ms", "e2e_ms", "output_tokens_per_s", "e2e_p99_ms"):
        found = result["metrics"][name]
        assert found["low"] < found["ratio"] == pytest.approx(found["b"] / found["a"])
    assert result["stages"][0]["metrics"]["gpu_memory_bytes"]["low"] is None
    assert result["budget"][0]["state"] == "cpu-wait"
    assert any("between restarts" in warning for warning in result["warnings"])
    assert "B is slower" in Path("page/report.html").read_text()
    done = stallscope("compare", *pair[::-1], "--fail-on", "inconclusive", "--markdown")
    assert (done.returncode, done.stdout[:13]) == (0, "**B is faster")


def test_a_run_is_the_same_as_itself(runs):
    result = compare(runs["healthy"], runs["healthy"].parent)
    assert (result.verdict, result.differences) == ("same", ())


def test_what_else_differs_is_listed(runs):
    deep = compare(runs["neighbours"], runs["neighbours-deep"]).differences
    assert ("observer.deep", "-", "on", False) in map(msgspec.structs.astuple, deep)
    result = compare(runs["healthy"], runs["eager"], intended=["--enforce-eager"])
    intended = {difference.name: difference.intended for difference in result.differences}
    assert intended["setting.enforce_eager"] and not intended["load.concurrency"]
    assert result.verdict == "inconclusive"
    assert result.summary.startswith("The sides ran under different loads")


def test_a_gain_at_one_load_that_is_a_loss_at_another_is_said_first(healthy):
    result = against(healthy, (0.5, {}), (2, {}))
    assert result.summary.startswith("A trade-off: B is faster at 8 at once")
    assert (result.verdict, result.regression) == ("inconclusive", True)


def test_shorter_answers_are_no_gain_in_whole_requests(healthy):
    shorter = (0.5, {"tokens": 0.5})
    assert against(healthy, shorter).verdict == "inconclusive"
    assert against(healthy, shorter, metric="tpot_ms").verdict == "faster"


def both(sample, a, b):
    return compare_sides([with_stages(sample, *a)], [with_stages(sample, *b)], Criterion(), ())


FAILING, STRAY = {"ok": 43, "failed": 57}, {"ok": 4999, "failed": 1}


@pytest.mark.parametrize(
    ("a", "factor", "b", "verdict", "regression", "opening"),
    [
        ({}, 0.5, FAILING, "inconclusive", True, "57% of B's requests failed"),
        ({}, 1, FAILING, "inconclusive", True, "57% of B's"),
        ({}, 2, FAILING, "slower", True, "57% of B's"),
        (FAILING, 2, {}, "inconclusive", False, "57% of A's"),
        (FAILING, 1, {}, "inconclusive", False, "57% of A's"),
        (FAILING, 0.5, {}, "faster", False, "57% of A's"),
        (FAILING, 0.5, FAILING, "inconclusive", False, "57% of B's"),
        (FAILING, 1, FAILING, "inconclusive", False, "57% of B's"),
        (FAILING, 2, FAILING, "inconclusive", False, "57% of B's"),
        ({}, 0.5, STRAY, "faster", False, "0.02% of B's"),
        (STRAY, 1, {}, "same", False, "0.02% of A's"),
        ({}, 0.5, STRAY | {"failed_s": 1e5}, "inconclusive", False, "0.02% of B's"),
        ({}, 0.5, STRAY | {"server_gone": True}, "inconclusive", True, "0.02% of B's"),
        ({"ok": 5000}, 0.5, {"ok": 4990, "failed": 10}, "inconclusive", True, "0.2% of B's"),
        ({}, 0.5, {"ok": 50, "unfinished": 50}, "inconclusive", False, "50 of B's 100"),
        ({}, 0.5, {"ok": 492, "unfinished": 8}, "faster", False, "8 of B's 500"),
    ],
)
def test_no_side_wins_or_draws_on_its_survivors(
    healthy, a, factor, b, verdict, regression, opening
):
    result = both(healthy, [(1, a)], [(factor, b)])
    assert (result.verdict, result.stages[0].verdict) == (verdict, verdict)
    assert (result.regression, result.runs_needed) == (regression, None)
    assert result.summary.startswith(opening)
    assert ("B is" in result.summary) == (verdict != "inconclusive")


def test_one_load_that_fails_is_not_diluted_even_if_only_b_has_it(healthy):
    for loads_of_a in (1, 2):
        result = both(healthy, [(1, {})] * loads_of_a, [(0.5, {"ok": 10**5}), (0.5, FAILING)])
        assert (result.verdict, result.failures[1].failing) == ("inconclusive", True)
        assert "faster" not in result.summary


def test_failures_of_real_runs_fail_the_gate(mock):
    def run(name, works):
        mock.script = lambda number: mock.answer(3) if works(number) else [event(), HANG_UP]
        bench(mock.url, Load(requests=8, concurrency=4), out=name, html=False)

    run("whole", lambda _: True)
    run("half", lambda number: number % 2)
    run("none", lambda _: False)
    done = stallscope("compare", "half", "half", "--fail-on", "slower", "--markdown")
    assert done.returncode == 1
    assert done.stdout.startswith("**50% of B's requests failed (4 of 8: 4 cut), and 50% of A's")
    result = stallscope_json("compare", "whole", "none", "--out", "page")
    assert (result["verdict"], result["regression"]) == ("inconclusive", True)
    assert result["failures"][1]["kinds"] == {"cut": 8}
    assert "requests failed" in Path("page/report.html").read_text()
    assert compare("none", "whole").summary.startswith("100% of A's requests failed")


def test_an_unclear_result_says_how_many_runs_would_settle_it(healthy):
    sides = [[with_stages(healthy, (f, {})) for f in side] for side in ((1, 1.1), (1.02, 1.15))]
    result = compare_sides(*sides, Criterion(), ())
    assert result.verdict == "inconclusive"
    assert f"About {result.runs_needed} runs a side" in result.summary


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b": "absent"}, "does not exist"),
        ({"metric": "speed"}, "metric"),
        ({"margin": 0}, "margin"),
    ],
)
def test_bad_input(runs, options, message):
    with pytest.raises(InputError, match=message):
        compare(**{"a": runs["healthy"], "b": runs["healthy"]} | options)


@given(st.text(st.sampled_from("a_*|<>[]()`@#1!\n\\:/w."), max_size=20))
def test_text_stays_text_in_markdown(text):
    from markdown_it import MarkdownIt

    table = Table(("name", "value"), [(text, "1")])
    page = markdown(Document(headline="h", body=[Section("title", [table, Text(f"x {text}")])]))
    tokens = MarkdownIt().enable("table").parse(page)
    inline = [child.type for token in tokens[3:] for child in token.children or ()]
    assert set(inline) == {"text"}
    assert sum(token.type == "td_open" for token in tokens) == 2
    assert "@a" not in page
