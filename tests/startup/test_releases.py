"""Each release's wordings. The files are real; lines written here follow the releases' sources."""

import gzip
import json
from pathlib import Path

import pytest

from stallscope.diagnosis.startup.analysis import judge_startup
from stallscope.engines.logs.reading import read_log
from support import causes, sample

LOGS = Path(__file__).parent / "logs"
ARGUMENTS, READY = "non-default args: {}", "Starting vLLM server on http://0.0.0.0:8000"
CONFIG = "Initializing a V1 LLM engine (v0) with config: enforce_eager=False, device_config=cuda"
RATES = "Avg prompt throughput: 1.0 tokens/s, Avg generation throughput: 9.0 tokens/s"
DECODE = (
    "Decode batch, #running-req: 2, #token: 9, {}, gen throughput (token/s): 5.0, #queue-req: 1"
)


def read(*lines):
    Path("log").write_text("\n".join(lines) + "\n")
    return read_log(Path("log"))


def line(message, at_s=0, process="APIServer pid=1"):
    return f"({process}) INFO 01-05 10:{at_s // 60:02}:{at_s % 60:02} [a.py:1] {message}"


def vllm(*messages):
    return read(*(line(message, 30 * n) for n, message in enumerate(messages)))


def sglang(*lines):
    return read(*(f"[2026-01-05 10:00:00{text}" for text in lines))


def real(name):
    return gzip.decompress((LOGS / f"{name}.txt.gz").read_bytes()).decode()


def in_effect(log):
    return {setting.name: setting.in_effect + "!" * setting.fell_back for setting in log.settings}


def test_tagged_compile_lines_and_the_table_of_backends_of_0_36():
    log = read(real("vllm-0.36-gpu"))
    assert (log.phases_s["compile"], log.tracing_s) == (24.2, 6.43)
    assert causes(judge_startup(log)) == ["cold-compile"]
    # Nothing says whether scheduling is asynchronous.
    assert in_effect(log) == {
        "prefix_caching": "on",
        "cuda_graphs": "full_and_piecewise",
        "attention_backend": "triton_attn",
    }
    assert (log.statuses, log.compiles_while_serving) == ({200: 13}, 1)


def test_the_json_formatter_of_a_cpu_server_whose_engine_was_killed():
    log = read(real("vllm-json"))
    assert (log.answering_after_s, log.phases_s["weight-load"]) == (15, 4.322)
    assert (log.reports.kv_usage.max, log.preemptions) == (1, 2)
    assert (log.statuses, log.crashed) == ({200: 11, 400: 1, 500: 3}, True)
    assert in_effect(log)["attention_backend"] == "cpu_attn"


def test_the_rust_front_end_with_two_engines_of_which_one_was_killed():
    log = read(real("vllm-rust-two-engines"))
    assert (log.answering_after_s, sum(log.phases_s.values())) == pytest.approx((25, 25))
    assert (log.reports.waiting.max, log.reports.kv_usage.max) == (4, 0.045)
    assert (log.statuses, log.aborted, log.crashed) == ({200: 19, 400: 1, 500: 1}, 6, True)


def test_a_real_sglang_under_load():
    log = read(real("sglang-small-kv"))
    assert log.phases_s == {"imports": 25, "weight-load": 2.63, "warm-up": 4, "other": 7.37}
    assert (log.reports.count, log.reports.waiting.max, log.reports.kv_usage.max) == (30, 7, 0.96)
    assert (log.preemptions, log.statuses, log.crashed) == (1, {200: 18, 400: 1}, False)
    assert in_effect(log)["cuda_graphs"] == "none!"


@pytest.mark.parametrize(
    ("messages", "name", "expected"),
    [
        (["Using Flash Attention backend on V1 engine."], "attention_backend", "flash_attn"),
        (["Using Triton MLA backend."], "attention_backend", "triton_mla"),
        (["Using FlashInfer backend with HND KV cache"], "attention_backend", "flashinfer"),
        (
            ["Using FLASHINFER attention backend out of potential"],
            "attention_backend",
            "flashinfer",
        ),
        (["Using Flash Attention backend for ViT model."], "attention_backend", None),
        (["Using Marlin backend."], "attention_backend", None),
        (
            [f"  attention |  4 | {name} | x" for name in ("GDN_ATTN", "FLASHINFER", "FLASH_ATTN")],
            "attention_backend",
            "flashinfer",
        ),
        ([CONFIG], "cuda_graphs", None),
        ([CONFIG, "Graph capturing finished in 24 secs, took 0.7 GiB"], "cuda_graphs", "on"),
        ([CONFIG + ', compilation_config={"cudagraph_mode":1,'], "cuda_graphs", "piecewise"),
        ([CONFIG + ', {"cudagraph_mode":[2,1],'], "cuda_graphs", "full_and_piecewise"),
        (
            ["CUDA graphs are not supported with stock. Overriding cudagraph_mode FULL to NONE."],
            "cuda_graphs",
            "none!",
        ),
        (
            ["KV connector X requires it. Overriding cudagraph_mode from FULL to PIECEWISE."],
            "cuda_graphs",
            "piecewise!",
        ),
        ([CONFIG], "async_scheduling", None),
        (["non-default args: {'async_scheduling': True}"], "async_scheduling", None),
        (["non-default args: {'async_scheduling': False}"], "async_scheduling", "off"),
        (["Async scheduling will be disabled because it is not"], "async_scheduling", "off!"),
        (["Disabling prefix caching: model has non-causal"], "prefix_caching", "off!"),
    ],
)
def test_a_setting_is_what_the_log_says_or_unknown(messages, name, expected):
    assert in_effect(vllm(ARGUMENTS, *messages)).get(name) == expected


@pytest.mark.parametrize(
    ("text", "deferred"),
    [
        (
            f"{RATES}, Running: 2 reqs, Swapped: 0 reqs, Pending: 3 reqs, GPU KV cache usage: "
            "50.0%, CPU KV cache usage: 1.0%.",
            0,
        ),
        (f"Engine 000: {RATES}, Running: 2 reqs, Waiting: 3 reqs, GPU KV cache usage: 50.0%", 0),
        (
            f"Engine 000: {RATES}, Running: 2 reqs, Waiting: 7 reqs, Deferred: 4 reqs, Finished: "
            "1 reqs, CPU KV cache usage: 50.0%",
            4,
        ),
    ],
)
def test_reports(text, deferred):
    reports = vllm(text).reports
    assert (reports.running.max, reports.waiting.max, reports.kv_usage.max) == (2, 3, 0.5)
    assert reports.deferred.max == deferred


def test_a_draft_model_s_compile_is_counted_once():
    old = vllm(*(f"torch.compile takes {s} s in total" for s in (20, 25)))
    new = vllm(*(f"[{t}] torch.compile took {s} s in total" for t, s in (("a", 20), ("b", 5))))
    assert old.phases_s["compile"] == new.phases_s["compile"] == 25


def test_data_parallel_engines_are_reported_apart():
    report = (
        f"Engine 00{{}}: {RATES}, Running: 2 reqs, Waiting: {{}} reqs, GPU KV cache usage: {{}}%"
    )
    log = vllm(report.format(0, 5, 99.0), report.format(1, 0, 10.0))
    assert log.reports is None
    found = {n: (r.queued_on_full_kv, r.kv_usage.mean) for n, r in log.reports_by_engine.items()}
    assert found == {"0": (1, 0.99), "1": (0, 0.1)}


def test_of_engines_that_start_side_by_side_the_last_counts():
    loaded = "Model loading took 1 GiB memory and {} seconds"
    ready = "init engine (profile, create kv cache, warmup model) took {} s"
    first, second = "EngineCore_DP0 pid=2", "EngineCore_DP1 pid=3"
    log = read(
        line(ARGUMENTS),
        line(CONFIG, 10, first),
        line(loaded.format(5), 15, first),
        line(loaded.format(50), 60, second),
        line(ready.format(48), 63, first),
        line(ready.format(9), 69, second),
        line(READY, 70),
    )
    assert log.phases_s == {"imports": 10, "weight-load": 50, "warm-up": 9, "other": 1}


def test_a_process_that_is_spawned_late_is_no_new_start_but_a_restart_is():
    imports = "Automatically detected platform cuda."
    start = (imports, ARGUMENTS, CONFIG, READY)
    assert vllm(*start, imports, READY) == vllm(*start)
    again = vllm(*start, *start)
    assert (again.starts, again.phases_s) == (2, vllm(*start).phases_s)


def test_errors_after_a_stop_are_no_crash():
    stop, error = (
        "[shutdown] API server: shutdown triggered",
        "EngineCore encountered a fatal error",
    )
    assert not vllm(READY, stop, error).crashed
    assert vllm(READY, error, stop).crashed
    again = vllm(ARGUMENTS, error, ARGUMENTS, READY)
    assert (again.crashed, again.earlier_crashes) == (False, 1)
    assert not vllm(error, ARGUMENTS, READY).crashed


def test_only_the_statuses_of_inference_requests_count():
    access = 'INFO:     10.0.0.1:5 - "{} HTTP/1.1" {} Reason'
    failed = access.format("POST /v1/chat/completions", 500)
    record = {"asctime": "2026-01-05 10:00:00,000", "message": failed[10:]}
    log = read(
        line(READY),
        access.format("GET /health", 503),
        access.format("POST /tokenize", 500),
        line(f"Received request 1: prompt: '{failed}'"),
        f"(APIServer pid=1) {failed}",
        json.dumps(record),
    )
    assert log.statuses == {500: 2}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            "{'disable_cuda_graph': False, 'cuda_graph_config': {'decode': {'backend': 'disabled'",
            "none",
        ),
        (
            "{'cuda_graph_config': {'decode': {'backend': 'full'}, 'x': {'backend': 'disabled'",
            "on",
        ),
        ("ServerArgs(cuda_graph_config=Config(decode=PhaseConfig(backend='disabled'", "none"),
        ("ServerArgs(model_path='m', disable_cuda_graph=True", "none"),
        ("ServerArgs(model_path='m'", None),
    ],
)
def test_sglang_s_graphs(config, expected):
    assert in_effect(sglang(f"] server_args={config}")).get("cuda_graphs") == expected


def test_sglang_s_ranks_count_once_and_its_engines_apart():
    retracted = "KV cache pool is full. Retract requests. #retracted_reqs: 2, #new_tokens_gained: 9"
    ranks = [f" DP{rank // 2} TP{rank} PID123456{rank}] " for rank in range(4)]
    pools = "full token usage: 0.10, #swa token: 9, swa token usage: 0.95"
    log = sglang(
        *(rank + retracted for rank in ranks),
        ranks[0] + DECODE.format("token usage: 0.45"),
        ranks[2] + DECODE.format(pools),
    )
    assert log.preemptions == 4
    assert {n: r.kv_usage.max for n, r in log.reports_by_engine.items()} == {"0": 0.45, "1": 0.95}


@pytest.mark.parametrize(
    ("name", "answering_after_s"),
    [
        ("vllm-0.36.0-cpu/startup.log", 97),
        ("vllm-0.36.0-cpu/dp2-startup.log", 60),
        ("vllm-0.36.0-cpu/rust-startup.log", 19),
        ("vllm-0.36.0-gpu/gpt-oss.log", 212),
        ("vllm-0.26.0-gpu/small-kv.log", 91),
    ],
)
def test_a_real_start_s_phases_fill_it(name, answering_after_s):
    log = read_log(sample(name))
    assert (log.starts, log.answering_after_s, log.crashed) == (1, answering_after_s, False)
    assert sum(log.phases_s.values()) == pytest.approx(answering_after_s, abs=0.01)
