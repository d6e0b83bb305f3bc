"""What the name of a kernel or of a CUDA call says about it."""

import re
from enum import IntEnum

from stallscope.run.trace_tables import GRAPH_PREFIX

# Templates make names of many kilobytes, and what tells them apart comes early.
_PREFIX_CHARS = 600


class LabelledEnum(IntEnum):
    """Stored in arrays as a number, and shown by its label."""

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")


class Family(IntEnum):
    OTHER = 0
    COLLECTIVE = 1
    EXPERTS = 2
    ATTENTION = 3
    MATMUL = 4
    REDUCTION = 5
    GATHER = 6
    ELEMENTWISE = 7
    # The rest are no kernels.
    HOST_COPY = 8
    DEVICE_COPY = 9
    WHOLE_GRAPH = 10


class Call(IntEnum):
    OTHER = 0
    GRAPH_LAUNCH = 1
    COPY = 2
    BLOCKING_COPY = 3
    # Returns once all earlier work of a stream, or of the device, is done.
    SYNCHRONISE = 4
    EVENT_WAIT = 5
    STREAM_WAIT = 6


_FAMILIES = {
    # Inductor names a kernel after the operators around it too.
    Family.REDUCTION: r"^triton_(red|per)_",
    Family.ELEMENTWISE: r"^triton_poi_",
    Family.COLLECTIVE: r"^(nccl|rccl|msccl)|cross_device_reduce|all_?reduce|all_?gather"
    r"|reduce_?scatter|all_?to_?all|deep_ep",
    Family.EXPERTS: r"matmul_ogs|fused_moe|moe.*(gemm|marlin)|marlin_moe|^bmm_.*dynbatch|fmoe",
    Family.ATTENTION: r"attention|attn|flash_?fwd|flash_?bwd|fmha|mla_|batch(decode|prefill)",
    Family.MATMUL: r"gemm|gemv|splitkreduce|nvjet|xmma|^cijk_|matmul"
    r"|marlin|^bmm_|^triton_tem_|wvsplitk|cutlass",
}
_MEMORY_BOUND_FAMILIES = {
    Family.GATHER: r"gather|index_?select|index_elementwise|embedding|lookup",
    Family.REDUCTION: r"reduce|norm|softmax",
    Family.ELEMENTWISE: r"elementwise|copy|act_and_mul|silu|gelu|rotary|rope|fill|quant",
}
_CALLS = {
    Call.GRAPH_LAUNCH: r"GraphLaunch",
    Call.COPY: r"Memcpy.*Async",
    Call.BLOCKING_COPY: r"Memcpy",
    Call.SYNCHRONISE: r"(Device|Stream|Ctx|Thread)Synchronize|^(cuda|hip)Free$",
    Call.EVENT_WAIT: r"EventSynchronize",
    Call.STREAM_WAIT: r"StreamWaitEvent",
}
_TILES = (
    re.compile(r"matmul_ogs\w*?_(\d+)x(\d+)x(\d+)x\d+"),
    re.compile(r"(?:tilesize|_MT|_t)(\d+)x(\d+)x(\d+)"),
    re.compile(r"(?:nvjet|gemm)\w*?_(\d+)x(\d+)_(?:\w*?stages_)?(\d+)x\d+"),
    re.compile(r"gemm\w*?_(\d+)x(\d+)"),
)
_TYPES = {
    "mxfp4": "mxfp4|mxe2m1",
    "mxfp8": "mxe4m3",
    "fp4": "e2m1|nvfp4",
    "fp8": "e4m3|e5m2|fp8|float8",
    "bf16": "bf16|bfloat16",
    "fp16": r"fp16|f16|half|hgemm",
    "tf32": "tf32",
    "fp32": r"fp32|f32|\bfloat\b|sgemm",
    "fp64": r"f64|\bdouble\b|dgemm",
    "int8": r"int8(?!_t)|(?<![a-z])[is]8(?!\d)",
}
_TYPE = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _TYPES.items()))
# cuBLASLt and Tensile spell each type as one letter.
_LETTERS = (
    (re.compile(r"nvjet_(?:sm\d+_)?([thsq]{3,5})_"), {"t": "bf16", "h": "fp16", "q": "fp8"}),
    (re.compile(r"^Cijk_\w+?_\w+?_([BHS]{1,3})_"), {"B": "bf16", "H": "fp16"}),
)


def family_of(name: str, is_copy: bool) -> Family:
    if is_copy and name.startswith(GRAPH_PREFIX):
        return Family.WHOLE_GRAPH
    if is_copy:
        return Family.HOST_COPY if re.search("HtoD|DtoH", name) else Family.DEVICE_COPY
    # A library's types among the arguments do not make a kernel one of that library's.
    function, whole = short_name(name).lower(), name[:_PREFIX_CHARS].lower()
    spelled = whole if function.endswith(("kernel", "kernel2")) and "cutlass" in whole else function
    for text, families in ((spelled, _FAMILIES), (function, _MEMORY_BOUND_FAMILIES)):
        for family, pattern in families.items():
            if re.search(pattern, text):
                return family
    return Family.OTHER


def samples_tokens(name: str) -> bool:
    return bool(
        re.search("sampl|gumbel|argmax|top_?p|logprob|penalt|bitmask", label_of(name).lower())
    )


def call_of(name: str) -> Call:
    found = (kind for kind, pattern in _CALLS.items() if re.search(pattern, name[:_PREFIX_CHARS]))
    return next(found, Call.OTHER)


def short_name(name: str) -> str:
    """The function, without its return type, namespaces, template and arguments."""
    if name.startswith(("Memcpy", "Memset", GRAPH_PREFIX)):
        return name
    head = name[:_PREFIX_CHARS].replace("(anonymous namespace)::", "").replace("<unnamed>::", "")
    head = re.sub(r"^std::enable_if<.*?>::type ", "", head)
    return re.split(r"[<(]", head)[0].strip().rpartition(" ")[2].rpartition("::")[2] or name


def label_of(name: str) -> str:
    """PyTorch's kernels are a few templates, which only the function inside tells apart."""
    short = short_name(name)
    inner = re.findall(r"::(\w+(?:Functor|_kernel_cuda|_kernel|Ops?)\w*)", name[:_PREFIX_CHARS])
    inner = [word for word in inner if word != short and "gpu_kernel" not in word]
    return f"{short}<{inner[-1]}>" if inner and "at::native" in name else short


def tile_of(name: str) -> tuple[int, ...]:
    """Rows, columns and depth, in the library's own order."""
    found = next(filter(None, (tile.search(name[:_PREFIX_CHARS]) for tile in _TILES)), None)
    return tuple(map(int, found.groups())) if found else ()


def types_of(name: str) -> tuple[str, ...]:
    for pattern, meanings in _LETTERS:
        if found := pattern.search(name[:_PREFIX_CHARS]):
            return tuple(dict.fromkeys(meanings.get(letter, "fp32") for letter in found[1]))
    kinds = (found.lastgroup or "" for found in _TYPE.finditer(name[:_PREFIX_CHARS].lower()))
    return tuple(dict.fromkeys(kinds))
