"""Which stage of a Python engine's work a stack belongs to, or which foreign package."""

import re
import sys
from collections.abc import Sequence
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from stallscope.run.probe_tables import StackFrame


class Stage(StrEnum):
    DEBUGGING = "debugging"
    GRAMMAR = "grammar"
    KV_TRANSFER = "kv-connector"
    MEDIA = "media"
    WAITING = "waiting"
    LAUNCHING = "launching"
    EXPERTS = "experts"
    MATMUL = "matmul"
    ATTENTION = "attention"
    SAMPLING = "sampling"
    ELEMENTWISE = "elementwise"
    TOKENISING = "tokenising"
    INPUTS = "inputs"
    OUTPUTS = "outputs"
    SCHEDULING = "scheduling"
    # Of the engine's own code.
    OTHER = "other"
    FOREIGN = "foreign"


MODEL = (Stage.EXPERTS, Stage.MATMUL, Stage.ATTENTION, Stage.ELEMENTWISE)


class Owner(NamedTuple):
    """`package` is that of foreign code, or else empty."""

    stage: Stage
    package: str
    function: str


# Each is searched for in `module:function`. The innermost frame that fits one decides.
_STAGES = {
    Stage.DEBUGGING: r"^(logging|tracemalloc|traceback|linecache|cProfile|warnings)\b|:_trace_calls"
    r"|\.profiler\b|request_logger|dump_input|debug_utils|invariant_checker|nans_in_logits",
    Stage.GRAMMAR: r"structured_output|xgrammar|llguidance|outlines|lmformatenforcer|\.constrained"
    r"|grammar_bitmask",
    Stage.KV_TRANSFER: r"\.kv_transfer\.|kv_offload|^(lmcache|nixl|mooncake)|\.cache_controller"
    r"|\.disaggregation\.\w+\.conn",
    Stage.MEDIA: r"^(PIL|cv2|decord|torchcodec|torchvision|librosa|soundfile)\b"
    r"|\.multimodal\.(proc|media|hasher|cache)"
    r"|(image|video)_(processing|transforms|utils)|feature_extraction",
    Stage.WAITING: r"^threading:.*wait$|^(selectors|asyncio\.runners)\b"
    r"|shm_broadcast|[sS]ynchronize$|^zmq.*(poll|recv\w*)$|maybe_sleep"
    r"|:Async\w*Output\.get_output$",
    Stage.LAUNCHING: r"^torch\.cuda\.graphs:",
    Stage.EXPERTS: r"fused_moe|\.moe\.",
    Stage.MATMUL: r"\.(linear|quantization|lora)\b|gemm"
    r"|:\w*LogitsProcessor\._(get_logits|apply_head|compute_lm_head)|:Conv1D",
    Stage.ATTENTION: r"\.attention\.(?!.*[bB]uild)|radix_attention",
    Stage.SAMPLING: r"\.(sample|sampler|sampling|logprobs?)\b|[:.](_?sample|sample_tokens)$",
    Stage.ELEMENTWISE: r"\.(models|layers|compilation|_inductor)\.|_model_forward$",
    Stage.TOKENISING: r"tokeniz(ation|ers)|^jinja2|\.renderers\.",
    Stage.OUTPUTS: r"update_from_output|process_batch_result|output_processor|detokeniz"
    r"|stream_output|bookkeeping|\.serving\b|\.metrics",
    Stage.INPUTS: r"model_runner|input_batch|forward_batch_info|\.worker\.|tp_worker",
    Stage.SCHEDULING: r"\.sched\.|schedule_(batch|policy)|get_next_batch|kv_cache_|\.mem_cache\.",
}
_PATTERNS = {stage: re.compile(pattern) for stage, pattern in _STAGES.items()}
_ENGINES = ("vllm", "sglang")
# What the engines themselves are built on.
_LIBRARIES = re.compile(
    r"(torch\w*|triton\w*|transformers\w*|kernels|tokenizers|numpy|numba|flash\w+|deep_\w+|sgl_\w+"
    r"|cuda|cutlass|quack|tvm_ffi|aiter|xformers|einops|compressed_tensors|xgrammar|llguidance"
    r"|outlines\w*|lmformatenforcer|lmcache|nixl\w*|mooncake|PIL|cv2|decord|librosa|soundfile"
    r"|zmq|msgspec|msgpack|orjson|pydantic\w*|fastapi|starlette|uvicorn|uvloop|anyio|httptools|h11"
    r"|prometheus\w+|jinja2|regex|ray|psutil|typing_extensions|__main__|__mp_main__"
    r"|_frozen\w+|namedtuple_\w+|)"
)
# These call any library that their format or transport needs.
_WITH_LIBRARIES = (Stage.GRAMMAR, Stage.KV_TRANSFER, Stage.MEDIA)
_OURS = ("stallscope.probe", "stallscope.tuning")


def owner_of(stack: Sequence[StackFrame]) -> Owner:
    """`stack` has the innermost frame first.

    Foreign code is what the engine calls and does not know. It owns what it calls in turn, unless
    that is the engine again, which it then only wraps.
    """
    foreign = next((n for n, frame in enumerate(stack) if _is_foreign(frame)), len(stack))
    caller = next((n for n in range(foreign, len(stack)) if _is_engine(stack[n])), None)
    if caller is not None and not any(map(_is_core, stack[:foreign])):
        if _stage_of(stack[caller].module, stack[caller].function) not in _WITH_LIBRARIES:
            entry = next(frame for frame in reversed(stack[foreign:caller]) if _is_foreign(frame))
            own = next(frame for frame in stack[foreign:] if _package(frame) == _package(entry))
            return Owner(Stage.FOREIGN, _package(entry), _name(own))
        stack = stack[caller:]
    stages = (_stage_of(frame.module, frame.function) for frame in stack)
    named = next(filter(_is_engine, stack), stack[0])
    return Owner(next(filter(None, stages), Stage.OTHER), "", _name(named))


def _is_core(frame: StackFrame) -> bool:
    stage = _stage_of(frame.module, frame.function)
    return _is_engine(frame) and stage not in (Stage.TOKENISING, Stage.DEBUGGING)


def _is_engine(frame: StackFrame) -> bool:
    return frame.of_platform or _package(frame) in _ENGINES


def _is_foreign(frame: StackFrame) -> bool:
    package = _package(frame)
    library = package in sys.stdlib_module_names or _LIBRARIES.fullmatch(package)
    return not (library or _is_engine(frame) or frame.module.startswith(_OURS))


def _package(frame: StackFrame) -> str:
    return frame.module.partition(".")[0]


def _name(frame: StackFrame) -> str:
    """A comprehension or a lambda counts as the function that holds it."""
    return f"{frame.module}.{re.sub(r'[.]<(locals|[a-z]+)>', '', frame.function)}"


@lru_cache(maxsize=4096)
def _stage_of(module: str, function: str) -> Stage | None:
    text = f"{module}:{function}"
    return next((stage for stage, pattern in _PATTERNS.items() if pattern.search(text)), None)
