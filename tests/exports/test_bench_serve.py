import json
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

from stallscope import Load, analyse, bench, export, tables
from support import unpack

VLLM_PYTHON = Path(__file__).parents[2] / ".venv-vllm/bin/python"
THEIRS = """
import json, sys
import msgspec
from vllm.benchmarks.serve import RequestFuncOutput, calculate_metrics
outputs, duration = json.load(sys.stdin)
outputs = [RequestFuncOutput(**output) for output in outputs]
metrics, _ = calculate_metrics([], outputs, duration, None, [99], {})
print(json.dumps(msgspec.to_builtins(metrics, enc_hook=float)))
"""


def exported(run):
    (file,) = export(run, "vllm").files
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def test_each_stage_is_a_line_that_agrees_with_our_result(mock):
    bench(mock.url, Load(concurrency=[1, 3], requests=6, output_tokens=5), out="run", html=False)
    for keys, stage in zip(exported("run"), analyse("run", html=False).stages, strict=True):
        assert (keys["max_concurrency"], keys["completed"]) == (stage.concurrency, 6)
        assert keys["total_output_tokens"] == 30
        waited_ms = stage.client_wait_ms.mean
        assert keys["mean_e2el_ms"] + waited_ms == pytest.approx(stage.e2e_ms.mean, abs=0.01)


@pytest.mark.vllm
def test_vllms_own_code_gets_the_same_figures_from_our_chunks(tmp_path):
    run = unpack("h100-8b-long-prompts-kernels", tmp_path)
    (ours,), stored = exported(run), tables(run)
    sent_ns = {r["request"]: r["sent_ns"] for r in stored["raw_requests"].to_pylist()}
    chunks, outputs = stored["raw_chunks"].to_pylist(), []
    for request in stored["requests"].to_pylist():
        start_s = sent_ns[request["request"]] / 1e9
        times_s = [c["time_ns"] / 1e9 for c in chunks if c["request"] == request["request"]]
        outputs.append(
            {"success": True, "start_time": start_s, "ttft": times_s[0] - start_s}
            | {"latency": times_s[-1] - start_s, "itl": [b - a for a, b in pairwise(times_s)]}
            | {"prompt_len": request["prompt_tokens"], "output_tokens": request["output_tokens"]}
        )
    given = json.dumps([outputs, ours["duration"]])
    printed = subprocess.check_output([VLLM_PYTHON, "-c", THEIRS], input=given, text=True)
    theirs = json.loads(printed.splitlines()[-1])
    for name in ("ttft", "tpot", "itl", "e2el"):
        theirs[f"p99_{name}_ms"] = theirs[f"percentiles_{name}_ms"][0][1]
    shared = (ours.keys() & theirs.keys()) - {"request_goodput"}
    assert len(shared) == 24
    assert {key: ours[key] for key in shared} == pytest.approx({key: theirs[key] for key in shared})
