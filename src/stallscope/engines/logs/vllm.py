"""vLLM's log."""

from stallscope.engines.logs import words
from stallscope.engines.logs.dialect import (
    GIB,
    PREFIX_CHARS,
    TIME_OF_DAY,
    Dialect,
    Found,
    has_served,
    is_under_way,
    pattern,
    seconds_of_day,
)
from stallscope.engines.logs.start import Line, Start
from stallscope.run.startup import Phase

_HEAD = pattern(rf"(?:INFO|WARNING|ERROR|DEBUG) \d\d-\d\d {TIME_OF_DAY} \[?[\w./-]{{1,99}}:\d+\] ")
_WRITER = pattern(r"pid=\d{1,9}")
_MODES = "(NONE|PIECEWISE|FULL_DECODE_ONLY|FULL_AND_PIECEWISE|FULL)"
_MODE = pattern(rf"""cudagraph_mode['"]?[:=] ?(?:<CUDAGraphMode\.|['"]){_MODES}""")
_NO_COMPILE = pattern(r"'enforce_eager': True|enforce_eager=True|'optimization_level': [^,]{0,30}0")
_BACKEND = pattern(r"(?:'attention_backend': '|backend=<AttentionBackendEnum\.)(\w{1,40})")
_SWITCH = pattern(r"'(async_scheduling|enable_prefix_caching)': (True|False)")
_RANKS = pattern(r"tensor_parallel_size=<I>, pipeline_parallel_size=<I>")
_QUEUE = pattern(r"Running: <I> reqs, (?:Swapped: \d+ reqs, )?(?:Waiting|Pending): <I> reqs")
_KV, _HITS = pattern(r"GPU KV cache usage: <N>%"), pattern(r", Prefix cache hit rate: <N>%")
_PREEMPTIONS = pattern(r"Preemptions: <I>")
_NETWORK_FILESYSTEM = pattern(r"NFS|LUSTRE|CIFS|SMB|CEPH|GPFS|BEEGFS|WEKA|9P|FUSE\.")


def _split(text: str) -> Line | None:
    if not (head := _HEAD.search(text, 0, PREFIX_CHARS)):
        return None
    writer = "".join(_WRITER.findall(text, 0, head.start()))
    return Line(text[head.end() :], seconds_of_day(head), writer=writer)


def _finish(start: Start) -> None:
    download_s, read_s = start.most("download"), start.most("read")
    compile_s = start.most("compile") or start.most("all compiles")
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


LOG = Dialect("vllm", _split, _finish)


@LOG.on(r"Automatically detected platform|Available plugins for group vllm", begins=has_served)
def _importing(start: Start, found: Found) -> None:
    """These come before the arguments, and again from each process that is spawned."""


@LOG.on(r"(?:non-default args: \{|args: Namespace\()", begins=is_under_way)
def _arguments(start: Start, found: Found) -> None:
    start.opened, text = True, found.string
    if _NO_COMPILE.search(text):
        start.asked["cuda_graphs"] = "none"
    elif mode := _MODE.search(text):
        start.asked["cuda_graphs"] = mode[1].lower()
    if backend := _BACKEND.search(text):
        start.asked["attention_backend"] = words.attention_backend(backend[1])
    for name, value in _SWITCH.findall(text):
        start.asked[name.removeprefix("enable_")] = "on" if value == "True" else "off"


@LOG.on(r"Initializing an? (?:V\d )?LLM engine", begins=has_served)
def _configuration(start: Start, found: Found) -> None:
    text = found.string
    start.mark("engine")
    if ranks := _RANKS.search(text):
        start.add("ranks", int(ranks[1]) * int(ranks[2]))
    if "load_format=dummy" in text or "load_format=LoadFormat.DUMMY" in text:
        start.facts["weight_source"] = "random"
    if "enable_prefix_caching=" in text:
        _switch(start, "prefix_caching", "enable_prefix_caching=True" in text)
    if "device_config=cuda" not in text:
        return
    if "enforce_eager=True" in text:
        _graphs(start, "none", fell_back=start.opened)
    elif mode := _MODE.search(text):
        asked = start.asked.get("cuda_graphs", mode[1].lower())
        _graphs(start, mode[1].lower(), fell_back=asked != mode[1].lower())


def _graphs(start: Start, mode: str, *, fell_back: bool) -> None:
    fell_back &= start.asked.get("cuda_graphs") != mode
    start.uses("cuda_graphs", mode, fell_back=fell_back, slow=mode == "none")


def _switch(start: Start, name: str, on: bool) -> None:
    fell_back = not on and start.asked.get(name) == "on"
    start.uses(name, "on" if on else "off", fell_back=fell_back, slow=not on)


@LOG.on(
    r"(?:CUDAGraphMode\.\w{1,20} is not supported|Cudagraph mode|Pooling models|Encoder-decoder"
    r"|KV connector|Dynamic spec).{0,400}?"
    rf"(?:setting cudagraph_mode=|Overriding (?:cudagraph_mode (?:from \S+ )?)?to ){_MODES}\b"
)
def _other_graphs(start: Start, found: Found) -> None:
    _graphs(start, found[1].lower(), fell_back=True)


@LOG.on(r"CUDA graph is not supported .{0,200}fallback to (?:the )?eager mode")
def _eager(start: Start, found: Found) -> None:
    _graphs(start, "none", fell_back=True)


@LOG.on(r"Asynchronous scheduling is (en|dis)abled")
def _overlap(start: Start, found: Found) -> None:
    _switch(start, "async_scheduling", found[1] == "en")


@LOG.on(
    r"Using (AttentionBackendEnum\.)?(Flash Attention|\w{1,40}) (attention )?backend(?:\.| o[nu])"
)
def _attention(start: Start, found: Found) -> None:
    backend = words.attention_backend(found[2])
    if backend != words.OTHER or found[1] or found[3]:
        asked = start.asked.get("attention_backend", backend)
        differs = words.OTHER not in (asked, backend) and not asked.startswith(backend)
        start.uses("attention_backend", backend, fell_back=differs)


@LOG.on(r"Total CPU offloaded parameters: <N>")
def _offloaded(start: Start, found: Found) -> None:
    if gib := float(found[1]):
        start.uses("weights_on_cpu", f"{gib:g} GiB", slow=True)


@LOG.on(r"(VLLM_TRACE_FUNCTION|TORCH_COMPILE_DISABLE) is (?:enabled|set)")
def _variable(start: Start, found: Found) -> None:
    start.uses(found[1], "on", slow=True)


@LOG.on(r"Filesystem type for checkpoints: (\S{1,40})\. Checkpoint size: <N> GiB")
def _files(start: Start, found: Found) -> None:
    start.add("files", float(found[2]))
    if _NETWORK_FILESYSTEM.match(found[1]):
        start.facts["weight_source"] = "network"
    elif found[1] in ("EXT4", "XFS", "BTRFS", "ZFS"):
        start.facts["weight_source"] = "local"


@LOG.on(r"Model loading took <N> Gi?B (?:memory )?and <N> seconds")
def _loaded(start: Start, found: Found) -> None:
    start.add("held", float(found[1]))
    start.add("load", float(found[2]))


@LOG.on(r"Directly load (?:the compiled graph|AOT compilation)")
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


@LOG.on(r"Starting vLLM (?:API )?server")
def _answering(start: Start, found: Found) -> None:
    start.answer()


@LOG.on(
    r"(?:Engine \d+: |\d+ Engines Aggregated: )?"
    r"Avg prompt throughput: <N> tokens/s, Avg generation throughput: <N> tokens/s"
)
def _report(start: Start, found: Found) -> None:
    text, tally = found.string, start.tally
    if (queue := _QUEUE.search(text)) and (kv := _KV.search(text)):
        usage = float(kv[1]) / 100
        tally.report(int(queue[1]), int(queue[2]), usage, float(found[2]), float(found[1]))
    if preemptions := _PREEMPTIONS.search(text):
        tally.preemptions += int(preemptions[1])
    if hits := _HITS.search(text):
        tally.prefix_hit_share = float(hits[1]) / 100


@LOG.on(r"[\w ]{1,30} JIT compilation during inference")
def _late_compile(start: Start, found: Found) -> None:
    start.tally.compiles += 1


LOG.adds(r"Time spent downloading weights for .{1,999}: <N> seconds", "download")
LOG.adds(r"Loading weights took <N> seconds", "read")
LOG.adds(r"Dynamo bytecode transform time: <N> s", "tracing")
LOG.adds(r"torch\.compile (?:took|takes|and initial .{1,40} took) <N> s in total", "compile")
LOG.adds(r"Graph capturing finished in <N> secs", "capture")
LOG.notes(r"vLLM's torch\.compile cache is disabled", compile_cache="disabled")
LOG.notes(r"saved AOT compiled function", tracing_cached=True)
