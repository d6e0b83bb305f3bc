"""Patterns for vLLM's log messages in each release. A new wording is one more row here.

The patterns of one message have the same groups. The releases named are those whose source was
read, of 0.8, 0.10, 0.12, 0.18, 0.26, 0.30 and 0.36; a row that names none is in all of them.
"""

MODES = "(NONE|PIECEWISE|FULL_DECODE_ONLY|FULL_AND_PIECEWISE|FULL)"
# 0.10 prints the mode's value, and later releases its name.
MODE_VALUES = {
    "0": "none",
    "1": "piecewise",
    "2": "full",
    "[2,0]": "full_decode_only",
    "[2,1]": "full_and_piecewise",
}

IMPORTING = (
    r"Automatically detected platform",  # to 0.10
    r"Available plugins for group vllm",
    r"Frontend selection: ",  # 0.36
)
ARGUMENTS = (
    r"args: Namespace\(",  # 0.8
    r"non-default args: \{",  # from 0.10
)
CONFIGURATION = (r"Initializing an? (?:V\d )?LLM engine",)
ANSWERING = (
    r"Starting vLLM API server",  # to 0.12
    r"Starting vLLM server",  # from 0.18
    r"OpenAI server is ready to accept requests",  # the Rust front end
)
CRASHED = (
    r"EngineCore (?:encountered a fatal error|failed to start)",
    r"Engine background task failed",  # the V0 engine, to 0.10
    r"MPClient: engine core exited unexpectedly",  # from 0.26
    r"output dispatcher exiting with error",  # the Rust front end
)
STOPPING = (
    r"Shutting down FastAPI HTTP server",  # to 0.18
    r"Shutdown initiated",  # 0.18
    r"EngineCore: trigger received signal|API server: shutdown triggered",  # from 0.26
)

DOWNLOAD = (r"Time spent downloading weights for .{1,999}: <N> seconds",)
FILES = (r"Filesystem type for checkpoints: (\S{1,40})\. Checkpoint size: <N> GiB",)  # from 0.26
READ = (r"Loading weights took <N> seconds",)
LOADED = (r"Model loading took <N> Gi?B (?:memory )?and <N> seconds",)
OFFLOADED = (r"Total CPU offloaded parameters: <N>",)  # from 0.18
TRACING = (r"Dynamo bytecode transform time: <N> s",)
# With a draft model there are two of these, and the second includes the first.
COMPILED_SO_FAR = (r"torch\.compile takes <N> s in total",)  # to 0.12
COMPILED = (r"torch\.compile (?:and initial .{1,40} )?took <N> s in total",)  # from 0.18
CACHE_HIT = (
    r"Directly load the compiled graph",
    r"Directly load AOT compilation",  # from 0.12
)
CACHE_MISS = (r"Compiling a graph for ",)
CACHE_DISABLED = (r"vLLM's torch\.compile cache is disabled",)
TRACING_CACHED = (r"saved AOT compiled function",)  # from 0.18
CAPTURED = (r"Graph capturing finished in <N> secs",)
INITIALISED = (
    r"init engine \(profile, create kv cache, warmup model\) took <N> s(?: \(compilation: <N>)?",
)

OTHER_GRAPHS = (
    rf"CUDAGraphMode\.\w{{1,20}} is not supported.{{0,400}}?setting cudagraph_mode={MODES}\b",
    r"(?:Cudagraph mode|Pooling models|Encoder-decoder|KV connector|Dynamic spec|CUDA graphs are"
    r"|\w{6,7} context parallel).{0,400}?"
    rf"Overriding (?:cudagraph_mode (?:from )?(?:\S+ )??)?to {MODES}\b",  # from 0.12
    r"(?:Piecewise compilation|Sequence parallelism|No CUDA graph capture sizes).{0,200}?"
    rf"[Ss]etting cudagraph_mode to {MODES}\b",  # from 0.12
)
NO_GRAPHS = (
    r"CUDA graph is not supported .{0,200}fallback to (?:the )?eager mode",
    r"No valid cudagraph capture sizes remain",  # 0.18
    r"Skipping CUDA graph capture because",  # 0.18
    r"\w{1,20}: Disabling CUDA Graphs",  # 0.36
)
# Other releases log it only when they disable it, so the setting is otherwise unknown.
OVERLAP = (r"Asynchronous scheduling is (en|dis)abled",)  # 0.18, 0.26
NO_OVERLAP = (r"Async scheduling .{0,120}?(?:will be|is) disabled",)  # from 0.12
NO_PREFIX_CACHE = (r"Disabling prefix caching",)  # from 0.26
ATTENTION = (
    r"Using AttentionBackendEnum\.(\w{1,40}) backend(?:\.| o[nu]| \()",  # 0.12 to 0.30
    r"Using (\w{1,40}) attention backend(?:\.| out of)",  # to 0.30
)
# Other kernels are logged in these words too, so only a known name counts.
KERNEL = (r"Using ([\w ]{1,40}?) backend(?:\.| on V1| out of| with HND| \(selected)",)  # to 0.30
# A table. The JSON formatter keeps it in one message.
ATTENTION_ROW = r" {1,9}attention +\| +\d+ \| (\w{1,40})"
LAYER_TABLE = (ATTENTION_ROW, r"Backends selected for ")  # 0.36
# What releases to 0.12 call the backends, in lower case.
ATTENTION_NAMES = {
    "flash attention": "flash_attn",
    "flashattention mla": "flash_attn_mla",
    "flexattention": "flex_attention",
    "triton": "triton_attn",
    "triton attention": "triton_attn",
    "tree attention": "tree_attn",
    "rocm attention": "rocm_attn",
    "aiter flash attention": "rocm_aiter_fa",
    "aiter mla": "rocm_aiter_mla",
}
VARIABLE = (r"(VLLM_TRACE_FUNCTION|TORCH_COMPILE_DISABLE) is (?:enabled|set)",)

# The groups are the engine, its rates of prompt and output tokens, and its running and waiting.
REPORT = (
    r"(?:Engine <I>: |\d+ Engines Aggregated: )?Avg prompt throughput: <N> tokens/s, "
    r"Avg generation throughput: <N> tokens/s, Running: <I> reqs, "
    r"(?:Waiting|Swapped: \d+ reqs, Pending): <I> reqs",  # Swapped: the V0 engine, to 0.10
    r"()Avg prompt tput: <N> toks/s, Avg generation tput: <N> toks/s, Reqs Running: <I>, "
    r"Waiting: <I>",  # the Rust front end
)
# The rest of a report. The device's name is GPU until 0.26, and V0 adds the swap space after it.
KV_USAGE = r" KV cache us(?:age|ed): <N>%"
DEFERRED = r"Deferred: <I>"  # from 0.26
PREEMPTIONS = r"Preemptions: <I>"  # from 0.12
PREFIX_HITS = r", Prefix cache hit rate: <N>%"
# V0 logs every fiftieth.
PREEMPTIONS_SO_FAR = (r"Sequence group .{1,400}total_num_cumulative_preemption=<I>",)  # to 0.10
NO_REPORTS = (r"AsyncLLM created with api_server_count more than 1",)  # from 0.10
LATE_COMPILE = (r"[\w ]{1,30} JIT compilation during inference",)  # from 0.26
ABORTED = (
    r"Aborted request",  # only if requests are logged, as they are by default in 0.8
    r"auto-aborting request due to dropped stream",  # the Rust front end
)
