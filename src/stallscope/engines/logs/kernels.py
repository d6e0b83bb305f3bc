"""Kernels that are known to be slow, in the words that vLLM and SGLang share."""

from stallscope.engines.logs.rules import Found, LogFormat
from stallscope.engines.logs.start import Start

_QUANTISATION, _ATTENTION = "quantization", "attention_backend"
# The engines give the same warning for formats whose kernels are quick.
_UNFUSED = "awq|gptq|gguf|bitsandbytes|aqlm|squeezellm|deepspeedfp|hqq"
# Written in PyTorch, for devices that have no other.
_PORTABLE_ATTENTION = ("flex_attention", "torch_native", "torch_sdpa")
_SLOW_ON = {"xpu": ("triton", "triton_attn")}
_ONLY_ON_GPU = ("flash", "triton", "fa3", "fa4", "xformers", "rocm", "aiter", "trtllm", "cutlass")


def add_rules(log: LogFormat) -> None:
    @log.states(r"Detected that the model can run with \w{1,30}, however .{0,80}forcing (awq|gptq)")
    def _forced(start: Start, found: Found) -> None:
        start.asked[_QUANTISATION] = found[1]
        start.machine.setdefault("platform", "cuda")
        start.uses(_QUANTISATION, found[1], slow=True)

    @log.states(
        rf"({_UNFUSED}) quantization is not fully optimized",
        r".{0,200}Falling back to unoptimized (AWQ) kernels",
        r".{0,200}Falling back to Moe (WNA16) kernels",
        r"Using \w{0,40}(Emulation)\w{0,40} ",
    )
    def _unfused(start: Start, found: Found) -> None:
        start.uses(_QUANTISATION, found[1].lower(), slow=True)


def finish(start: Start) -> None:
    """Whether a kernel is slow depends on the platform, which a later line may give."""
    noted, settings, slow = start.noted, start.settings, []
    backend = settings[_ATTENTION].in_effect if _ATTENTION in settings else ""
    if backend.startswith(_ONLY_ON_GPU):
        start.machine.setdefault("platform", "gpu")
    platform = start.machine.get("platform")
    if backend == "cpu_attn" or platform == "cpu":
        start.deployed["platform"] = "cpu"
    elif backend in (*_PORTABLE_ATTENTION * bool(platform), *_SLOW_ON.get(platform or "", ())):
        start.uses(_ATTENTION, backend, slow=True)
        slow.append(_ATTENTION)
    start.deployed["slow_kernels"] = (*slow, *[_QUANTISATION] * (_QUANTISATION in settings))
    graphs = settings.get("cuda_graphs")
    start.deployed["without_graphs"] = bool(
        noted.get("eager") or (graphs and graphs.in_effect == "none")
    )
    if gib := noted.get("offloaded_gib"):
        start.uses("weights_on_cpu", f"{gib:g} GiB", slow=True)
        if held_gib := noted.get("held_gib"):
            start.deployed["host_share"] = gib / (gib + held_gib)
