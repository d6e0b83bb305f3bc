"""`stallscope trace`, and the protocol of `diagnose --profile`."""

import json
from pathlib import Path

import pytest

from stallscope import InputError, Load, analyse, diagnose, trace
from stallscope.engines.vllm_profiler import PROFILER
from support import stallscope, stallscope_json, warns

MARKUP = "<script>alert(1)</script>\x1b[31m[bold]"


def write_trace(path="trace.json", name="gemm", on_gpu=True):
    def event(cat, name, ts, dur, **args):
        return {"ph": "X", "cat": cat, "name": name, "ts": ts, "dur": dur, "tid": 1, "args": args}

    events = []
    for step in range(40):
        events += [event("cpu_op", name, 100 * step, 20)]
        events += [event("cuda_runtime", "cudaLaunchKernel", 100 * step + 5, 5, correlation=step)]
        events += [event("kernel", name, 100 * step + 12, 30, correlation=step)] * on_gpu
    Path(path).write_text(json.dumps({"traceEvents": events, "secret": "hf_token"}, indent=1))
    return Path(path)


def test_json_has_the_contracts_keys_and_report_gives_the_same():
    file, earlier = write_trace(), write_trace("earlier.json", "other")
    result = stallscope_json(
        "trace", file, "--out", "run", "--what-if=faster=2", "--against", earlier
    )
    assert (result["kernels"], result["gpu_busy_us"]) == (40, 1200)
    assert [(k["name"], k["count"], k["total_us"]) for k in result["top_kernels"]] == [
        ("gemm", 40, 1200)
    ]
    assert {"findings", "limit"} <= result.keys() and result["diff"]["speedup"] == 1
    file.unlink()
    assert stallscope_json("report", "run") == result
    assert not any(b"hf_token" in p.read_bytes() for p in Path("run").rglob("*.*"))


def test_a_name_stays_text():
    shown = stallscope("trace", write_trace(name=MARKUP), "--out", "run").stdout
    assert "\x1b" not in shown and "[bold]" in shown
    page = Path("run/report.html").read_text()
    assert "<script>" not in page and page.count("</script") == page.count("<script type=") == 2


def test_a_cut_trace_is_analysed_as_far_as_it_goes():
    file = write_trace()
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    result = trace(file)
    assert result.cut_short and warns(result, "cut off") and 18 <= result.kernels <= 20


def test_a_trace_without_gpu_events_says_so():
    result = trace(write_trace(on_gpu=False))
    assert "no GPU events" in result.verdict and warns(result, "no GPU events")


@pytest.mark.parametrize(("kind", "slow"), [("c10::BFloat16", True), ("float", False)])
def test_a_products_floor_follows_its_type(kind, slow):
    shapes = {"Input Dims": [[4096, 4096]] * 2, "Input type": [kind] * 2}
    events = [
        {"cat": "cpu_op", "name": "aten::mm", "ts": 0, "dur": 20, "args": shapes},
        {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": 5, "dur": 5},
        {"cat": "kernel", "name": "gemm", "ts": 12, "dur": 2700},
    ]
    events = [{"ph": "X", "args": {"correlation": 1}} | event for event in events]
    Path("trace.json").write_text(json.dumps({"traceEvents": events}))
    result = trace("trace.json", device="H100 SXM")
    assert [finding.cause for finding in result.findings] == ["slow-kernel"] * slow
    floor_us = 2 * 4096**3 / 989.4e6 * (1 if slow else 15)
    assert result.top_kernels[0].floor_us == pytest.approx(floor_us, rel=0.001)


def test_counters_alone_list_their_kernels():
    result = trace(Path(__file__).parents[1] / "traces/ncu-raw.csv")
    product = result.top_kernels[0]
    assert (result.kernels, product.name, product.floor_from) == (2, "_product", "counters")
    assert product.floor_us / product.total_us == pytest.approx(0.303, abs=0.001)
    assert warns(result, "no timeline")


def test_a_change_that_names_nothing_is_a_warning():
    assert warns(trace(write_trace(), what_if=["faster:attention=2"]), "matches nothing")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"what_if": ["faster:gemm"]}, "factor above 1"),
        ({"what_if": ["faster=nan"]}, "factor above 1"),
        ({"what_if": ["on-time"]}, "on-time:RANK"),
        ({"device": "A100"}, "A100 SXM4 40GB"),
        ({"bandwidth_gbs": float("nan")}, "above 0"),
        ({"model": "./absent"}, "absent"),
        ({"against": "absent.json"}, "absent.json"),
    ],
)
def test_a_bad_option_is_named_and_leaves_no_run(options, said):
    with pytest.raises(InputError, match=said):
        trace(write_trace(), out="run", **options)
    assert not Path("run").exists()


def test_an_empty_file_gives_status_2():
    Path("empty.json").touch()
    done = stallscope("trace", "empty.json")
    assert done.returncode == 2 and "empty" in done.stderr and "Traceback" not in done.stderr


@pytest.fixture
def profiled(mock):
    mock.owner = "vllm"
    Path("traces").mkdir()
    write_trace("traces/old.json", "old")
    load = Load(concurrency=2, requests=4, warmup=0, output_tokens=4)
    return lambda: diagnose(mock.url, load, profile=True, profile_dir="traces", out="run")


def test_the_profiler_runs_last_and_only_its_new_files_are_read(mock, profiled):
    mock.orders["/start_profile"] = lambda: 200
    mock.orders["/stop_profile"] = lambda: write_trace("traces/new.pt.trace.json") and 200
    diagnosis = profiled()
    chat = ["/v1/chat/completions"] * 2
    assert mock.paths[-6:] == [*chat, "/start_profile", *chat, "/stop_profile"]
    assert diagnosis.stages[0].requests.ok == 4
    assert diagnosis.profile.trace.files == ("new.pt.trace.json",)
    assert analyse("run").profile == diagnosis.profile


@pytest.mark.parametrize(("status", "said"), [(404, "--profiler-config"), (200, "no new trace")])
def test_a_missing_profile_leaves_the_diagnosis(mock, profiled, status, said):
    mock.orders = dict.fromkeys(["/start_profile", "/stop_profile"], lambda: status)
    diagnosis = profiled()
    assert diagnosis.profile is None and diagnosis.stages[0].requests.ok == 4
    assert said in diagnosis.not_seen[-1]


@pytest.mark.parametrize(
    ("command", "folder"),
    [
        ("env A=1 /bin/vllm serve m", "/new"),
        ("python -m vllm.entrypoints.openai.api_server", "/new"),
        ("vllm serve m --profiler_config.torch_profiler_dir /own", "/own"),
        ('vllm serve m --profiler-config={"torch_profiler_dir":"/own"}', "/own"),
        ("llama-server -m vllm", None),
    ],
)
def test_only_vllm_without_a_profiler_gets_one(command, folder):
    words = command.split()
    assert PROFILER.folder([*words, *PROFILER.flags(words, "/new")]) == folder
