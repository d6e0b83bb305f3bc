"""URL runs, traces and reports need nothing of Linux. Simulated, since CI has only Linux."""

import json
import subprocess
import sys
from pathlib import Path

from support import unpack

TESTS = Path(__file__).parents[1]
LOAD = ["--requests", "3", "--output-tokens", "3", "--warmup", "0"]


def run_as(platform, *commands):
    script = Path(__file__).with_name("stranger.py")
    given = json.dumps([list(map(str, command)) for command in commands])
    done = subprocess.run(
        [sys.executable, "-X", "warn_default_encoding", script, platform, given],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr


def write_trace():
    span = {"ph": "X", "pid": 1, "tid": 1, "ts": 0, "dur": 50, "args": {"correlation": 1}}
    events = [
        span | {"cat": "cuda_runtime", "name": "cudaLaunchKernel"},
        span | {"cat": "kernel", "name": "gemm", "pid": 0, "tid": 7, "ts": 60},
    ]
    Path("trace.json").write_text(json.dumps({"traceEvents": events}))
    return "trace.json"


def test_windows(mock, tmp_path):
    mock.owner, mock.pages["/metrics"] = "vllm", b"vllm:num_requests_running 0\n"
    run_as(
        "win32",
        ["bench", mock.url, *LOAD, "--out", "a", "--no-html"],
        ["diagnose", mock.url, *LOAD, "--out", "b"],
        ["compare", "a", "b", "--no-html"],
        ["watch", mock.url, "--duration", "0.5"],
        ["trace", write_trace()],
        ["report", unpack("llama-quota", tmp_path)],
        *(["export", "b", "--format", name] for name in ("perfetto", "csv", "markdown")),
        ["explain", *sorted((TESTS / "explain/pages").iterdir())[:1]],
        ["doctor"],
    )


def test_macos(mock):
    """It lacks only a part of what Windows lacks, but takes other branches."""
    run_as("darwin", ["diagnose", mock.url, *LOAD, "--no-html"], ["doctor"])
