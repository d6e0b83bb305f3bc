"""The description of SGLang."""

from stallscope.engines import sglang_settings
from stallscope.engines.engine import Advice, Engine, Fetch
from stallscope.engines.settings import with_command_line
from stallscope.engines.sglang_knobs import KNOBS
from stallscope.engines.sglang_metrics import METRICS
from stallscope.run.manifest import Server
from stallscope.run.tables import Role


def _describe(server: Server, fetch: Fetch) -> Server:
    """SGLang reports its command line, so the flags are known from another host too."""
    server, command = sglang_settings.describe(server, fetch)
    return with_command_line(server, ENGINE, command)


ENGINE = Engine(
    name="sglang",
    owner="sglang",
    ready_path="/health",
    port=30000,
    advice=Advice(
        enable_metrics="start SGLang with --enable-metrics",
        queue_limit="--max-queued-requests",
        more_slots="raise --max-running-requests",
        more_states="raise --max-mamba-cache-size or --mamba-full-memory-ratio",
        smaller_prefill_steps="lower --chunked-prefill-size, and add --enable-mixed-chunk",
        more_kv="raise --mem-fraction-static (and --max-total-tokens, if it is set), use "
        "--kv-cache-dtype fp8_e4m3, or add a replica",
        fewer_threads="set OMP_NUM_THREADS, or SGLANG_CPU_OMP_THREADS_BIND on the CPU",
        enable_prefix_cache="drop --disable-radix-cache",
        larger_prefix_cache="raise --mem-fraction-static, or use --enable-hierarchical-cache",
        less_speculation="lower --speculative-num-steps and --speculative-num-draft-tokens, or "
        "drop --speculative-algorithm",
        bind_memory="set --numa-node",
        faster_load="On a network file system, try --weight-loader-prefetch-checkpoints or "
        "--weight-loader-disable-mmap.",
        enable_compile_cache="unset TORCHINDUCTOR_FORCE_DISABLE_CACHES",
        start_probe="start the server through stallscope, or with STALLSCOPE_PROBE=1",
        limit_sampling="SGLang has no flag that limits them, so a gateway must",
        keep_compile_cache="keep SGLANG_CACHE_DIR across restarts",
        more_frontends="raise --tokenizer-worker-num or --stream-interval",
        eager_setting="--disable-decode-cuda-graph (or --cuda-graph-backend-decode disabled)",
        more_graphs="raise --cuda-graph-max-bs-decode, and drop any option that the log says "
        "turns graphs off",
        overlap_steps="drop --disable-overlap-schedule, and any option that the log says turns "
        "the overlap off",
    ),
    metrics=METRICS,
    slots_are_total=True,
    overlaps_steps=True,
    reserves_answers=True,
    mixed_steps_setting="enable_mixed_chunk",
    rank_header="X-Data-Parallel-Rank",
    # Linux keeps 15 characters of a process's name.
    roles={
        "sglang::schedul": Role.ENGINE,
        "sglang::tokeniz": Role.FRONTEND,
        "sglang::detoken": Role.FRONTEND,
    },
    # Besides those that it reports as they are in effect.
    flags={
        f"--{name.replace('_', '-')}": name
        for name in (
            "max_running_requests",
            "max_queued_requests",
            "max_total_tokens",
            "max_prefill_tokens",
            "context_length",
            "enable_mixed_chunk",
            "schedule_conservativeness",
            "schedule_policy",
            "disable_decode_cuda_graph",
            "cuda_graph_backend_decode",
            "cuda_graph_max_bs_decode",
            "dtype",
            "kv_cache_dtype",
            "quantization",
            "speculative_algorithm",
            "speculative_num_steps",
            "speculative_num_draft_tokens",
            "tokenizer_worker_num",
            "stream_interval",
        )
    },
    slots_setting="max_running_requests",
    counting_fields={"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    full_length_fields={"ignore_eos": True},
    cache_salt_field="cache_salt",
    request_id_field="rid",
    response_id_field="request_id",
    plugin_group="sglang.srt.plugins",
    plugins={"stallscope": "stallscope.probe:register_in_sglang"},
    knobs=KNOBS,
    describe=_describe,
    in_effect=sglang_settings.in_effect,
    serving=sglang_settings.serving,
)
