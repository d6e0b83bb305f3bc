"""The protocol of `predict URL`, on a mock."""

import json
import time
from pathlib import Path

import pytest

from stallscope import InputError, Load, analyse, bench, export, predict
from stallscope.load.plan import plan_load
from stallscope.run.reader import read_run
from stallscope.run.tables import Request
from stallscope.workflows.simulated.traffic import Requested
from support import stallscope, stallscope_json, unpack


def test_the_simulated_requests_are_those_that_bench_sends(mock):
    lengths = {"input_tokens": "lognormal:40,20", "output_tokens": "2-9", "prefix_tokens": 30}
    load = Load(rate=500, requests=30, seed=5, **lengths)
    sent = read_run(Path(bench(mock.url, load, html=False).run)).rows(Request)
    plan = plan_load(load, 0)
    jobs = Requested(plan, {"chat": 0}).demand(plan.workload.stages[0]).jobs
    assert [(job.prompt_tokens, job.decode_steps + 1) for job in jobs] == [
        (one.input_tokens, one.output_tokens) for one in sent
    ]
    assert [job.scheduled_s for job in jobs] == pytest.approx(
        [(one.scheduled_ns - sent[0].scheduled_ns) / 1e9 for one in sent], abs=1e-6
    )


def test_a_url_is_fitted_checked_and_stored(mock):
    load = ("--concurrency", 2, "--requests", 10, "--output-tokens", 8)
    result = stallscope_json(
        "predict", mock.url, *load, "--fit-duration", 3, "--check", "--out", "p"
    )
    assert (
        result["check"]["stages"][0]["requests"]["ok"]
        == result["stages"][0]["requests"]["ok"]
        == 10
    )
    assert {one["figure"] for one in result["check"]["figures"]} >= {"ttft_ms.p99", "e2e_ms.mean"}
    assert stallscope_json("report", "p") == result
    shown = stallscope("report", "p").stdout
    (took,) = (one for one in result["check"]["figures"] if one["figure"] == "e2e_ms.mean")
    following = "predict p " if took["within_interval"] else "report p/check"
    assert "Checked on the server" in shown and f"   stallscope {following}" in shown
    assert "predicted, for requests at random times" in Path("p/report.html").read_text()
    assert export("p", "csv", out="tables").files and export("p", "markdown", out="p.md").files
    again = predict("p", {"slo": "e2e=9s"}, html=False)
    assert (again.fitted_on, again.traffic) == (str(Path("p/fit")), result["traffic"])
    assert " --output-tokens 8 --slo " in stallscope("report", again.run).stdout
    assert analyse("p/fit", html=False).stages[0].requests.failed == 0


def test_a_prompt_that_is_refused_as_too_long_is_halved(mock):
    def refusal(body):
        too_long = len(body["messages"][-1]["content"]) > 2000
        return 429 if len(mock.bodies) > 60 else 400 if too_long else None

    mock.refusal = refusal
    # With so much time, the lengths do not depend on the machine's speed. The 429 ends the load.
    result = predict(mock.url, {"concurrency": 1, "requests": 5}, fit_duration=3600, html=False)
    lengths = [len(prompt.split()) for prompt in mock.prompts]
    (refused,) = (place for place, prompt in enumerate(mock.prompts) if len(prompt) > 2000)
    assert max(lengths[refused + 1 :]) == pytest.approx(lengths[refused] / 2, abs=2)
    assert len(lengths) > 60 and result.fit.measured_range.batch > 1


def test_a_server_that_turns_requests_away_gets_no_more(mock):
    mock.refusal = lambda body: 429 if len(mock.bodies) > 6 else None
    predict(mock.url, fit_duration=30, html=False)
    assert len(mock.bodies) < 12


def test_a_failing_server_gives_status_3(mock):
    mock.refusal = lambda body: 500
    assert "no request succeeded" in stallscope_json("predict", mock.url, status=3)["error"]


def test_nothing_is_sent_if_the_question_is_wrong(mock):
    for wrong in (
        {"check": True, "slots": 2},
        {"device": "H1000"},
        {"load": {"dataset": "none.csv"}},
    ):
        with pytest.raises(InputError):
            predict(mock.url, **wrong)
    assert not mock.paths


def test_an_objective_that_no_rate_meets_gives_status_1(tmp_path):
    run = unpack("llama-healthy", tmp_path)
    statuses = [stallscope("predict", run, "--slo", f"e2e={s}s").returncode for s in (60, 0.01)]
    assert statuses == [0, 1]


def test_the_fitting_load_ends_on_time_and_quietly_with_requests_under_way(mock):
    def script(number):
        time.sleep(20 * (number > 12))
        yield from mock.answer(8)

    mock.script = script
    result = stallscope_json("predict", mock.url, "--fit-duration", 3, "--concurrency", 1)
    assert analyse(result["fitted_on"], html=False).stages[0].requests.unfinished > 0


@pytest.mark.parametrize("load", [{"endpoint": "embeddings"}, {"images": 1}])
def test_a_load_without_a_model_is_refused_before_anything_is_sent(load, mock):
    with pytest.raises(InputError, match="no model of embeddings, rankings or images"):
        predict(mock.url, load, html=False)
    assert not mock.bodies


def test_the_fit_streams_and_ends_with_the_lengths_of_the_loads_texts(mock):
    Path("texts.jsonl").write_text(json.dumps({"prompt": "word " * 20}))
    load = {"dataset": "texts.jsonl", "stream": False, "output_tokens": 4}
    result = predict(mock.url, load, fit_duration=8, html=False)
    assert all(body["stream"] for body in mock.bodies[1:]) and result.stages[0].e2e_ms.mean > 0
    assert any(body["max_tokens"] in (3, 4) for body in mock.bodies[1:])
