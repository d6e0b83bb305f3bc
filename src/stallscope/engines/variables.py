"""Environment variables that slow an engine when they are left on."""

import re
from collections.abc import Iterator, Mapping

from stallscope.run.startup import Setting

SWITCHES = (
    "CUDA_LAUNCH_BLOCKING",
    "GGML_CUDA_DISABLE_GRAPHS",
    "NCCL_IB_DISABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_SHM_DISABLE",
    "PYTHONASYNCIODEBUG",
    "PYTHONDEVMODE",
    "PYTHONTRACEMALLOC",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "TORCH_COMPILE_DISABLE",
    "TORCHDYNAMO_DISABLE",
    "TRITON_INTERPRET",
    "VLLM_COMPUTE_NANS_IN_LOGITS",
    "VLLM_TRACE_FUNCTION",
)
_LEVELS = {
    "NCCL_DEBUG": "TRACE",
    "TORCH_DISTRIBUTED_DEBUG": "DETAIL",
    "VLLM_LOGGING_LEVEL": "DEBUG",
}
# Nsight's tools, and older vLLM's profiler, are active if these are set at all.
_PROFILERS = ("CUDA_INJECTION64_PATH", "NSYS_PROFILING_SESSION_ID", "VLLM_TORCH_PROFILER_DIR")


def slowing_variables(environment: Mapping[str, str]) -> Iterator[Setting]:
    for name in SWITCHES:
        if re.fullmatch(r"[1-9]\d*|(?i:true)", environment.get(name, "")):
            yield Setting(name, "on", may_slow=True)
    for name, level in _LEVELS.items():
        if environment.get(name, "").upper() == level:
            yield Setting(name, level, may_slow=True)
    for name in filter(environment.get, _PROFILERS):
        yield Setting(name, "on", may_slow=True)
