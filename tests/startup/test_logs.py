"""The files in `logs` are real. Lines written here follow the engines' sources."""

import dataclasses
import gzip
import json
from pathlib import Path
from unittest.mock import Mock

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope import InputError
from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.evidence import Evidence
from stallscope.causes.base.registry import CAUSES
from stallscope.diagnosis.startup.analysis import judge_startup, slow_settings
from stallscope.engines.logs import lines
from stallscope.engines.logs.reading import read_log
from stallscope.report.results.startup import sections
from stallscope.run.manifest import Server
from stallscope.run.startup import LogFacts, Setting
from support import causes, sample

LOGS = Path(__file__).parent / "logs"
GRAPH = gzip.decompress((LOGS / "vllm-gpu-graph.txt.gz").read_bytes()).decode()
SLOW = (LOGS / "llama-20-mb-per-s.txt").read_text()
SGLANG = """\
[2026-01-05 23:59:50] server_args=ServerArgs(model_path='m', api_key='hush-hush', tp_size=2, \
attention_backend='fa3', disable_cuda_graph=False, disable_overlap_schedule=True)
[2026-01-06 00:00:00 TP0] Init torch distributed begin.
[2026-01-06 00:00:02 TP0] Load weight begin. avail mem=78.0 GB
[2026-01-06 00:00:02 TP1] Load weight begin. avail mem=78.0 GB
[2026-01-06 00:01:40 TP1] Load weight end. type=Llama, avail mem=70.5 GB, mem usage=7.50 GB.
[2026-01-06 00:01:42 TP0] Load weight end. type=Llama, avail mem=70.5 GB, mem usage=7.50 GB.
[2026-01-06 00:01:55 TP0] Capture cuda graph end. Time elapsed: 12.00 s. mem usage=1.0 GB.
[2026-01-06 00:01:57] INFO:     Uvicorn running on http://127.0.0.1:30000
[2026-01-06 00:02:00] The server is fired up and ready to roll!
"""


def read(text):
    Path("log").write_bytes(text.encode())
    return read_log(Path("log"))


def vllm(*messages):
    return "".join(f"INFO 01-05 10:{n:02}:00 [a.py:1] {m}\n" for n, m in enumerate(messages))


def phases(startup):
    return {part.phase: part.seconds for part in startup.phases}


def settings(log):
    return {setting.name: setting for setting in log.settings}


def test_a_cold_compile_is_found_in_a_real_start():
    startup = judge_startup(read(GRAPH))
    assert phases(startup) == pytest.approx(
        {
            "imports": 50,
            "weight-load": 1.867,
            "compile": 21.58,
            "graph-capture": 5,
            "warm-up": 19.43,
            "other": 2.123,
        }
    )
    (finding,) = startup.findings
    assert finding.cause == "cold-compile" and "VLLM_CACHE_ROOT" in finding.advice
    assert 100 - 21.58 < finding.predicted_s_low < finding.predicted_s < finding.predicted_s_high


def test_a_compile_from_the_cache_is_no_finding_however_long():
    warm = GRAPH.replace("Compiling a graph for", "Directly load the compiled graph(s) for")
    startup = judge_startup(read(warm))
    assert not startup.findings and "cold-compile" in [alibi.cause for alibi in startup.ruled_out]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vllm-0.26.0-gpu/moe.log", ["cold-compile"]),
        ("vllm-0.26.0-gpu/small-kv.log", ["cold-compile"]),
        ("vllm-0.26.0-cpu/startup.log", []),
        ("llama.cpp-9222/server.log", []),
    ],
)
def test_other_real_starts(name, expected):
    assert causes(judge_startup(read_log(sample(name)))) == expected


@pytest.mark.parametrize("name", ["llama-20-mb-per-s.txt", "llama-verbose-20-mb-per-s.txt.gz"])
def test_a_throttled_drive_is_found_and_the_cached_start_predicted(name):
    slow, cached = (judge_startup(read_log(LOGS / n)) for n in (name, "llama-cached.txt"))
    assert (causes(slow), causes(cached)) == (["slow-weight-load"], [])
    assert slow.findings[0].predicted_s == pytest.approx(cached.total_s, abs=0.6)


def test_a_slow_load_that_read_no_drive_does_not_blame_one():
    log = msgspec.structs.replace(read(SLOW), storage_read_bytes=0)
    (finding,) = judge_startup(log).findings
    assert "page cache" in finding.evidence and "CPU limit" in finding.advice


def test_a_large_model_at_a_good_speed_is_no_finding_but_its_download_is():
    load = "Model loading took 100 GiB memory and {} seconds"
    assert causes(judge_startup(read(vllm("non-default args: {}", load.format(55))))) == []
    download = "Time spent downloading weights for a/b: 50 seconds"
    startup = judge_startup(read(vllm("non-default args: {}", download, load.format(105))))
    assert [(f.cause, f.lost_seconds) for f in startup.findings] == [("slow-weight-load", 50)]


def test_the_time_before_the_first_line_counts_as_imports_if_we_started_it():
    startup = judge_startup(read(GRAPH), Server("", "vllm", ready_after_s=112))
    assert (startup.total_s, phases(startup)["imports"]) == pytest.approx((112, 62))


def test_eager_mode_that_was_asked_for_is_no_fallback():
    log = read_log(LOGS / "vllm-gpu-eager.txt.gz")
    assert settings(log)["cuda_graphs"] == Setting("cuda_graphs", "none", "none", False, True)
    assert not judge_startup(log).findings


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            "enforce_eager=False",
            "enforce_eager=True",
            Setting("cuda_graphs", "none", None, True, True),
        ),
        (
            "Using AttentionBackendEnum.TRITON_ATTN",
            "Using AttentionBackendEnum.FLEX_ATTENTION",
            Setting("attention_backend", "flex_attention", "triton_attn", True, True),
        ),
        (
            "Using V2 Model Runner",
            "Using V2\nh:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] [send] via NET/Socket/0",
            Setting("nccl_transport", "sockets", may_slow=True),
        ),
        (
            "Using V2 Model Runner",
            "VLLM_TRACE_FUNCTION is enabled. It will record every function",
            Setting("VLLM_TRACE_FUNCTION", "on", may_slow=True),
        ),
        ("Using V2 Model Runner", "Using V2\nh:1:2 [0] NCCL INFO Using network Socket", None),
    ],
)
def test_settings_that_differ_from_what_was_asked(old, new, expected):
    assert old in GRAPH
    slow = [setting for setting in read(GRAPH.replace(old, new)).settings if setting.may_slow]
    assert slow == ([expected] if expected else [])


def test_layers_left_on_the_cpu():
    layers = "0.07.200.000 I load_tensors: offloaded 20/31 layers to GPU\n"
    at = SLOW.index("0.07.243")
    found = settings(read(SLOW[:at] + layers + SLOW[at:]))["gpu_layers"]
    assert (found.in_effect, found.may_slow) == ("20/31", True)


def test_a_setting_is_evidence_only_for_a_loss_that_it_can_cause():
    startup = judge_startup(read(GRAPH.replace("enforce_eager=False", "enforce_eager=True")))
    slow = slow_settings(startup)
    said = {
        name: dataclasses.replace(CAUSES[name], detectors=(_seen,))
        .detect(Evidence(Mock(assumed={}, lost_to=lambda states: np.ones(1)), None, slow))
        .evidence
        for name in ("launch-bound", "queueing")
    }
    assert said == {
        "launch-bound": "Seen. The engine fell back to cuda_graphs none.",
        "queueing": "Seen.",
    }


def _seen(seen: Evidence):
    return Candidate("Seen.")


def test_sglang_over_midnight_with_two_ranks():
    log = read(SGLANG)
    startup = judge_startup(log)
    expected = {"imports": 10, "weight-load": 100, "graph-capture": 12, "warm-up": 3, "other": 5}
    assert phases(startup) == expected
    assert (log.weight_bytes, causes(startup)) == (15 * 2**30, ["slow-weight-load"])
    assert [setting.name for setting in log.settings if setting.may_slow] == ["async_scheduling"]
    assert b"hush" not in msgspec.json.encode(log)


@pytest.mark.parametrize("text", [GRAPH, SLOW, SGLANG], ids=["vllm", "llama.cpp", "sglang"])
@pytest.mark.parametrize(
    "saved",
    [
        lambda line: f"{line}\r\n",
        lambda line: f"\x1b[32m{line}\x1b[0m\n\n",
        lambda line: f"2026-01-05T10:00:00.123456789Z stdout F {line}\n",
        lambda line: f"Jan 05 10:00:00 host serve[12]: {line}\n",
        lambda line: line.replace(" ", "\xa0") + "\n",
        lambda line: f"llm-1  | {line}\n",
        lambda line: json.dumps({"log": f"{line}\n", "stream": "stdout"}) + "\n",
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(text, saved):
    assert read("\ufeffMy server\n" + "".join(map(saved, text.splitlines()))) == read(text)


def test_only_the_last_start_counts():
    log = read(SLOW + (LOGS / "llama-cached.txt").read_text())
    assert (log.starts, causes(judge_startup(log))) == (2, [])


def test_a_logged_prompt_is_not_taken_for_a_message():
    prompt = vllm("Received request 1: prompt: 'Total CPU offloaded parameters: 9'")
    assert read(GRAPH + prompt) == read(GRAPH)


@given(st.lists(st.sampled_from((GRAPH + SLOW + SGLANG).splitlines()), max_size=60))
def test_any_mix_of_lines_can_be_stored_judged_and_shown(mix):
    try:
        log = read("\n".join(mix))
    except InputError as error:
        assert "no start-up or serving line" in str(error)
        return
    startup = judge_startup(msgspec.json.decode(msgspec.json.encode(log), type=LogFacts))
    assert sum(phases(startup).values()) == pytest.approx(startup.total_s or 0)
    assert all(0 <= f.predicted_s_low <= f.predicted_s <= startup.total_s for f in startup.findings)
    assert all(section.title for section in sections(startup))


def test_a_log_over_the_limit_is_refused_also_when_packed(monkeypatch):
    monkeypatch.setattr(lines, "MAX_LOG_BYTES", 10_000)
    with pytest.raises(InputError, match="over the limit"):
        read_log(LOGS / "vllm-gpu-graph.txt.gz")
