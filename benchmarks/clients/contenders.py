"""How each load generator is started, and where it puts its mean TTFT and TPOT, in ms."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "WANDB_MODE": "disabled",
    "GUIDELLM__MAX_WORKER_PROCESSES": "2",
}


@dataclass(frozen=True)
class Contender:
    """`config` is written to c.yml. It runs in an empty folder, with its output in `stdout`."""

    command: str
    figures: Callable[[Path], tuple[float, float]]
    config: str = ""
    offline: bool = True


def _read(folder, pattern):
    return json.loads(next(folder.glob(pattern)).read_text())


def _ours(folder):
    stage = _read(folder, "stdout")["stages"][0]
    return stage["ttft_ms"]["mean"], stage["tpot_ms"]["mean"]


def _guidellm(folder):
    metrics = _read(folder, "out.json")["benchmarks"][0]["metrics"]
    names = ("time_to_first_token_ms", "inter_token_latency_ms")
    return [metrics[name]["successful"]["mean"] for name in names]


def _aiperf(folder):
    metrics = _read(folder, "out/profile_export_aiperf.json")
    return metrics["time_to_first_token"]["avg"], metrics["inter_token_latency"]["avg"]


def _evalscope(folder):
    metrics = _read(folder, "out/**/benchmark_summary.json")
    return [
        next(value for key, value in metrics.items() if f"{name} (ms)" in key)
        for name in ("TTFT", "TPOT")
    ]


def _inference_perf(folder):
    metrics = _read(folder, "out/summary_lifecycle_metrics.json")["successes"]["latency"]
    return [1000 * metrics[f"time_{name}_token"]["mean"] for name in ("to_first", "per_output")]


def _bare(kind):
    command = f"{sys.executable} {Path(__file__).parent / 'bare.py'} {kind} "
    return Contender(command + "$url $streams $requests $tokens", lambda f: _read(f, "stdout"))


OWN = {
    "bare aiohttp": _bare("aiohttp"),
    "bare uvloop": _bare("uvloop"),
    "stallscope": Contender(
        f"{sys.executable} -m stallscope bench $url --concurrency $streams --requests $requests "
        "--input-tokens 32 --output-tokens $tokens --json",
        _ours,
    ),
}

# Each in a virtual environment of its name, under --peers.
PEERS = {
    "guidellm": Contender(
        "$bin run --backend kind=openai_http,target=$url,model=mock "
        "--tokenizer kind=hf_auto,model=$tokenizer --profile kind=concurrent,streams=$streams "
        "--constraint kind=max_requests,count=$requests --output kind=json,path=out.json "
        "--data kind=synthetic_text,prompt_tokens=32,output_tokens=$tokens "
        "--disable-console-interactive",
        _guidellm,
    ),
    "aiperf": Contender(
        "$bin profile --model mock --url $url --endpoint-type chat --streaming "
        "--tokenizer $tokenizer --isl 32 --osl $tokens --request-count $requests "
        "--concurrency $streams --no-gpu-telemetry --no-server-metrics --ui none "
        "--artifact-dir out",
        _aiperf,
        offline=False,
    ),
    "evalscope": Contender(
        "$bin perf --model mock --url $url/v1/chat/completions --api openai --dataset random "
        "--tokenizer-path $tokenizer --stream --min-prompt-length 32 --max-prompt-length 32 "
        "--max-tokens $tokens --number $requests --parallel $streams --no-test-connection "
        "--outputs-dir out",
        _evalscope,
    ),
    "inference-perf": Contender(
        "$bin --config_file c.yml",
        _inference_perf,
        config="""
load:
  type: concurrent
  interval: 0
  stages: [{num_requests: $requests, concurrency_level: $streams}]
api: {type: chat, streaming: true}
server: {type: vllm, model_name: mock, base_url: "$url", ignore_eos: true}
tokenizer: {pretrained_model_name_or_path: $tokenizer}
data:
  type: shared_prefix
  shared_prefix:
    {num_groups: 1, num_prompts_per_group: 64, system_prompt_len: 16, question_len: 16,
     output_len: $tokens}
report: {request_lifecycle: {summary: true, per_stage: true, per_request: false}}
storage: {local_storage: {path: out}}
""",
    ),
}
