"""What a flag, a variable or a request field can move, as far as the words of its name tell.

Engines add options in every release, so no list could hold them all.
"""

import re
from enum import StrEnum


class Kind(StrEnum):
    # An address, a name, a key or a folder. These are not recorded.
    INERT = "nothing"
    DEBUG = "debugging"
    KV_TRANSFER = "kv-connector"
    GRAPHS = "cuda-graphs"
    # Slots, cache sizes, threads and drafts. Their losses have causes of their own.
    CAPACITY = "capacity"
    OFFLOAD = "offloading"
    MEDIA = "media"
    GRAMMAR = "grammar"
    TEMPLATE = "chat-template"
    CHUNKS = "prefill-chunks"
    SAMPLING = "sampling"
    ATTENTION = "attention"
    MATMUL = "matmul"
    SCHEDULING = "scheduling"
    OTHER = "any"


# The first that fits counts. Each is matched against whole words, joined by hyphens.
_WORDS = {
    Kind.INERT: r"host$|hosts|ports?|url|addr(ess)?|ip|ifname|socket|uds|key|secret|password|token$"
    r"|ssl|cors|allow(ed)?|alias|tags|name|path|dir|root|home|version|revision|offline|usage|track"
    r"|metrics|webui|ui|timeout|trust|seed|^model$|^tokenizer$|hf|repo|visible-devices|require"
    r"|dev-mode|init-method|load-format|warmup|props|reasoning-format|compiledir",
    Kind.DEBUG: r"debug\w*|trac(e|es|ing|emalloc)|profil\w+|verbos\w+|logs?|logging|launch-blocking"
    r"|nans?|saniti[sz]er?|checks?|asserts?|interpret|devmode|dump\w*|nvtx|injection64"
    r"|no-cuda-memory-caching|python(devmode|tracemalloc|asynciodebug|malloc)",
    Kind.KV_TRANSFER: r"kv-(transfer|offloading|events|connector)|disaggregation|hicache"
    r"|hierarchical|lmcache|nixl|mooncake",
    Kind.GRAPHS: r"eager|(cuda-?)?graphs?|optimization-level|^o[0-3]?$",
    Kind.CAPACITY: r"spec\w*|draft|parallel|[tpd]p-size|num-seqs|running-requests|ctx|context"
    r"|model-len|total-tokens|memory-(utilization|bytes)|mem-fraction|blocks-override|cache-ram"
    r"|prefix-caching|radix|cache-prompt|threads|async-scheduling|overlap"
    r"|sleep|mlock|mmap|multiprocessing|numa|^device$|cpu-engine",
    Kind.OFFLOAD: r"offload\w*|cpu-moe|gpu-layers|override-tensor|weights-on-cpu",
    Kind.MEDIA: r"mm|mmproj|media|images?|videos?|audio|multimodal",
    Kind.GRAMMAR: r"x?grammar|schema|structured|guided|constrained|response-format|regex|ebnf"
    r"|tools?",
    Kind.TEMPLATE: r"template|jinja",
    Kind.CHUNKS: r"batched-tokens|scheduled-tokens|^u?batch(-size)?$|chunked-prefill"
    r"|prefill-tokens?",
    Kind.SAMPLING: r"sampl\w+|top|min-p|penalty|dry|mirostat|xtc|typical|dynatemp|temp(erature)?"
    r"|logprobs|probs|logits?|repeat|adaptive|bad-words|token-ids|best-of|^n$|echo|stop|min-keep"
    r"|min-tokens|generation-config",
    Kind.ATTENTION: r"attn|attention|cache-d?type|block-size|page-size|kv-unified|swa|mla"
    r"|flashinfer",
    Kind.MATMUL: r"quant\w*|dtype|backend|\w*gemm|repack|deterministic|invariant|model-impl|loras?"
    r"|adapter|blas|mkl|dnnl|onednn|aten|marlin|fp8|fp4|tf32|precision|kernels?|compil\w+"
    r"|custom-ops|optimization|torchdynamo",
    Kind.SCHEDULING: r"schedul\w+|hold|delay\w*|batching|partial-prefills|admission|priority",
}
_PATTERNS = {kind: re.compile(rf"(?<![^-])({words})(?![^-])") for kind, words in _WORDS.items()}
_PREFIX = re.compile(r"^(llama-arg|llama|vllm|sglang|sgl)-")
_NATIVE = re.compile(r"CUDA|NCCL|NSYS|TRITON|GGML|(PY)?TORCH|PYTHON")


def words_of(name: str) -> str:
    """Without dashes in front, and without an engine's prefix."""
    return _PREFIX.sub("", re.sub(r"[_.]", "-", name.lower()).strip("-"))


def kind_of(name: str) -> Kind:
    words = words_of(name)
    return next((kind for kind, own in _PATTERNS.items() if own.search(words)), Kind.OTHER)


def can_move(name: str, value: str | None, kind: Kind) -> bool:
    """The keys of a JSON value count as names."""
    return kind in map(kind_of, (name, *re.findall(r"""["'](\w+)["'] *:""", value or "")))


def is_native(name: str) -> bool:
    """Of the device's driver or libraries, whose cost no Python stack shows under its own name."""
    return bool(_NATIVE.match(name))
