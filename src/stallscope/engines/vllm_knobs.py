"""The vLLM flags that experiments may change."""

import math

from stallscope.engines.knobs import Feature, Knobs, Settings, Switch, numeric_flag
from stallscope.run.experiment import Change

_MIB = 2**20
_KV_SIZES = "num_gpu_blocks_override", "kv_cache_memory_bytes"


def kv_limit(settings: Settings) -> str | None:
    """The flag that sizes the KV cache. None if it is extensible, and takes all free memory."""
    for name in _KV_SIZES:
        if name in settings:
            return f"--{name.replace('_', '-')}"
    whole = settings.get("gpu_memory_utilization", "1") in ("1", "1.0")
    extensible = settings.get("extensible_kv_cache") == "True"
    return None if whole and extensible else "--gpu-memory-utilization"


def _kv_tokens(tokens: int, settings: Settings) -> Change | None:
    if not (flag := kv_limit(settings)):
        return None
    if settings.get("extensible_kv_cache") == "True":
        # A size in bytes would turn the extensible cache off.
        return Change(drop=(flag,))
    if each := settings.get("kv_token_bytes"):
        size = math.ceil(tokens * int(each) / _MIB) * _MIB
        return Change(("--kv-cache-memory-bytes", str(size)), ("--num-gpu-blocks-override",))
    if (block := settings.get("block_size", "")).isdecimal() and int(block):
        return Change(("--num-gpu-blocks-override", str(math.ceil(tokens / int(block)) + 1)))
    return None


def _step_tokens(tokens: int, settings: Settings) -> Change:
    """vLLM refuses a --max-num-batched-tokens below --max-num-seqs."""
    slots = settings.get("slots", "")
    return Change(("--max-num-batched-tokens", str(max(tokens, int(slots or 1024)))))


KNOBS = Knobs(
    programs=("vllm", "vllm.entrypoints.cli.main", "vllm.entrypoints.openai.api_server"),
    start=("vllm", "serve", "MODEL"),
    long_names={
        "-tp": "--tensor-parallel-size",
        "-pp": "--pipeline-parallel-size",
        "-dp": "--data-parallel-size",
        "-q": "--quantization",
        "-sc": "--speculative-config",
        "-cc": "--compilation-config",
    },
    bare_flags=("--enforce-eager", "--async-scheduling", "--trust-remote-code"),
    shown_by={
        "--max-num-seqs": "slots",
        "--max-num-batched-tokens": "step_tokens",
        "--enforce-eager": "cuda_graphs",
        "--attention-backend": "attention_backend",
        "--block-size": "block_size",
        "--kv-cache-dtype": "cache_dtype",
        **dict.fromkeys(("--async-scheduling", "--no-async-scheduling"), "async_scheduling"),
        **dict.fromkeys(
            ("--enable-prefix-caching", "--no-enable-prefix-caching"), "enable_prefix_caching"
        ),
        **dict.fromkeys(
            ("--kv-cache-memory-bytes", "--gpu-memory-utilization", "--num-gpu-blocks-override"),
            "num_gpu_blocks",
        ),
    },
    switches=(
        Switch(Feature.WEIGHTS_ON_DEVICE, Change(drop=("--cpu-offload-gb",))),
        Switch(Feature.CUDA_GRAPHS, Change(drop=("--enforce-eager",)), "enforce_eager"),
        Switch(
            Feature.ASYNC_SCHEDULING,
            Change(("--async-scheduling",), ("--no-async-scheduling",)),
            "async_scheduling",
            ("off",),
        ),
        Switch(
            Feature.PREFIX_CACHING,
            Change(("--enable-prefix-caching",), ("--no-enable-prefix-caching",)),
            "enable_prefix_caching",
            ("False",),
        ),
        Switch(
            Feature.SPECULATION,
            Change(drop=("--speculative-config", "--spec-method", "--spec-model", "--spec-tokens")),
        ),
    ),
    slots=numeric_flag("--max-num-seqs"),
    threads=lambda count, settings: Change(env={"OMP_NUM_THREADS": str(count)}),
    step_tokens=_step_tokens,
    kv_tokens=_kv_tokens,
    kv_sizes=_KV_SIZES,
    step_limits={"max_num_batched_tokens": "--max-num-batched-tokens"},
)
