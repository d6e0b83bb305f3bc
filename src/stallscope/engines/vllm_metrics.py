"""vLLM's series, from 0.8 on. An older name follows the newer one."""

from stallscope.engines.engine import MetricNames, Series, Signal

_WAITING = "vllm:num_requests_waiting_by_reason"
_FOR_TEXT = r".*/(completions|responses|messages)"

METRICS = MetricNames(
    (
        Series(Signal.RUNNING, "vllm:num_requests_running"),
        Series(Signal.WAITING, _WAITING, reason="capacity"),
        Series(Signal.WAITING, "vllm:num_requests_waiting"),
        Series(Signal.DEFERRED, _WAITING, reason="(?!capacity).+"),
        Series(Signal.KV_USAGE, "vllm:kv_cache_usage_perc"),
        Series(Signal.KV_USAGE, "vllm:gpu_cache_usage_perc"),
        Series(Signal.PREEMPTIONS, "vllm:num_preemptions_total"),
        Series(Signal.PROMPT_TOKENS, "vllm:prompt_tokens_total"),
        Series(Signal.CACHED_PROMPT_TOKENS, "vllm:prompt_tokens_cached_total"),
        Series(Signal.CACHE_HIT_TOKENS, "vllm:prefix_cache_hits_total"),
        Series(Signal.CACHE_QUERY_TOKENS, "vllm:prefix_cache_queries_total"),
        Series(Signal.DRAFTS, "vllm:spec_decode_num_drafts_total"),
        Series(Signal.DRAFT_TOKENS, "vllm:spec_decode_num_draft_tokens_total"),
        Series(Signal.ACCEPTED_TOKENS, "vllm:spec_decode_num_accepted_tokens_total"),
        Series(Signal.OUTPUT_TOKENS, "vllm:generation_tokens_total"),
        Series(Signal.STEP_TOKENS, "vllm:iteration_tokens_total"),
        Series(Signal.CHOICES, "vllm:request_params_n"),
        Series(Signal.QUEUE_S, "vllm:request_queue_time_seconds"),
        Series(Signal.PREFILL_S, "vllm:request_prefill_time_seconds"),
        Series(Signal.DECODE_S, "vllm:request_decode_time_seconds"),
        Series(Signal.TTFT_S, "vllm:time_to_first_token_seconds"),
        Series(Signal.TOKEN_GAP_S, "vllm:inter_token_latency_seconds"),
        Series(Signal.TOKEN_GAP_S, "vllm:time_per_output_token_seconds"),
        Series(Signal.E2E_S, "vllm:e2e_request_latency_seconds"),
        Series(Signal.KV_TRANSFER_S, "vllm:nixl_xfer_time_seconds"),
        Series(Signal.KV_TRANSFER_S, "vllm:mooncake_xfer_time_seconds"),
        Series(Signal.ANSWERS, "http_requests_total", handler=_FOR_TEXT),
        Series(Signal.FAILED_ANSWERS, "http_requests_total", handler=_FOR_TEXT, status="5.."),
        Series(Signal.REFUSED_ANSWERS, "http_requests_total", handler=_FOR_TEXT, status="4.."),
        Series(Signal.FAILED_STREAMS, "vllm:request_success_total", finished_reason="error"),
        Series(Signal.ABORTED_STREAMS, "vllm:request_success_total", finished_reason="abort"),
        # Absent with several API servers.
        Series(Signal.IDENTITY, "process_start_time_seconds"),
    ),
    engine_label="engine",
    settings_series=("vllm:cache_config_info",),
    settings_labels=(
        *("block_size", "cache_dtype", "enable_prefix_caching", "gpu_memory_utilization"),
        *("kv_cache_size_tokens", "kv_offloading_size", "num_gpu_blocks"),
    ),
    legends={
        "Num Running": "vllm:num_requests_running",
        "Num Waiting": "vllm:num_requests_waiting",
        "GPU Cache Usage": "vllm:kv_cache_usage_perc",
        "Prompt Tokens/Sec": "rate(vllm:prompt_tokens_total)",
        "Generation Tokens/Sec": "rate(vllm:generation_tokens_total)",
    },
)
