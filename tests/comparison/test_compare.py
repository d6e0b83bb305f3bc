"""`compare` on real recordings, some with their clocks stretched."""

from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope import InputError, compare
from stallscope.comparison.metrics import Criterion
from stallscope.comparison.samples import sample_run
from stallscope.comparison.verdict import compare_sides
from stallscope.report.document import Document, markdown
from stallscope.report.sheets import Section, Sheet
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


def test_failing_more_is_a_regression_however_fast(healthy):
    result = against(healthy, (0.5, {"failed": 10}))
    assert (result.verdict, result.regression) == ("inconclusive", True)
    assert against(healthy, (0.5, {"failed": 1})).verdict == "faster"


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

    sheet = Sheet(("name", "value"), [(text, "1")])
    page = markdown(Document("headline", [Section("title", sheet, [f"x {text}"])], ()))
    tokens = MarkdownIt().enable("table").parse(page)
    inline = [child.type for token in tokens[3:] for child in token.children or ()]
    assert set(inline) == {"text"}
    assert sum(token.type == "td_open" for token in tokens) == 2
    assert "@a" not in page
