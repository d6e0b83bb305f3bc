"""Predictions from the runs of other commands."""

from dataclasses import replace

import pytest

from stallscope import InputError, Load, predict
from stallscope.diagnosis.prediction.basis import of_load
from stallscope.run.reader import read_run
from stallscope.run.tables import Process
from support import unpack, warns

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("recording", "case"),
    [
        ("llama-healthy", "."),
        ("llama-one-slot", "."),
        ("h100-8b-healthy", "."),
        ("engines", "h200-8b"),
        ("engines", "sglang-healthy"),
        ("cluster", "h200-healthy"),
        ("cluster", "ranks-healthy"),
    ],
)
def test_unchanged_it_gives_what_the_run_measured(recording, case, tmp_path):
    result = predict(unpack(recording, tmp_path) / case, html=False)
    (stage,), (measured,) = result.stages, result.measured
    assert stage.e2e_ms.mean == pytest.approx(measured.e2e_ms, rel=0.15)
    assert stage.ttft_ms.mean == pytest.approx(measured.ttft_ms, rel=0.25)
    assert (
        stage.intervals["e2e_ms.mean"].low < measured.e2e_ms < stage.intervals["e2e_ms.mean"].high
    )


def test_a_queue_that_a_short_run_only_began_is_longer_when_steady(tmp_path):
    run = unpack("h200-0.5b-two-slots", tmp_path)
    as_sent, steady = (predict(run, load, html=False) for load in ({"requests": 24}, None))
    assert as_sent.stages[0].e2e_ms.mean == pytest.approx(as_sent.measured[0].e2e_ms, rel=0.15)
    assert steady.stages[0].e2e_ms.mean > 1.1 * as_sent.stages[0].e2e_ms.mean


def test_from_afar_a_quick_cpu_is_not_taken_for_a_gpu(tmp_path):
    run = read_run(unpack("llama-healthy", tmp_path))
    afar = replace(run, tables=run.tables | {Process: run.tables[Process].slice(0, 0)})
    assert not of_load(afar).fit.model.on_accelerator


def test_what_the_run_never_had_is_marked_and_less_sure(tmp_path):
    run = unpack("llama-healthy", tmp_path)
    near, far = (predict(run, scale=scale, html=False).stages[0] for scale in (1, 4))
    assert (near.concurrency, far.concurrency, near.outside_measured_range) == (1, 4, ())
    assert "Batches of 4 sequences; the run had up to 1." in far.outside_measured_range
    widths = [
        one.intervals["e2e_ms.mean"].high / one.intervals["e2e_ms.mean"].low for one in (near, far)
    ]
    assert widths[1] > 1.3 * widths[0]


def test_options_change_the_runs_traffic_and_a_load_replaces_it(tmp_path):
    run = unpack("h100-8b-healthy", tmp_path)
    changed, whole = (
        predict(run, load, html=False) for load in ({"output_tokens": 7}, Load(output_tokens=7))
    )
    shapes = [
        (s.concurrency, s.input_length.real.mean, s.output_length.real.mean)
        for s in (changed.stages[0], whole.stages[0])
    ]
    assert shapes == [(8, 158, 7), (1, 62, 7)] and changed.measured == ()


def test_a_run_that_the_simulation_does_not_explain_says_so(tmp_path):
    result = predict(unpack("cluster", tmp_path) / "ip-hash", html=False)
    assert result.recorded.replicas == 2 and warns(result, "on the run's own load")


@pytest.mark.parametrize(
    ("recording", "case", "kept"),
    [
        # vLLM reports no cached tokens for a request, and llama.cpp does.
        ("lab", "vllm-cpu-314", False),
        ("lab-gpu", "vllm-gpu-100", False),
        ("lab", "llama.cpp-460", False),
        # The cache was switched off by a flag, or by the requests, or held one prefix of two.
        ("lab", "vllm-cpu-304", False),
        ("lab", "llama.cpp-448", True),
        ("lab", "llama.cpp-449", True),
    ],
)
def test_shared_prefixes_hit_as_they_did_in_the_run(recording, case, kept, tmp_path):
    run = unpack(recording, tmp_path) / case / "run"
    sent = len(of_load(read_run(run)).requests)
    result = predict(run, {"requests": sent}, html=False)
    assert result.stages[0].ttft_ms.mean == pytest.approx(result.measured[0].ttft_ms, rel=0.1)
    assert warns(result, "keeps its share") == kept


def test_cached_tokens_do_not_make_prefills_look_cheap(tmp_path):
    lab, load = unpack("lab", tmp_path), {"prefix_tokens": 0, "input_tokens": 286}
    predicted = predict(lab / "vllm-cpu-314/run", load, html=False).stages[0]
    (without_cache,) = predict(lab / "vllm-cpu-304/run", html=False).measured
    assert predicted.ttft_ms.mean == pytest.approx(without_cache.ttft_ms, rel=0.25)


def test_a_full_kv_cache_is_not_taken_for_few_slots(tmp_path):
    result = predict(unpack("sglang-cpu-small-kv", tmp_path), html=False)
    assert (result.recorded.slots, result.capacity.saturates_first) == (4, "kv-cache")
    assert result.stages[0].preemptions == 0


@pytest.mark.parametrize(
    ("recording", "case", "late"),
    [
        ("engines", "sglang-healthy", True),
        ("engines", "h200-0.5b-eager", False),
        # A stall came before each last token.
        ("lab", "llama.cpp-442/run", False),
        ("vllm-cpu-healthy", ".", False),
    ],
)
def test_tokens_that_come_a_step_late_are_told_from_the_streams(recording, case, late, tmp_path):
    run = read_run(unpack(recording, tmp_path) / case)
    assert of_load(run).recorded_limits.late_tokens == late


def test_late_tokens_are_fitted_and_mixed_steps_marked_as_unmeasured(tmp_path):
    run = unpack("engines", tmp_path) / "sglang-healthy"
    same, mixed = (predict(run, batch_tokens=tokens, html=False) for tokens in (None, 16))
    assert same.stages[0].ttft_ms.mean == pytest.approx(same.measured[0].ttft_ms, rel=0.1)
    assert same.stages[0].tpot_ms.mean == pytest.approx(same.measured[0].tpot_ms, rel=0.1)
    marks = (" ".join(one.stages[0].outside_measured_range) for one in (same, mixed))
    assert ["both prefill and decode" in mark for mark in marks] == [False, True]


def test_a_watch_gives_its_traffic_and_its_speed(tmp_path):
    result = predict(unpack("watch-h200", tmp_path) / "run", html=False)
    assert (result.fit.source, result.stages[0].concurrency) == ("counters", 4)
    assert abs(result.fit.replay_error) < 0.15 and warns(result, "Assumed: Lengths vary")


def test_a_history_gives_its_rate(tmp_path):
    run = unpack("format-1-history", tmp_path) / "history"
    once, twice = (predict(run, scale=scale, html=False).stages[0] for scale in (1, 2))
    assert twice.rate_per_s == 2 * once.rate_per_s and twice.e2e_ms.mean > once.e2e_ms.mean


def test_requests_beyond_the_context_are_left_out_and_said(tmp_path):
    run = unpack("llama-healthy", tmp_path)
    assert warns(predict(run, {"input_tokens": "1000-3000"}), "longer than the context of 2,048")
    with pytest.raises(InputError, match="no request fits"):
        predict(run, {"input_tokens": 3000})


@pytest.mark.parametrize(
    ("recording", "case", "change", "message"),
    [
        ("watch", "idle", {}, "no steps to fit"),
        ("format-1", "trace", {}, "is no run of diagnose"),
        ("format-1", "missing", {}, "does not exist"),
        ("llama-healthy", ".", {"device": "H200"}, "does not show both"),
        ("llama-healthy", ".", {"host_speed": 2}, "steps are a CPU's"),
        ("h100-8b-healthy", ".", {"host_speed": 0}, "--host-speed"),
        ("llama-healthy", ".", {"check": True}, "needs the server's URL"),
        ("llama-healthy", ".", {"slots": 0}, "--slots"),
        ("llama-healthy", ".", {"routing": "best"}, "--routing"),
        ("llama-healthy", ".", {"load": {"speeed": 2}}, "no option 'speeed'"),
        ("llama-healthy", ".", {"load": {"rate": 1e5, "duration": 1e5}}, "over the limit"),
    ],
)
def test_bad_input_is_refused(recording, case, change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        predict(unpack(recording, tmp_path) / case, **change, out="out")
    assert not (tmp_path / "out").exists()
