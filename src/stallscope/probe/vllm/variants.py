"""What differs between the vLLMs that the probe fits. Each is looked for, whatever the version."""

from stallscope.run.probe_tables import MemoryPhase

# On the older model runner, which 0.36 no longer has. The others set a forward context.
MODEL_FORWARD = "_model_forward"
# On the model runner, unless it is the standalone one for CPUs.
GRAPH_MANAGER = "cudagraph_manager"
# On the model runner, by 0.36: a KV cache outside PyTorch's allocator, sized after the warm-up.
EXTENSIBLE_CACHE = "extensible_kv_cache"
# On the cache's config. Blocks times block size is wrong for a hybrid model.
KV_TOKENS = "kv_cache_size_tokens"
# On a KV tensor: it is a view of one allocation that others share; it lies in host memory.
PACKED, ON_HOST = "block_stride", "host_resident"
# The parent process sets it to 1 once it has chosen that front end.
RUST_FRONT_END = "VLLM_USE_RUST_FRONTEND"

# The worker's methods that end a phase of its start, and those that only some workers have.
START_UP = {
    "load_model": MemoryPhase.LOAD,
    "initialize_from_config": MemoryPhase.KV_CACHE,
    "compile_or_warm_up_model": MemoryPhase.GRAPH_CAPTURE,
}
OPTIONAL_START_UP = {"extend_kv_cache": MemoryPhase.KV_EXTENDED}
