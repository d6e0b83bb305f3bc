"""What the messages of vLLM's log mean. `vllm_wording` has their patterns."""

from stallscope.engines.attention import OTHER, attention_backend
from stallscope.engines.logs import vllm_wording as wording
from stallscope.engines.logs.rules import GIB, Found, LogFormat, has_begun, has_served, pattern
from stallscope.engines.logs.start import Start
from stallscope.engines.logs.tally import Report
from stallscope.engines.logs.vllm_lines import split
from stallscope.run.startup import Phase

_MODE = pattern(
    rf"""cudagraph_mode['"]?[:=] ?(?:(?:<CUDAGraphMode\.|['"]){wording.MODES}|([012]|\[2,[01]\]))"""
)
_NO_COMPILE = pattern(r"'enforce_eager': True|enforce_eager=True|'optimization_level': [^,]{0,30}0")
_BACKEND = pattern(r"(?:'attention_backend': '|backend=<AttentionBackendEnum\.)(\w{1,40})")
_SWITCH = pattern(r"\b(async_scheduling|enable_prefix_caching)(?:': |=)(True|False)")
_RANKS = pattern(r"tensor_parallel_size=<I>, pipeline_parallel_size=<I>")
_ATTENTION_ROW = pattern(wording.ATTENTION_ROW)
_KV, _HITS = pattern(wording.KV_USAGE), pattern(wording.PREFIX_HITS)
_DEFERRED, _PREEMPTIONS = pattern(wording.DEFERRED), pattern(wording.PREEMPTIONS)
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


LOG = LogFormat("vllm", split, _finish)


@LOG.on(*wording.IMPORTING, may_begin=True)
def _importing(start: Start, found: Found) -> None:
    """These come before the arguments, and again from each process that is spawned."""


@LOG.on(*wording.ARGUMENTS, begins=has_begun)
def _arguments(start: Start, found: Found) -> None:
    start.opened, text = True, found.string
    if asked := ("none" if _NO_COMPILE.search(text) else _graph_mode(text)):
        start.asked["cuda_graphs"] = asked
    if backend := _BACKEND.search(text):
        start.asked["attention_backend"] = attention_backend(backend[1])
    for name, value in _SWITCH.findall(text):
        start.asked[name.removeprefix("enable_")] = "on" if value == "True" else "off"
    # The engine may turn it off, but never on.
    if start.asked.get("async_scheduling") == "off":
        _switch(start, "async_scheduling", False)


@LOG.on(*wording.CONFIGURATION, begins=has_served)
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
    elif mode := _graph_mode(text):
        _graphs(start, mode, fell_back=start.asked.get("cuda_graphs", mode) != mode)


def _graph_mode(text: str) -> str | None:
    mode = _MODE.search(text)
    return mode and (wording.MODE_VALUES[mode[2]] if mode[2] else mode[1].lower())


def _graphs(start: Start, mode: str, *, fell_back: bool) -> None:
    fell_back &= start.asked.get("cuda_graphs") != mode
    start.uses("cuda_graphs", mode, fell_back=fell_back, slow=mode == "none")


def _switch(start: Start, name: str, on: bool) -> None:
    fell_back = not on and start.asked.get(name) == "on"
    start.uses(name, "on" if on else "off", fell_back=fell_back, slow=not on)


@LOG.on(*wording.OTHER_GRAPHS)
def _other_graphs(start: Start, found: Found) -> None:
    _graphs(start, found[1].lower(), fell_back=True)


@LOG.on(*wording.NO_GRAPHS)
def _eager(start: Start, found: Found) -> None:
    _graphs(start, "none", fell_back=True)


@LOG.on(*wording.CAPTURED)
def _captured(start: Start, found: Found) -> None:
    start.add("capture", float(found[1]))
    # Early releases do not print the mode.
    if "cuda_graphs" not in start.settings and float(found[1]):
        start.uses("cuda_graphs", "on")


@LOG.on(*wording.OVERLAP)
def _overlap(start: Start, found: Found) -> None:
    _switch(start, "async_scheduling", found[1] == "en")


@LOG.on(*wording.NO_OVERLAP)
def _no_overlap(start: Start, found: Found) -> None:
    start.uses("async_scheduling", "off", fell_back=True)


@LOG.on(*wording.NO_PREFIX_CACHE)
def _no_prefix_cache(start: Start, found: Found) -> None:
    start.uses("prefix_caching", "off", fell_back=start.asked.get("prefix_caching") != "off")


@LOG.on(*wording.ATTENTION)
def _attention(start: Start, found: Found) -> None:
    _set_attention_backend(start, _backend(found[1]))


@LOG.on(*wording.KERNEL, distinctive=False)
def _kernel(start: Start, found: Found) -> None:
    if (backend := _backend(found[1])) != OTHER:
        _set_attention_backend(start, backend)


@LOG.on(*wording.LAYER_TABLE)
def _layers(start: Start, found: Found) -> None:
    """The first row that fits counts: later ones are of other kinds of layer, or a draft model."""
    for name in _ATTENTION_ROW.findall(found.string):
        known, backend = start.settings.get("attention_backend"), _backend(name)
        if not known or known.in_effect == OTHER or known.asked == backend:
            _set_attention_backend(start, backend)


def _backend(name: str) -> str:
    return attention_backend(wording.ATTENTION_NAMES.get(name.lower(), name))


def _set_attention_backend(start: Start, backend: str) -> None:
    asked = start.asked.get("attention_backend", backend)
    differs = OTHER not in (asked, backend) and not asked.startswith(backend)
    start.uses("attention_backend", backend, fell_back=differs)


@LOG.on(*wording.OFFLOADED)
def _offloaded(start: Start, found: Found) -> None:
    if gib := float(found[1]):
        start.uses("weights_on_cpu", f"{gib:g} GiB", slow=True)


@LOG.on(*wording.VARIABLE)
def _variable(start: Start, found: Found) -> None:
    start.uses(found[1], "on", slow=True)


@LOG.on(*wording.FILES)
def _files(start: Start, found: Found) -> None:
    start.add("files", float(found[2]))
    if _NETWORK_FILESYSTEM.match(found[1]):
        start.facts["weight_source"] = "network"
    elif found[1] in ("EXT4", "XFS", "BTRFS", "ZFS"):
        start.facts["weight_source"] = "local"


@LOG.on(*wording.LOADED)
def _loaded(start: Start, found: Found) -> None:
    start.add("held", float(found[1]))
    start.add("load", float(found[2]))


@LOG.on(*wording.CACHE_HIT)
def _cache_hit(start: Start, found: Found) -> None:
    start.facts.setdefault("compile_cache", "hit")


@LOG.on(*wording.CACHE_MISS)
def _cache_miss(start: Start, found: Found) -> None:
    if start.facts.get("compile_cache") != "disabled":
        start.facts["compile_cache"] = "miss"


@LOG.on(*wording.INITIALISED)
def _initialised(start: Start, found: Found) -> None:
    start.add("init", float(found[1]))
    if found[2]:
        start.add("all compiles", float(found[2]))


@LOG.on(*wording.ANSWERING)
def _answering(start: Start, found: Found) -> None:
    start.answer()


@LOG.on(*wording.REPORT)
def _report(start: Start, found: Found) -> None:
    text, tally = found.string, start.tally
    engine = str(int(found[1])) if found[1] else ""
    if kv := _KV.search(text):
        # The line's Waiting count includes the deferred requests.
        deferred = int(some[1]) if (some := _DEFERRED.search(text)) else 0
        report = Report(
            running=int(found[4]),
            waiting=max(int(found[5]) - deferred, 0),
            deferred=deferred,
            kv_usage=float(kv[1]) / 100,
            output_tokens_per_s=float(found[3]),
            prompt_tokens_per_s=float(found[2]),
        )
        tally.report(engine, report)
    if preemptions := _PREEMPTIONS.search(text):
        tally.preemptions += int(preemptions[1])
    if hits := _HITS.search(text):
        tally.prefix_hit_share = float(hits[1]) / 100


@LOG.on(*wording.PREEMPTIONS_SO_FAR)
def _preempted(start: Start, found: Found) -> None:
    start.tally.preemptions = max(start.tally.preemptions, int(found[1]))


@LOG.on(*wording.LATE_COMPILE)
def _late_compile(start: Start, found: Found) -> None:
    start.tally.compiles += start.is_reporting_rank("late compiles")


@LOG.on(*wording.ABORTED, distinctive=False)
def _aborted(start: Start, found: Found) -> None:
    start.tally.aborted += 1


LOG.adds("download", *wording.DOWNLOAD)
LOG.adds("read", *wording.READ)
LOG.adds("tracing", *wording.TRACING)
LOG.adds("compile", *wording.COMPILED)
LOG.adds("compiled so far", *wording.COMPILED_SO_FAR)
LOG.notes(*wording.CACHE_DISABLED, compile_cache="disabled")
LOG.notes(*wording.TRACING_CACHED, tracing_cached=True)
LOG.notes(*wording.NO_REPORTS, reports_disabled=True)
LOG.ends(stopping=wording.STOPPING, crashed=wording.CRASHED)
