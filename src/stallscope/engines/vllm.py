"""The description of vLLM, and what its API and flags say about a server."""

import re
from dataclasses import replace

import msgspec

from stallscope.engines.engine import Advice, Engine, Fetch
from stallscope.engines.flags import flag_values
from stallscope.engines.knobs import Settings
from stallscope.engines.prometheus import samples_of
from stallscope.engines.replies import Version, decoded, listed_models
from stallscope.engines.serving import Invocation, ServedModel, served_with
from stallscope.engines.vllm_knobs import KNOBS, kv_limit
from stallscope.engines.vllm_metrics import METRICS
from stallscope.engines.vllm_profiler import PROFILER
from stallscope.run.manifest import Server
from stallscope.run.tables import Role

# Labels of the cache's settings, to the settings' names. `num_gpu_blocks` is of all engines.
_CACHE_SETTINGS = {
    **{name: name for name in ("block_size", "cache_dtype", "enable_prefix_caching")},
    **{name: name for name in ("num_gpu_blocks", "num_gpu_blocks_override")},
    **{name: name for name in ("gpu_memory_utilization", "kv_cache_memory_bytes")},
    "kv_cache_size_tokens": "kv_tokens",
    "enable_extensible_kv_cache": "extensible_kv_cache",
}
_MAX_VALUE = 100
# With these flags, a step is not one forward pass of the model that the server names.
_OTHER_STEPS = re.compile(
    r"--(hf-over|hf-config|quantization-c|diffusion).*|-dc(\..*)?"
    r"|--(config|revision|download-dir)"
)
_SPECULATION = re.compile(r"--spec(-|ul).*|-sc(\..*)?")
# A long flag may be abbreviated.
_OTHER_SPLITS = re.compile(r"--(pipeline|data|(decode|prefill)-context)-parallel(-size)?|-[dp]cp")
_RAISE_EITHER = "raise --gpu-memory-utilization or --kv-cache-memory-bytes"
_OTHER_ROOM = "use --kv-cache-dtype fp8, or add a replica"


class _Model(msgspec.Struct):
    root: str


def _serving(invocation: Invocation, fetch: Fetch) -> ServedModel | None:
    flags, tensor = flag_values(invocation.arguments, KNOBS), "1"
    for flag, value in flags.items():
        if _OTHER_STEPS.fullmatch(flag) or (_OTHER_SPLITS.fullmatch(flag) and value != "1"):
            return None
        if flag.startswith("--tensor-p"):
            tensor = value
    drafting = [f"{flag} {value}" for flag, value in flags.items() if _SPECULATION.fullmatch(flag)]
    # A second model prefills every prompt too.
    if any("model" in one for one in drafting):
        return None
    return served_with(
        # Adapters are listed after the model.
        next((model.root for model in listed_models(fetch("/v1/models"), _Model)), None),
        dtype=flags.get("--dtype"),
        kv=flags.get("--kv-cache-dtype", "auto"),
        quantisation=flags.get("--quantization", "None"),
        tensor=tensor,
        speculates=bool(drafting),
    )


def _describe(server: Server, fetch: Fetch) -> Server:
    found = samples_of(fetch("/metrics") or b"", ["vllm:cache_config_info"])
    labels = next((series.labels for series, _ in found), {})
    settings = {
        name: labels[label][:_MAX_VALUE]
        for label, name in _CACHE_SETTINGS.items()
        if labels.get(label, "None") != "None"
    }
    version = reply.version if (reply := decoded(fetch("/version"), Version)) else None
    return msgspec.structs.replace(server, version=version, settings=settings)


def _advise(advice: Advice, settings: Settings) -> Advice:
    if not (flag := kv_limit(settings)):
        full = f"it already takes all free GPU memory, so {_OTHER_ROOM}"
        return replace(advice, more_kv=full, larger_prefix_cache=_OTHER_ROOM)
    if "num_gpu_blocks" not in settings:
        return advice
    return replace(
        advice, more_kv=f"raise {flag}, {_OTHER_ROOM}", larger_prefix_cache=f"raise {flag}"
    )


def _graph_tokens(slots: int, settings: Settings) -> int:
    given = settings.get("max_cudagraph_capture_size", "")
    return (
        int(given) if given.isdecimal() else min(2 * slots, 512) * ("enforce_eager" not in settings)
    )


ENGINE = Engine(
    name="vllm",
    owner="vllm",
    port=8000,
    advice=Advice(
        enable_metrics="start vLLM without --disable-log-stats, and let /metrics through any proxy",
        queue_limit="--max-num-queued-reqs",
        more_slots="raise --max-num-seqs",
        smaller_prefill_steps="lower --max-num-batched-tokens or --long-prefill-token-threshold",
        more_kv=f"{_RAISE_EITHER}, {_OTHER_ROOM}",
        fewer_threads="set OMP_NUM_THREADS, or VLLM_CPU_OMP_THREADS_BIND on the CPU",
        enable_prefix_cache="drop --no-enable-prefix-caching",
        larger_prefix_cache=_RAISE_EITHER,
        less_speculation="lower num_speculative_tokens in --speculative-config, or drop that flag",
        faster_load="On a network file system, try --safetensors-load-strategy prefetch or eager.",
        enable_compile_cache="unset VLLM_DISABLE_COMPILE_CACHE and "
        "TORCHINDUCTOR_FORCE_DISABLE_CACHES",
        start_probe="start the server through stallscope, or with STALLSCOPE_PROBE=1",
        limit_sampling="--max-logprobs and VLLM_MAX_N_SEQUENCES set limits",
        keep_compile_cache="keep VLLM_CACHE_ROOT and TRITON_CACHE_DIR across restarts",
        more_frontends="raise --api-server-count or --stream-interval",
        eager_setting="--enforce-eager",
        more_graphs="raise --max-cudagraph-capture-size, or use an attention backend that allows "
        "the cudagraph_mode FULL_AND_PIECEWISE",
        overlap_steps="use --async-scheduling, and drop any option that the log says turns it off",
    ),
    metrics=METRICS,
    roles={
        "VLLM::EngineCor": Role.ENGINE,
        "vllm-rs": Role.FRONTEND,
        "VLLM::Worker": Role.WORKER,
        "ray::RayWorker": Role.WORKER,
    },
    flags={
        f"--{name.replace('_', '-')}": name
        for name in (
            "max_num_seqs",
            "max_num_batched_tokens",
            "max_model_len",
            "long_prefill_token_threshold",
            "tensor_parallel_size",
            "pipeline_parallel_size",
            "data_parallel_size",
            "enforce_eager",
            "max_cudagraph_capture_size",
            "dtype",
            "quantization",
            "gpu_memory_utilization",
            "kv_cache_memory_bytes",
            "speculative_config",
            "profiler_config",
        )
    },
    slots_setting="max_num_seqs",
    counting_fields={"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    full_length_fields={"ignore_eos": True},
    cache_salt_field="cache_salt",
    rank_header="X-Data-Parallel-Rank",
    request_id_header="X-Request-Id",
    response_id_field="request_id",
    plugin_group="vllm.platform_plugins",
    plugins={
        "stallscope": "stallscope.probe:register",
        "stallscope-tuning": "stallscope.tuning:register",
    },
    overlaps_steps=True,
    graph_tokens=_graph_tokens,
    kernel_windows=True,
    profiler=PROFILER,
    knobs=KNOBS,
    # The chat endpoint accepted it one release earlier.
    fields_since={"cache_salt": (0, 10)},
    advise=_advise,
    describe=_describe,
    serving=_serving,
)


def padded_batch(tokens: int) -> int:
    """By default, the CUDA graphs are for 1, 2 and 4 tokens, and for the multiples of 8."""
    return tokens if tokens <= 2 else 4 if tokens <= 4 else -(-tokens // 8) * 8
