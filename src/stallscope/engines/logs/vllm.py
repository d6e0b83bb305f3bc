"""The messages of vLLM's log in each release, and what they mean.

The patterns of one message have the same groups. The releases named are those whose source was
read, of 0.8, 0.10, 0.12, 0.18, 0.26, 0.30 and 0.36; a pattern that names none is in all of them.
"""

from stallscope.engines.attention import OTHER, attention_backend
from stallscope.engines.logs import kernels
from stallscope.engines.logs.deployment import note_device, note_experts
from stallscope.engines.logs.rules import (
    GIB,
    Found,
    LogFormat,
    has_begun,
    has_served,
    note_count,
    pattern,
)
from stallscope.engines.logs.start import Start
from stallscope.engines.logs.vllm_lines import split
from stallscope.run.served import Report
from stallscope.run.startup import Phase

_MODES = "(NONE|PIECEWISE|FULL_DECODE_ONLY|FULL_AND_PIECEWISE|FULL)"
# 0.10 prints the mode's value, and later releases its name.
_MODE_VALUES = {
    "0": "none",
    "1": "piecewise",
    "2": "full",
    "[2,0]": "full_decode_only",
    "[2,1]": "full_and_piecewise",
}
_MODE = pattern(
    rf"""cudagraph_mode['"]?[:=] ?(?:(?:<CUDAGraphMode\.|['"]){_MODES}|([012]|\[2,[01]\]))"""
)
_NO_COMPILE = pattern(r"'enforce_eager': True|enforce_eager=True|'optimization_level': [^,]{0,30}0")
_BACKEND = pattern(r"(?:'attention_backend': '|backend=<AttentionBackendEnum\.)(\w{1,40})")
_SWITCH = pattern(r"\b(async_scheduling|enable_prefix_caching)(?:': |=)(True|False)")
_RANKS = pattern(r"tensor_parallel_size=<I>, pipeline_parallel_size=<I>")
# What releases to 0.12 call the backends, in lower case.
_ATTENTION_NAMES = {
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
# A table. The JSON formatter keeps it in one message.
_ATTENTION_ROW = pattern(r" {1,9}attention +\| +\d+ \| (\w{1,40})")
# The rest of a report. The device's name is GPU until 0.26, and V0 adds the swap space after it.
_KV = pattern(r"(\w{0,9}) KV cache us(?:age|ed): <N>%")
_DEFERRED = pattern(r"Deferred: <I>")  # from 0.26
_SWAPPED = pattern(r"Swapped: <I>")
_PREEMPTIONS = pattern(r"Preemptions: <I>")  # from 0.12
_HITS = pattern(r", Prefix cache hit rate: <N>%")
_MODEL = pattern(r"(?:with config: model=|'model': |[( ]model=)'([^']{1,999})'")
_VERSION = pattern(r"\(v(\d[\w.+]{0,40})\)")
_PLATFORM = pattern(r"(?:detected platform |device_config=|^)(cuda|rocm|xpu|cpu)\b")
_SLOTS = pattern(r"\bmax_num_seqs(?:': |=)<I>")
_OFFLOADED = pattern(r"\bcpu_offload_gb(?:': |=)<N>")
_QUANTISATION = pattern(r" quantization=(\w{1,40})")
_NETWORK_FILESYSTEM = pattern(r"NFS|LUSTRE|CIFS|SMB|CEPH|GPFS|BEEGFS|WEKA|9P|FUSE\.")


def _finish(start: Start) -> None:
    download_s, read_s = start.most("download"), start.most("read")
    compile_s = start.most("compile") or start.most("compiled so far", max)
    compile_s = compile_s or start.most("all compiles")
    capture_s, load_s = start.most("capture"), start.most("load")
    start.phase(Phase.IMPORTS, start.marks_s.get("engine") if start.opened else None)
    start.phase(Phase.DOWNLOAD, download_s)
    start.phase(Phase.WEIGHT_LOAD, read_s if load_s is None else load_s - (download_s or 0))
    start.phase(Phase.COMPILE, compile_s)
    start.phase(Phase.GRAPH_CAPTURE, capture_s)
    if init_s := start.most("init"):
        start.phase(Phase.WARM_UP, init_s - (compile_s or 0) - (capture_s or 0))
    held_gib = (start.most("held") or 0) * (start.most("ranks") or 1)
    weight_bytes = (start.most("files") or held_gib) * GIB or None
    start.facts.update(
        weight_bytes=weight_bytes, weight_read_s=read_s, tracing_s=start.most("tracing")
    )
    if rank_gib := start.noted.get("held_gib"):
        start.deployed["weight_bytes"] = rank_gib * start.noted.get("stages", 1) * GIB
    kernels.finish(start)


LOG = LogFormat("vllm", split, _finish, pattern(r"(?:Engine \d+: )?Avg prompt t(?:hrough)?put: "))
kernels.add_rules(LOG)


def _note_platform(start: Start, text: str) -> None:
    """ROCm calls its device `cuda` too."""
    if (found := _PLATFORM.search(text)) and start.machine.get("platform") != "rocm":
        start.machine["platform"] = found[1]


@LOG.on(
    r"Automatically detected platform",  # to 0.10
    r"Available plugins for group vllm",
    r"Frontend selection: ",  # 0.36
    may_begin=True,
)
def _importing(start: Start, found: Found) -> None:
    """These come before the arguments, and again from each process that is spawned."""
    _note_platform(start, found.string)


@LOG.on(
    r"args: Namespace\(",  # 0.8
    r"non-default args: \{",  # from 0.10
    begins=has_begun,
)
def _arguments(start: Start, found: Found) -> None:
    start.opened, text = True, found.string
    start.noted["arguments"] = text
    if model := _MODEL.search(text):
        start.noted["model"] = model[1]
    if slots := _SLOTS.search(text):
        note_count(start, "slots", slots[1])
    if offloaded := _OFFLOADED.search(text):
        start.noted["offloaded_gib"] = float(offloaded[1])
    if asked := ("none" if _NO_COMPILE.search(text) else _graph_mode(text)):
        start.asked["cuda_graphs"] = asked
    if backend := _BACKEND.search(text):
        start.asked["attention_backend"] = attention_backend(backend[1])
    for name, value in _SWITCH.findall(text):
        start.asked[name.removeprefix("enable_")] = "on" if value == "True" else "off"
    # The engine may turn it off, but never on.
    if start.asked.get("async_scheduling") == "off":
        _switch(start, "async_scheduling", False)


@LOG.on(r"Initializing an? (?:V\d )?LLM engine", begins=has_served)
def _configuration(start: Start, found: Found) -> None:
    text = found.string
    start.mark("engine")
    if ranks := _RANKS.search(text):
        start.add("ranks", int(ranks[1]) * int(ranks[2]))
        note_count(start, "tensor_parallel", ranks[1])
        start.noted["stages"] = int(ranks[2]) or 1
    _note_platform(start, text)
    if version := _VERSION.search(text, 0, 99):
        start.machine["version"] = version[1]
    for name, named in (("model", _MODEL), ("quantisation", _QUANTISATION)):
        if value := named.search(text):
            start.noted[name] = value[1]
    start.noted["eager"] = "enforce_eager=True" in text
    if "load_format=dummy" in text or "load_format=LoadFormat.DUMMY" in text:
        start.facts["weight_source"] = "random"
    if "enable_prefix_caching=" in text:
        _switch(start, "prefix_caching", "enable_prefix_caching=True" in text)
    if "device_config=cuda" not in text:
        return
    if "enforce_eager=True" in text:
        _graphs(start, "none", fell_back=start.opened)
    elif mode := _graph_mode(text):
        _graphs(start, mode, fell_back=start.asked.get("cuda_graphs", mode) != mode)


def _graph_mode(text: str) -> str | None:
    mode = _MODE.search(text)
    return mode and (_MODE_VALUES[mode[2]] if mode[2] else mode[1].lower())


def _graphs(start: Start, mode: str, *, fell_back: bool) -> None:
    fell_back &= start.asked.get("cuda_graphs") != mode
    start.uses("cuda_graphs", mode, fell_back=fell_back, slow=mode == "none")


def _switch(start: Start, name: str, on: bool) -> None:
    fell_back = not on and start.asked.get(name) == "on"
    start.uses(name, "on" if on else "off", fell_back=fell_back, slow=not on)


@LOG.on(
    rf"CUDAGraphMode\.\w{{1,20}} is not supported.{{0,400}}?setting cudagraph_mode={_MODES}\b",
    r"(?:Cudagraph mode|Pooling models|Encoder-decoder|KV connector|Dynamic spec|CUDA graphs are"
    r"|\w{6,7} context parallel).{0,400}?"
    rf"Overriding (?:cudagraph_mode (?:from )?(?:\S+ )??)?to {_MODES}\b",  # from 0.12
    r"(?:Piecewise compilation|Sequence parallelism|No CUDA graph capture sizes).{0,200}?"
    rf"[Ss]etting cudagraph_mode to {_MODES}\b",  # from 0.12
)
def _other_graphs(start: Start, found: Found) -> None:
    _graphs(start, found[1].lower(), fell_back=True)


@LOG.on(
    r"CUDA graph is not supported .{0,200}fallback to (?:the )?eager mode",
    r"No valid cudagraph capture sizes remain",  # 0.18
    r"Skipping CUDA graph capture because",  # 0.18
    r"\w{1,20}: Disabling CUDA Graphs",  # 0.36
)
def _eager(start: Start, found: Found) -> None:
    _graphs(start, "none", fell_back=True)


@LOG.on(r"Graph capturing finished in <N> secs")
def _captured(start: Start, found: Found) -> None:
    start.add("capture", float(found[1]))
    start.machine.setdefault("platform", "gpu")
    # Early releases do not print the mode.
    if "cuda_graphs" not in start.settings and float(found[1]):
        start.uses("cuda_graphs", "on")


# Other releases log it only when they disable it, so the setting is otherwise unknown.
@LOG.on(r"Asynchronous scheduling is (en|dis)abled")  # 0.18, 0.26
def _overlap(start: Start, found: Found) -> None:
    _switch(start, "async_scheduling", found[1] == "en")


@LOG.on(r"Disabling prefix caching")  # from 0.26
def _no_prefix_cache(start: Start, found: Found) -> None:
    start.uses("prefix_caching", "off", fell_back=start.asked.get("prefix_caching") != "off")


@LOG.on(
    r"Using AttentionBackendEnum\.(\w{1,40}) backend(?:\.| o[nu]| \()",  # 0.12 to 0.30
    r"Using (\w{1,40}) attention backend(?:\.| out of)",  # to 0.30
)
def _attention(start: Start, found: Found) -> None:
    _set_attention_backend(start, _backend(found[1]))


# Other kernels are logged in these words too, so only a known name counts.
@LOG.on(
    r"Using ([\w ]{1,40}?) backend(?:\.| on V1| out of| with HND| \(selected)",  # to 0.30
    distinctive=False,
)
def _kernel(start: Start, found: Found) -> None:
    if (backend := _backend(found[1])) != OTHER:
        _set_attention_backend(start, backend)


@LOG.on(_ATTENTION_ROW.pattern, r"Backends selected for ")  # 0.36
def _layers(start: Start, found: Found) -> None:
    """The first row that fits counts: later ones are of other kinds of layer, or a draft model."""
    for name in _ATTENTION_ROW.findall(found.string):
        known, backend = start.settings.get("attention_backend"), _backend(name)
        if not known or known.in_effect == OTHER or known.asked == backend:
            _set_attention_backend(start, backend)


def _backend(name: str) -> str:
    return attention_backend(_ATTENTION_NAMES.get(name.lower(), name))


def _set_attention_backend(start: Start, backend: str) -> None:
    asked = start.asked.get("attention_backend", backend)
    _note_platform(start, start.line.origin.rpartition("/")[2])
    differs = OTHER not in (asked, backend) and not asked.startswith(backend)
    start.uses("attention_backend", backend, fell_back=differs)


@LOG.on(r"Total CPU offloaded parameters: <N>")  # from 0.18
def _offloaded(start: Start, found: Found) -> None:
    if gib := float(found[1]):
        start.noted["offloaded_gib"] = gib


@LOG.on(r"(VLLM_TRACE_FUNCTION|TORCH_COMPILE_DISABLE) is (?:enabled|set)")
def _variable(start: Start, found: Found) -> None:
    start.uses(found[1], "on", slow=True)


@LOG.on(r"Filesystem type for checkpoints: (\S{1,40})\. Checkpoint size: <N> GiB")  # from 0.26
def _files(start: Start, found: Found) -> None:
    start.add("files", float(found[2]))
    if _NETWORK_FILESYSTEM.match(found[1]):
        start.facts["weight_source"] = "network"
    elif found[1] in ("EXT4", "XFS", "BTRFS", "ZFS"):
        start.facts["weight_source"] = "local"


@LOG.on(r"Model loading took <N> Gi?B (?:memory )?and <N> seconds")
def _loaded(start: Start, found: Found) -> None:
    _held(start, found)
    start.add("held", float(found[1]))
    start.add("load", float(found[2]))


@LOG.states(r"(?:Loading model weights|Model loading) took <N> Gi?B")  # to 0.7
def _held(start: Start, found: Found) -> None:
    """A server on a CPU says so in the lines around this one."""
    start.machine.setdefault("platform", "gpu")
    start.noted["held_gib"] = max(start.noted.get("held_gib", 0), float(found[1]))


@LOG.on(
    r"Directly load the compiled graph",
    r"Directly load AOT compilation",  # from 0.12
)
def _cache_hit(start: Start, found: Found) -> None:
    start.facts.setdefault("compile_cache", "hit")


@LOG.on(r"Compiling a graph for ")
def _cache_miss(start: Start, found: Found) -> None:
    if start.facts.get("compile_cache") != "disabled":
        start.facts["compile_cache"] = "miss"


@LOG.on(
    r"init engine \(profile, create kv cache, warmup model\) took <N> s(?: \(compilation: <N>)?"
)
def _initialised(start: Start, found: Found) -> None:
    start.add("init", float(found[1]))
    if found[2]:
        start.add("all compiles", float(found[2]))


# The groups are the engine, its rates of prompt and output tokens, and its running and waiting.
@LOG.on(
    r"(?:Engine <I>: |\d+ Engines Aggregated: )?Avg prompt throughput: <N> tokens/s, "
    r"Avg generation throughput: <N> tokens/s, (?:.{1,80}?, )??Running: <I> reqs, "
    r"(?:Waiting|Swapped: \d+ reqs, Pending): <I> reqs",  # Swapped: the V0 engine, to 0.10
    r"()Avg prompt tput: <N> toks/s, Avg generation tput: <N> toks/s, Reqs Running: <I>, "
    r"Waiting: <I>",  # the Rust front end
)
def _report(start: Start, found: Found) -> None:
    text, tally = found.string, start.tally
    engine = str(int(found[1])) if found[1] else ""
    if preemptions := _PREEMPTIONS.search(text):
        tally.preempted(engine, int(preemptions[1]))
    if kv := _KV.search(text):
        # The line's Waiting count includes the deferred requests.
        deferred = int(some[1]) if (some := _DEFERRED.search(text)) else 0
        swapped = int(some[1]) if (some := _SWAPPED.search(text)) else 0
        report = Report(
            running=int(found[4]),
            waiting=max(int(found[5]) - deferred, 0) + swapped,
            deferred=deferred,
            kv_usage=round(float(kv[2]) / 100, 6),
            output_tokens_per_s=float(found[3]),
            prompt_tokens_per_s=float(found[2]),
            seconds=start.since(f"report {engine}") or 0,
            preemptions=swapped,
        )
        tally.by_clock = True
        tally.report(engine, report)
        if kv[1] != "GPU":
            _note_platform(start, kv[1].lower())
    if hits := _HITS.search(text):
        tally.prefix_hit_share = float(hits[1]) / 100


# V0 logs every fiftieth.
@LOG.on(r"Sequence group .{1,400}total_num_cumulative_preemption=<I>")  # to 0.10
def _preempted(start: Start, found: Found) -> None:
    start.tally.preempted("", max(int(found[1]) - start.tally.preemptions, 0))


@LOG.on(r"[\w ]{1,30} JIT compilation during inference")  # from 0.26
def _late_compile(start: Start, found: Found) -> None:
    start.tally.compiles += start.is_reporting_rank("late compiles")


@LOG.on(
    r"Aborted request",  # only if requests are logged, as they are by default in 0.8
    r"auto-aborting request due to dropped stream",  # the Rust front end
    distinctive=False,
)
def _aborted(start: Start, found: Found) -> None:
    start.tally.aborted += 1


@LOG.states(r"vLLM API server version (\d[\w.+]{0,40})", r".{0,40}█ +version (\d[\w.+]{0,40})")
def _version(start: Start, found: Found) -> None:
    start.machine["version"] = found[1]


@LOG.states(r"\w{3} KV cache size: ([\d,]{1,15}) tokens")
def _cache_tokens(start: Start, found: Found) -> None:
    note_count(start, "kv_tokens", found[1].replace(",", ""))


@LOG.states(r"Available KV cache memory: <N> GiB")
def _cache_bytes(start: Start, found: Found) -> None:
    start.deployed["kv_bytes"] = float(found[1]) * GIB


@LOG.states(
    r"Free memory on device \([\d.]{1,9}/<N> GiB",
    r".{0,99}total_gpu_memory(?:=| \()<N>GiB",  # the V0 engine
)
def _device_memory(start: Start, found: Found) -> None:
    start.deployed["device_memory_bytes"] = float(found[1]) * GIB


@LOG.states(r"SpecDecoding metrics: .{0,200}?Accepted: <I> tokens, Drafted: <I> tokens")
def _drafts(start: Start, found: Found) -> None:
    start.tally.tokens.update(accepted=int(found[1]), drafted=int(found[2]))


@LOG.states(r"Resolved architecture: (\w{1,80})", r"(?:Using|Falling|\[)(.{0,400})")
def _model_and_kernels(start: Start, found: Found) -> None:
    note_experts(start, found[1])
    note_device(start, found.string)


# From 0.12.
LOG.falls_back("async_scheduling", "off", r"Async scheduling .{0,120}?(?:will be|is) disabled")
LOG.answers(
    r"Starting vLLM API server",  # to 0.12
    r"Starting vLLM server",  # from 0.18
    r"OpenAI server is ready to accept requests",  # the Rust front end
)
LOG.adds("download", r"Time spent downloading weights for .{1,999}: <N> seconds")
LOG.adds("read", r"Loading weights took <N> seconds")
LOG.adds("tracing", r"Dynamo bytecode transform time: <N> s")
LOG.adds("compile", r"torch\.compile (?:and initial .{1,40} )?took <N> s in total")  # from 0.18
# With a draft model there are two of these, and the second includes the first.
LOG.adds("compiled so far", r"torch\.compile takes <N> s in total")  # to 0.12
LOG.notes(r"vLLM's torch\.compile cache is disabled", compile_cache="disabled")
LOG.notes(r"saved AOT compiled function", tracing_cached=True)  # from 0.18
LOG.notes(r"AsyncLLM created with api_server_count more than 1", reports_disabled=True)  # from 0.10
LOG.ends(
    stopping=(
        r"Shutting down FastAPI HTTP server",  # to 0.18
        r"Shutdown initiated",  # 0.18
        r"EngineCore: trigger received signal|API server: shutdown triggered",  # from 0.26
    ),
    crashed=(
        r"EngineCore (?:encountered a fatal error|failed to start)",
        r"Engine background task failed",  # the V0 engine, to 0.10
        r"MPClient: engine core exited unexpectedly",  # from 0.26
        r"output dispatcher exiting with error",  # the Rust front end
    ),
)
