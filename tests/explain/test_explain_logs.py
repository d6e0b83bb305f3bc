"""Findings from pasted text. The files in `pasted` and the lines here are made up, in the engines'
formats."""

import gzip
import json
import math
import re
import subprocess
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallscope import InputError, analyse, compare
from stallscope.diagnosis.saved.analysis import judge_saved
from stallscope.engines.logs.reading import read_log
from stallscope.run.saved import SavedManifest
from stallscope.run.served import Benchmark, Deployment, Log, Report, Request, Series
from stallscope.run.startup import LogFacts
from support import COMMAND, causes, read_pasted, sample, warns

HERE = Path(__file__).parent
CASES = {
    "ollama-few-layers": ["weights-on-host"],
    "llamacpp-prompt-read-again": ["prefix-cache-miss"],
    "vllm-awq-forced": ["slow-backend"],
    "vllm-triton-on-xpu": ["slow-backend"],
    "vllm-stats-cache-full": ["kv-preemption"],
    "sglang-capped-slots": ["queueing"],
    "vllm-bench-table": ["queueing"],
    "vllm-large-dense-normal": [],
}
PREFIXES = {
    "journald": "Jun 09 09:14:02 host serve[12]: ",
    "journald-iso": "2026-06-09T09:14:02+02:00 host serve[12]: ",
    "compose": "llm-1  | ",
    "kubectl": "[pod/llm-7d9c6b5f4-x2x8k/server] ",
    "cri": "2026-06-09T09:14:02.123456789Z stdout F ",
    "quoted": "> ",
}


def text_of(path):
    return gzip.decompress(path.read_bytes()).decode()


def case(name):
    return text_of(HERE / "pasted" / f"{name}.txt.gz")


def page(name):
    return text_of(HERE / "pages" / f"{name}.prom.gz")


def behind(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def vllm(*reports, start=(), at_s=0, period_s=10):
    """A report is its output rate, running, and perhaps waiting, KV usage and prompt rate."""

    def report(output, running, waiting=0, kv=5.0, prompt=0.0):
        return (
            f"Engine 000: Avg prompt throughput: {prompt} tokens/s, Avg generation throughput: "
            f"{output} tokens/s, Running: {running} reqs, Waiting: {waiting} reqs, GPU KV cache "
            f"usage: {kv}%"
        )

    messages = [*start, *(report(*one) for one in reports)]
    times_s = (at_s + period_s * n for n in range(len(messages)))
    return "".join(
        f"INFO 01-05 {s // 3600:02}:{s // 60 % 60:02}:{s % 60:02} [a.py:1] {message}\n"
        for s, message in zip(times_s, messages, strict=True)
    )


def start(gib=15, arguments="", eager=False, model="chat"):
    return [
        f"non-default args: {{'model': '{model}'{arguments}}}",
        f"Initializing a V1 LLM engine (v0.26.0) with config: model='{model}', "
        f"enforce_eager={eager}, device_config=cuda",
        f"Model loading took {gib} GiB memory and 3 seconds",
        "Starting vLLM server on http://0.0.0.0:8000",
    ]


def sglang(*reports, limit=None):
    line = (
        "Decode batch. #running-req: {1}, #token: 900, token usage: {3}, cuda graph: True, gen "
        "throughput (token/s): {0}, #queue-req: {2}"
    )
    first = [f"max_total_num_tokens=9000, a=1, max_running_requests={limit}"] * bool(limit)
    lines = [*first, *(line.format(*one) for one in reports)]
    return "".join(f"[2026-01-05 10:00:{n:02} TP0] {text}\n" for n, text in enumerate(lines))


def task(token_ms, prompt=40, prefilled=None, prompt_ms=1, before=""):
    slot, prefilled = "slot update_slots: id  0 | task 7 |", prefilled or prompt
    return (
        f"{before}{slot} processing task\n{slot} new prompt, n_keep = 0, task.n_tokens = {prompt}\n"
        f"prompt eval time = {prefilled * prompt_ms} ms / {prefilled} tokens\n"
        f"       eval time = {100 * token_ms} ms / 100 tokens\n"
        f"{slot} stop processing: n_tokens = {prompt + 99}, truncated = 0\n"
    )


def loaded(layers="33/33", device="NVIDIA GeForce RTX 4090", experts=0):
    return (
        f"  Device 0: {device}, compute capability 8.9, VMM: yes\n"
        f"print_info: file size = 4.58 GiB (4.89 BPW)\nprint_info: n_expert = {experts}\n"
        f"load_tensors: offloaded {layers} layers to GPU\n"
    )


def ollama(layers, *took, before=""):
    head = "time=2026-01-05T10:00:00Z level=INFO source=a.go:1 msg="
    answers = (
        f'[GIN] 2026/01/05 - 10:{10 + 5 * n}:00 | 200 | {one} | ::1 | POST "/api/chat"\n'
        for n, one in enumerate(took)
    )
    return (
        f'{before and head + before}\n{head}"offloaded {layers} layers to GPU"\n{"".join(answers)}'
    )


def table(ttft_ms, tpot_ms, duration_s, prompt=256, count=120):
    rows = {
        "Successful requests": count,
        "Benchmark duration (s)": duration_s,
        "Total input tokens": prompt * count,
        "Total generated tokens": 200 * count,
        "Mean TTFT (ms)": ttft_ms,
        "Mean TPOT (ms)": tpot_ms,
    }
    return "".join(f"{label}:   {value}\n" for label, value in rows.items())


@pytest.mark.parametrize("name", CASES)
def test_each_case_gives_its_cause_however_it_was_pasted(explained, name):
    text = re.sub(r"(?m)^Jun .{20,30}\]: ", "", case(name))
    plain = explained(text)
    assert causes(plain) == causes(explained(case(name))) == CASES[name]
    assert plain.assessment == ("slow" if CASES[name] else "unknown")
    assert analyse(plain.run, html=False) == plain
    docker = "".join(json.dumps({"log": f"{line}\n"}) + "\n" for line in text.splitlines())
    fenced = f"It is slow | any idea?\n\n```shell\n{text}```\n\nThanks_a lot\n"
    for pasted in (docker, fenced, *(behind(prefix, text) for prefix in PREFIXES.values())):
        result = explained(pasted)
        assert (result.findings, result.budget) == (plain.findings, plain.budget)


AWQ = "Detected that the model can run with awq_marlin, however you specified it, so forcing awq"
SIMILAR = "slot get_availabl: id  0 | task -1 | selected slot by LCP similarity, sim_best = {}\n"
THREADS = (
    "system_info: n_threads = {} (n_threads_batch = {}) / 4\n"
    "common_params_fit_impl: projected to use 400 MiB of host memory\n"
)
DRAFTS = "SpecDecoding metrics: Mean acceptance length: 1, Accepted: {} tokens, Drafted: 900 tokens"
GPU = '"inference compute" id=0 library=CUDA name=CUDA0 description="NVIDIA GeForce RTX 3090"'
TRACING = "VLLM_TRACE_FUNCTION is enabled."
THRASHING = [(25, 12 - n % 2, n % 2, 97.0) for n in range(8)]
# Each has a log with the cause, and one that looks like it and has no finding.
PAIRS = {
    "slow-backend": [
        [vllm(*[(rate, 1, 0, 0.1, 30)] * 6, start=[AWQ, *start(5)]) for rate in (15, 110)],
        [vllm(*[(rate, 1)] * 4, start=[AWQ, *start(18)]) for rate in (6, 45)],
        [vllm(*[(rate, 1)] * 4, start=[*start(model="a-14b-awq")[:2], AWQ]) for rate in (7, 70)],
        [
            case("vllm-triton-on-xpu"),
            re.sub(r"(generation throughput: \d+)", r"\g<1>00", case("vllm-triton-on-xpu")),
        ],
    ],
    "weights-on-host": [
        [ollama("20/49", "1m3s"), ollama("20/49", "812.5ms", "1.2s")],
        [ollama("20/49", "45.1s"), ollama("48/49", "45.1s")],
        [ollama("0/25", "2m1s", before=GPU), ollama("0/25", "2m1s")],
        [ollama("9/25", "50s"), ollama("9/25", "50s") + ollama("25/25", "9s")],
        [loaded("20/33") + task(90), loaded("32/33") + task(9)],
        [vllm(*[(rate, 1)] * 4, start=start(9, ", 'cpu_offload_gb': 6.0")) for rate in (3, 60)],
    ],
    "prefix-cache-miss": [
        [task(20, 9000, n, before=SIMILAR.format(0.98)) for n in (9000, 200)],
        [task(20, 9000, before=SIMILAR.format(share)) for share in (0.9, 0.02)],
    ],
    "kv-preemption": [
        [
            vllm(*[(300, 9, 0, 99)] * 3, *[(r, 9, 0, 99 - 4 * (n % 2)) for n in range(6)])
            for r in (30, 280)
        ],
        [vllm(*THRASHING), vllm(*((600, *one[1:]) for one in THRASHING))],
        [vllm(*[(900, 18, waiting, 96.0)] * 4) for waiting in (40, 0)],
        [sglang(*[(400, 6, waiting, 0.7)] * 5, limit=64) for waiting in (9, 0)],
    ],
    "queueing": [
        [vllm(*[(300, 4, 30)] * 4), vllm((300, 4), (300, 4, 30), (900, 34))],
        [sglang(*[(400, 6, waiting, 0.1)] * 5, limit=6) for waiting in (9, 0)],
        [table(4000, 20, 60), table(600, 20, 5)],
        [table(9000, 10, 60), table(9000, 10, 1320, prompt=90_000)],
    ],
    "slow-steps": [
        [vllm(*[one] * 4, start=start()) for one in ((8, 4, 30), (160, 4))],
        [vllm(*[(400, 8)] * 4, *[(rate, 8)] * 4) for rate in (60, 300)],
        [vllm(*[(50, 1, 0, 1.0)] * 4, *[(12, 1, 0, kv)] * 4) for kv in (1.0, 30.0)],
        [loaded() + task(80), loaded(device="Some iGPU") + task(80)],
        [vllm(*[(rate, 4, waiting)] * 4) for rate, waiting in ((1, 30), (100, 0))],
    ],
    "prefill-interference": [
        [vllm(*[(rate, 20, 0, 25.0, 1000.0)] * 3) for rate in (0, 200)],
        [vllm(*[(400, 8)] * 4, *[(rate, 8, 0, 5.0, 9000.0)] * 3) for rate in (20, 250)],
    ],
    "launch-bound": [
        [vllm(*[(45, 1, 0, 0.1)] * 4, start=start(gib, eager=True)) for gib in (1, 15)]
    ],
    "debug-mode": [[vllm(*[(rate, 1)] * 4, start=[*start(), TRACING]) for rate in (0.9, 90)]],
    "speculation-loss": [
        [vllm(*[(r, 1)] * 4, start=[*start(), DRAFTS.format(n)]) for r, n in ((6, 9), (90, 9))]
    ],
    "thread-oversubscription": [
        [THREADS.format(32, 32) + task(ms) for ms in (900, 30)],
        [THREADS.format(n, n) + task(100) for n in (64, 9)],
        [THREADS.format(4, 32) + task(30, prompt_ms=ms) for ms in (90, 4)],
    ],
    "small-prefill-chunks": [
        [f"llama_context: n_ubatch = 2\n{task(30, prompt_ms=ms)}" for ms in (25, 4)]
    ],
}


@pytest.mark.parametrize(
    ("cause", "slow", "alike"),
    [pytest.param(c, *p, id=f"{c}-{n}") for c, own in PAIRS.items() for n, p in enumerate(own)],
)
def test_a_cause_is_found_and_its_look_alike_is_not(explained, cause, slow, alike):
    assert causes(explained(slow)) == [cause]
    assert causes(explained(alike)) == []


def test_a_speed_is_normal_only_on_a_device_that_is_known(explained):
    text = case("vllm-large-dense-normal")
    assert "197 GB/s" in explained(text).verdict
    named = explained(text, device="GB10")
    assert named.assessment == "healthy" and 1 < named.floor.step_ms / named.floor.floor_ms < 2
    assert explained(f"GPU 0: NVIDIA GB10\n{text}").assessment == "healthy"
    assert causes(explained(text, bandwidth_gbs=3350)) == ["slow-steps"]
    assert explained(loaded() + task(8)).assessment == "healthy"
    # Few experts are read, so this speed may be far below normal.
    assert explained(loaded(experts=64) + task(8)).assessment == "unknown"
    assert explained(loaded() + task(8, 9000, prompt_ms=5)).assessment == "unknown"
    with pytest.raises(InputError, match="not in the table"):
        explained(text, device="abacus")


def test_a_queue_behind_a_slow_engine_is_that_engine_s_in_any_source(explained):
    began = vllm(start=[AWQ, *start(5)])
    queued = vllm(*[(40, 4, 30)] * 4, at_s=99)
    assert causes(explained(queued)) == causes(explained(table(3e5, 100, 600))) == ["queueing"]
    for files in ([began + queued], [began, queued], [began + table(3e5, 100, 600)]):
        result = explained(*files)
        assert causes(result) == ["slow-backend"] and result.not_seen[0].startswith("queueing")
    pages = [page(f"gpu-healthy-c8.{when}") for when in ("before", "after")]
    assert causes(explained(began, *pages)) == []
    sums_s = {"request_queue_time": 6000, "request_decode_time": 2000, "e2e_request_latency": 8000}
    slow = "vllm:generation_tokens_total 4000\n" + "".join(
        f"vllm:{name}_seconds_sum {sum_s}\nvllm:{name}_seconds_count 20\n"
        for name, sum_s in sums_s.items()
    )
    assert (causes(explained(slow)), causes(explained(slow, began))) == (
        ["queueing"],
        ["slow-backend"],
    )


def test_a_log_says_what_a_table_s_queue_waited_for(explained):
    full, slots = (vllm(*[(280, 4, 90, kv)] * 5) for kv in (97.0, 3.0))
    assert causes(explained(full + case("vllm-bench-table"))) == ["kv-preemption"]
    (found,) = explained(slots + case("vllm-bench-table")).findings
    assert found.cause == "queueing" and "in the benchmark too" in found.evidence


def test_one_paste_may_hold_a_log_two_pages_and_a_table(explained):
    pages = [page(f"gpu-small-kv.{when}") for when in ("before", "after")]
    result = explained("\n```\n".join([vllm(start=start()), *pages, table(40, 5, 20)]))
    assert result.findings == explained(*pages).findings and result.startup


def test_an_engine_that_makes_no_token_is_slow_without_a_cause(explained):
    result = explained(vllm(*[(0, 0, 20)] * 5))
    assert (result.assessment, causes(result)) == ("slow", [])
    result = explained(vllm((300, 8), *[(0, 8)] * 5))
    assert (result.assessment, causes(result)) == ("slow", []) and "no token" in result.verdict


def test_a_wait_beside_free_slots_and_cache_is_not_blamed_on_either(explained):
    result = explained(sglang(*[(400, 6, 20, 0.1)] * 5, limit=64))
    assert (result.assessment, causes(result)) == ("slow", [])


def test_the_waits_of_llama_cpp_and_ollama_follow_from_the_order_of_lines(explained):
    arrived = "srv  params_from_: Chat format: x\n"
    assert causes(explained(arrived * 4 + task(20) * 4)) == ["queueing"]
    assert causes(explained((arrived + task(20)) * 4)) == []
    one_slot = '"starting llama server" cmd="ollama runner --model m --parallel 1"'
    assert causes(explained(ollama("9/9", "5m", "10m", "15m", before=one_slot))) == ["queueing"]
    assert causes(explained(ollama("9/9", "5m", "5m", "5m", before=one_slot))) == []


@pytest.mark.parametrize(
    "prefix", ["llm-{}  | ", "[pod/llm-{}/server] ", "Jan 05 10:00:00 llm-{} a[1]: "]
)
def test_interleaved_replicas_are_kept_apart(explained, prefix):
    logs = [vllm(*[(400, 8)] * 6), vllm(*[(400, 8, 20)] * 6), vllm(*[(150, 8)] * 6)]
    lines = [behind(prefix.format(n), log).splitlines(keepends=True) for n, log in enumerate(logs)]
    result = explained(
        "".join(line for each in zip(*lines, strict=True) for line in each), html=True
    )
    assert {(f.cause, f.replica) for f in result.findings} == {
        ("queueing", "llm-1"),
        ("slow-replica", "llm-2"),
    }
    assert [(r.name, r.waiting, r.tpot_ms) for r in result.replicas][:2] == [
        ("llm-0", 0, 20),
        ("llm-1", 20, 20),
    ]


def test_servers_of_other_models_are_not_each_other_s_reference(explained):
    quick, slow = (vllm(*[(rate, 8)] * 6) for rate in (400, 150))
    assert causes(explained(("llm-1.log", quick), ("llm-2.log", slow))) == ["slow-replica"]
    assert causes(explained(("small.log", quick), ("large.log", slow))) == []


@pytest.mark.parametrize("names", [("a", "b"), ("llm.log.1", "llm.log")])
@pytest.mark.parametrize(
    "name", ["vllm-awq-forced", "vllm-stats-cache-full", "llamacpp-prompt-read-again"]
)
def test_parts_of_a_log_give_what_the_whole_does(explained, name, names):
    lines, whole = case(name).splitlines(keepends=True), explained(case(name))
    parts = list(zip(names, ("".join(lines[:-10]), "".join(lines[-10:])), strict=True))
    # Without times, only the names tell.
    if "llama" in name and names[0] == "a":
        assert len(explained(*parts).replicas) == 2
        return
    for files in (parts, parts[::-1], [*parts, parts[0]]):
        result = explained(*files)
        assert (result.findings, result.replicas) == (whole.findings, ())


def test_logs_of_two_engines_in_one_text_are_two_servers(explained):
    result = explained(case("vllm-stats-cache-full") + case("sglang-capped-slots"))
    assert sorted(r.causes for r in result.replicas) == [("kv-preemption",), ("queueing",)]


def test_pages_may_be_a_series_or_the_pairs_of_several_servers(explained):
    series = [page(f"llama-one-slot.{when}") for when in ("after", "before", "during")]
    result = explained(*series)
    assert (result.budget, result.replicas) == (explained(*series[:2]).budget, ())
    assert warns(result, "waiting and")
    named = [
        (f"{n}.{w}", page(f"gpu-{n}.{w}"))
        for w in ("before", "after")
        for n in ("healthy-c8", "small-kv")
    ]
    result = explained(*named)
    assert [(f.cause, f.replica) for f in result.findings] == [("kv-preemption", "small-kv.after")]
    assert sum(r.time_share for r in result.replicas) == pytest.approx(1)


def test_a_long_log_is_sampled_and_keeps_its_seconds(explained):
    reports = [(400, 8, 8 * (n >= 2500)) for n in range(5000)]
    result = explained(vllm(*reports))
    assert result.findings[0].lost_seconds == pytest.approx(2500 * 80, rel=0.03)
    assert Path(result.run, "manifest.json").stat().st_size < 200_000


def test_standard_input():
    for arguments in (["-"], []):
        done = subprocess.run(
            [*COMMAND, "explain", *arguments, "--json", "--no-html"],
            input=gzip.compress(case("sglang-capped-slots").encode()),
            capture_output=True,
            check=True,
        )
        assert json.loads(done.stdout)["findings"][0]["cause"] == "queueing"


def test_a_run_that_has_only_a_log_s_sums_still_opens(explained):
    log = HERE / "pages" / "llama-one-slot.log.gz"
    Path("old").mkdir()
    stored = {"format_version": 1, "command": "explain", "log_file": "a", "log": read_log(log)}
    Path("old/manifest.json").write_bytes(msgspec.json.encode(stored))
    assert analyse("old").verdict.startswith("The log's 13 requests")
    assert compare("old", log).metrics["tpot_ms"].ratio == 1


def test_real_logs_give_their_fault_or_nothing(explained):
    small_kv = HERE.parent / "startup" / "logs" / "sglang-small-kv.txt.gz"
    assert causes(explained(small_kv)) == ["kv-preemption"]
    assert causes(explained(HERE / "pages" / "llama-one-slot-chat.log.gz")) == ["queueing"]
    for name in (
        "llama.cpp-9222/server.log",
        "vllm-0.26.0-gpu/moe.log",
        "vllm-0.36.0-gpu/gpt-oss.log",
    ):
        assert causes(explained(sample(name))) == []


def check_sense(manifest):
    stored = msgspec.json.decode(msgspec.json.encode(manifest), type=SavedManifest)
    result = judge_saved(stored, "run")
    assert result.verdict and all(0 < line.seconds < math.inf for line in result.budget)
    assert sum(found.lost_share for found in result.findings) <= 1 + 1e-6
    for found in result.findings:
        assert 0 < found.predicted_speedup_low <= found.predicted_speedup
        assert found.predicted_speedup <= found.predicted_speedup_high < math.inf
    return result


amounts = st.sampled_from([0, 0, 0.01, 0.95, 1, 4, 12, 300, 9000, 1e9])
reports = st.builds(Report, *[amounts] * 7, st.booleans(), amounts)
deployments = st.builds(
    Deployment,
    platform=st.sampled_from([None, "cuda", "cpu"]),
    devices=st.sampled_from([(), ("L4",)]),
    weight_bytes=st.sampled_from([None, 1e10]),
    has_experts=st.none() | st.booleans(),
    slots=st.sampled_from([None, 4]),
    host_share=st.sampled_from([0, 0.5]),
)


@given(deployments, st.lists(reports, min_size=1, max_size=8))
def test_the_budget_of_any_reports_is_their_requests_time(deployment, rows):
    series = {"": Series(tuple(rows), len(rows))}
    log = Log(files=("a",), facts=LogFacts(engine="vllm"), deployment=deployment, reports=series)
    budget = check_sense(SavedManifest(logs=(log,))).budget
    present_s = sum((row.running + row.waiting + row.deferred) * row.seconds for row in rows)
    assert sum(line.seconds for line in budget) == pytest.approx(present_s, 1e-9, 1e-4)


@given(
    deployments, st.lists(st.builds(Request, *[amounts] * 9), max_size=4), st.tuples(*[amounts] * 6)
)
def test_any_requests_and_benchmark_make_sense(deployment, rows, figures):
    facts, series = LogFacts(engine="llama.cpp"), Series(tuple(rows), len(rows))
    log = Log(files=("a",), facts=facts, deployment=deployment, requests=series)
    names = "requests", "duration_s", "prompt_tokens", "output_tokens", "ttft_s", "decode_s"
    result = Benchmark(file="a", **dict(zip(names, figures, strict=True)))
    check_sense(SavedManifest(logs=(log,), benchmarks=(result,)))


LINES = [line for name in CASES if "table" not in name for line in case(name).splitlines()]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["", "a | "]), st.sampled_from(LINES)), max_size=40))
def test_any_mix_of_lines_makes_sense(tmp_path_factory, lines):
    file = tmp_path_factory.getbasetemp() / "mix"
    file.write_text("".join(f"{prefix}{line}\n" for prefix, line in lines))
    if logs := read_pasted(file).logs():
        check_sense(SavedManifest(logs=tuple(logs)))
