"""SGLang's series. An older name follows the newer one."""

from stallscope.engines.engine import MetricNames, Series, Signal

# Counted with each chunk, and without what is computed again after a retraction.
_PREFILLED = "sglang:prefill_effective_tokens_total"
_LIVE_TOKENS = "sglang:realtime_tokens_total"
_PASSES = "sglang:cuda_graph_passes_total"
_STAGES = "sglang:per_stage_req_latency_seconds"
_ANSWERS = "sglang:http_responses_total"
_FOR_TEXT = r".*/(generate|completions|responses|messages)"
_OTHER_QUEUES = (
    "sglang:num_grammar_queue_reqs",
    "sglang:num_prefill_bootstrap_queue_reqs",
    "sglang:num_prefill_prealloc_queue_reqs",
    "sglang:num_prefill_inflight_queue_reqs",
    "sglang:num_decode_prealloc_queue_reqs",
    "sglang:num_decode_transfer_queue_reqs",
)

METRICS = MetricNames(
    (
        # A gauge without a priority is the total of those with one.
        Series(Signal.RUNNING, "sglang:num_running_reqs", priority=""),
        Series(Signal.WAITING, "sglang:num_queue_reqs", priority=""),
        Series(Signal.DEFERRED, *_OTHER_QUEUES, priority=""),
        Series(Signal.KV_USAGE, "sglang:token_usage"),
        Series(Signal.PREEMPTIONS, "sglang:num_retracted_requests_total"),
        Series(Signal.STEPS, _PASSES),
        Series(Signal.DECODE_STEPS, _PASSES, mode="decode.*"),
        Series(Signal.DECODED_SEQUENCES, "sglang:realtime_spec_verify_calls_total"),
        Series(Signal.DECODED_SEQUENCES, _LIVE_TOKENS, mode="decode"),
        Series(Signal.PROMPT_TOKENS, _PREFILLED),
        Series(Signal.CACHED_PROMPT_TOKENS, _PREFILLED, mode=".*_hit"),
        # These three counters rise only when a request ends.
        Series(Signal.PROMPT_TOKENS, "sglang:prompt_tokens_total"),
        Series(Signal.CACHED_PROMPT_TOKENS, "sglang:cached_tokens_total"),
        Series(Signal.OUTPUT_TOKENS, "sglang:generation_tokens_total"),
        Series(Signal.CACHE_QUERY_TOKENS, _PREFILLED),
        Series(Signal.CACHE_HIT_TOKENS, _PREFILLED, mode=".*_hit"),
        # Only a request's first wait, not those after a retraction.
        Series(Signal.QUEUE_S, "sglang:queue_time_seconds"),
        Series(Signal.TTFT_S, "sglang:time_to_first_token_seconds"),
        Series(Signal.TOKEN_GAP_S, "sglang:inter_token_latency_seconds"),
        Series(Signal.TOKEN_GAP_S, "sglang:time_per_output_token_seconds"),
        Series(Signal.E2E_S, "sglang:e2e_request_latency_seconds"),
        Series(Signal.KV_TRANSFER_S, _STAGES, stage="prefill_transfer_kv_cache"),
        Series(Signal.ANSWERS, _ANSWERS, endpoint=_FOR_TEXT),
        Series(Signal.FAILED_ANSWERS, _ANSWERS, endpoint=_FOR_TEXT, status_code="429|5.."),
        Series(Signal.REFUSED_ANSWERS, _ANSWERS, endpoint=_FOR_TEXT, status_code="4(?!29).."),
        Series(Signal.ABORTED_STREAMS, "sglang:num_aborted_requests_total"),
        Series(Signal.IDENTITY, "sglang:startup_time_seconds", phase="tokenizer_e2e"),
    ),
    engine_label="dp_rank",
    rank_labels=("tp_rank", "pp_rank", "moe_ep_rank"),
    # After each prefill, and every --decode-log-interval steps.
    gauges_lag=True,
)
