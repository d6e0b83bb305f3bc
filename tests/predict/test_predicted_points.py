"""Real fitting runs, against points that `benchmarks/predicting/measure.py` then measured."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from stallscope import InputError, Load, predict
from stallscope.diagnosis.prediction.basis import of_load, of_watch
from stallscope.diagnosis.prediction.own_load import with_api_server_work
from stallscope.diagnosis.prediction.results import Settings
from stallscope.run.reader import read_run
from stallscope.workflows.simulated.setup import Changes, prepare, read_basis
from support import stallscope, unpack, warns

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks/predicting"))
from score import errors_of, host_speed_of, read_points

pytestmark = [pytest.mark.xdist_group("predicted"), pytest.mark.filterwarnings("error")]

CHAT = {"input_tokens": "200-800", "output_tokens": "64-192"}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return unpack("predict", tmp_path_factory.mktemp("predict"))


@pytest.fixture
def gpu(recorded):
    return recorded / "h100-dense/fit"


@pytest.mark.parametrize(
    ("name", "most"), [("h100-dense", 0.05), ("h100-moe", 0.05), ("llama.cpp", 0.1)]
)
def test_other_loads_and_settings_are_predicted(name, most, recorded):
    basis = read_basis(recorded / name / "fit")
    found = [errors_of(basis, point) for point in read_points(recorded / name)]
    errors = {key: np.median([abs(one[key][0]) for one in found]) for key in found[0]}
    assert len(found) > 20 and max(errors["e2e_ms.mean"], errors["tpot_ms.mean"]) <= most
    assert max(errors["ttft_ms.mean"], errors["ttft_ms.p99"], errors["e2e_ms.p99"]) <= 0.2
    assert np.mean([held for one in found for _, held in one.values()]) >= 0.85


def test_chunks_too_small_for_blas_are_found_from_the_steps(recorded, gpu):
    assert not read_basis(gpu).fit.model.small_passes
    load = {"concurrency": 1, "endpoint": "completions", "output_tokens": 2}
    small, larger = (
        predict(recorded / "llama.cpp/fit", load | {"input_tokens": tokens}, html=False).stages[0]
        for tokens in (30, 34)
    )
    assert small.ttft_ms.mean > 1.5 * larger.ttft_ms.mean


def test_a_small_error_does_not_pile_up_over_requests_that_followed_each_other(recorded):
    basis = read_basis(recorded / "llama.cpp/fit")
    slower = replace(basis, fit=replace(basis.fit, model=basis.fit.model.slowed(1.1, 1.1)))
    before, after = (prepare(one, None, Changes())[0].replay_error for one in (basis, slower))
    assert 0.08 < after - before < 0.2


def test_the_next_command_asks_for_prompts_without_their_chat_template(recorded):
    load = {"endpoint": "chat", "input_tokens": 40, "slo": "e2e=30s"}
    result = predict(recorded / "llama.cpp/fit", load, html=False)
    assert result.stages[0].input_length.real.mean > 60
    assert "--input-tokens 40 " in stallscope("report", result.run).stdout


def test_users_are_told_from_streams_that_begin_together(gpu):
    load = {"concurrency": 16, "input_tokens": 500, "output_tokens": 200, "slo": "ttft=100ms"}
    result = predict(gpu, load, html=False)
    assert result.slo.max_users >= 16 and not result.stages[0].goodput.met
    assert "16 streams that begin together miss it" in stallscope("report", result.run).stdout


def test_a_step_on_another_gpu_follows_its_bandwidth(gpu):
    """One stream of this model was measured at 4.6 ms a token on an H200."""
    result = predict(gpu, {"concurrency": 1}, device="H200", html=False)
    assert result.stages[0].tpot_ms.mean == pytest.approx(4.6, rel=0.15)
    assert "published peaks" in result.stages[0].outside_measured_range[-1]
    with pytest.raises(InputError, match="does not fit the RTX 3080 Ti"):
        predict(gpu, device="RTX 3080 Ti")


def test_a_slower_host_delays_short_prompts_and_not_decode_steps(gpu):
    load = {"concurrency": 1, "input_tokens": 32}
    same, slower = (predict(gpu, load, device="H200", host_speed=x) for x in (None, 0.5))
    assert warns(same, "--host-speed") and not warns(slower, "--host-speed")
    (before,), (after,) = same.stages, slower.stages
    assert 1.5 < round(after.ttft_ms.mean / before.ttft_ms.mean, 6) <= 2
    assert after.tpot_ms.mean == pytest.approx(before.tpot_ms.mean, rel=0.03)
    shown = " ".join(stallscope("report", slower.run).stdout.split())
    assert "host 0.5 times as fast" in shown and "--host-speed 0.5" in shown


def test_stalls_of_compilation_are_left_out_of_the_fit_and_said(recorded):
    """Without a stall, prompts of 2,827 and 4,380 tokens took 70 and 113 ms on this server,
    and with one about 900. The fit is 18% high there, which is pinned."""
    load = {"concurrency": 1, "input_tokens": 4380, "output_tokens": 2}
    result = predict(recorded / "h200-moe-compiling/fit", load, html=False)
    assert result.stages[0].ttft_ms.mean == pytest.approx(1.18 * 113, rel=0.05)
    assert warns(result, "Stalls took")


def test_graphs_for_more_tokens_than_the_slots_give_are_found_from_the_steps(recorded, gpu):
    """vLLM captures gpt-oss's for 1,024 tokens. A longer step took the host about 70 ms."""
    basis = read_basis(recorded / "h100-moe/fit")
    assert basis.graph_tokens(Settings(16, None, None, 1)) == 1024
    assert read_basis(gpu).graph_tokens(Settings(16, None, None, 1)) == 32


@pytest.mark.parametrize(
    ("name", "pool", "window_groups"), [("h100-moe", 1907 * 64, 1), ("cpu-gemma", 900 * 32, 5)]
)
def test_the_gauge_and_the_shape_show_what_sliding_windows_hold(
    name, pool, window_groups, recorded
):
    """A block of the pool is of one group of layers. Each model's windows are of 128 tokens."""
    limits = read_basis(recorded / name / "fit").recorded_limits
    lengths, block = np.array([300, 1000, 4000]), limits.block_tokens
    blocks = (lengths + block / 2 + window_groups * (128 + block)) / pool
    counted = of_watch([read_run(recorded / name / "fit")]).recorded_limits
    for use in limits.kv_use, counted.kv_use:
        assert use.held(lengths) / limits.kv_tokens == pytest.approx(blocks, rel=0.05)


@pytest.mark.parametrize("model", ["dense", "moe"])
def test_an_h200_is_predicted_from_an_h100(model, recorded):
    """The H200's host was a third faster. Without that knowledge, only the intervals hold."""
    basis, points = (
        read_basis(recorded / f"h100-{model}/fit"),
        read_points(recorded / f"h200-{model}"),
    )
    speed = host_speed_of(points, read_points(recorded / f"h100-{model}"))
    told = [errors_of(basis, point, device="H200", host_speed=speed) for point in points]
    for figure in "e2e_ms.mean", "tpot_ms.mean", "ttft_ms.mean":
        assert np.median([abs(one[figure][0]) for one in told]) <= 0.15
    untold = [errors_of(basis, point, device="H200") for point in points[::3]]
    assert np.mean([held for one in untold for _, held in one.values()]) >= 0.85


def test_the_api_servers_work_is_corrected_by_the_largest_batches(recorded, gpu):
    """At 256 streams of short prompts, vLLM's API server set the pace."""
    (point,) = (p for p in read_points(gpu.parent) if p["load"].get("concurrency") == 256)
    fitted, corrected = (
        abs(errors_of(basis, point)["tpot_ms.mean"][0])
        for basis in (of_load(read_run(gpu)), read_basis(gpu))
    )
    assert corrected < 0.1 < fitted
    few_streams = of_load(read_run(recorded / "llama.cpp/fit"))
    assert with_api_server_work(few_streams) is few_streams


@pytest.mark.parametrize("name", ["h100-dense", "h100-moe"])
def test_the_greatest_rate_lies_between_one_that_met_the_objective_and_one_that_did_not(
    name, recorded
):
    points = map(json.loads, (recorded / name / "points.jsonl").read_text().splitlines())
    lower, higher = (point for point in points if "slo" in point["load"])
    assert lower["goodput"]["share"] >= 0.95 > higher["goodput"]["share"]
    load = CHAT | {"endpoint": "completions", "slo": lower["load"]["slo"]}
    predicted = predict(recorded / name / "fit", load, html=False).slo.max_rate_per_s
    assert lower["load"]["rate"] < predicted < higher["load"]["rate"]


@pytest.mark.parametrize(
    ("change", "first"),
    [
        ({"slots": 8}, "slots"),
        ({"kv_tokens": 8000}, "kv-cache"),
        ({"batch_tokens": 128, "slots": 128, "kv_tokens": 10**6}, "batch-tokens"),
        ({"slots": 1024, "kv_tokens": 10**7}, "prefill"),
    ],
)
def test_it_says_what_saturates_first(change, first, gpu):
    assert predict(gpu, CHAT, **change, html=False).capacity.saturates_first == first


def test_the_answers_to_an_objective_agree_with_its_stages(gpu):
    load = CHAT | {"slo": "ttft=400ms,tpot=25ms"}
    asked = predict(gpu, load | {"rate": 100}, slots=8, price_per_hour=3.6, html=False)
    slo, (stage,) = asked.slo, asked.stages
    assert stage.overloaded and not slo.met
    assert slo.max_rate_interval.low < slo.max_rate_per_s < asked.capacity.requests_per_s
    assert slo.cost_per_million_tokens == pytest.approx(1000 / slo.max_rate_per_s / 128, rel=0.03)

    def met(**more):
        replicas = more.pop("replicas", 1)
        return predict(gpu, load | more, slots=8, replicas=replicas, html=False).slo.met

    assert met(rate=slo.max_rate_per_s * 0.9) and not met(rate=slo.max_rate_per_s * 1.1)
    assert met(rate=100, replicas=slo.replicas_needed + 1)
    assert not met(rate=100, replicas=slo.replicas_needed - 2)
    assert slo.max_users >= 8 and not met(concurrency=2 * slo.max_users)


def test_the_best_settings_come_as_the_servers_command(tmp_path):
    run = unpack("llama-one-slot", tmp_path)
    slo = predict(run, {"slo": "ttft=500ms"}, html=False).slo
    assert slo.best.settings.slots > 1 and slo.best.max_rate_per_s > 1.05 * slo.max_rate_per_s
    assert f"--parallel {slo.best.settings.slots} --ctx-size" in slo.best.command
    assert slo.best.command.startswith("llama-server") and slo.best.outside_measured_range


def test_shared_prefixes_need_the_cache_and_the_router_to_keep_them(gpu):
    load = Load(endpoint="completions", prefix_tokens=4000, prefixes=24, rate=4)

    def cached(**change):
        return predict(gpu, load, replicas=2, **change, html=False).stages[0].cached_share

    assert cached(routing="prefix") > 0.9 and cached(routing="random") < 0.7
    assert cached(routing="random", kv_tokens=10**6) > 0.9
