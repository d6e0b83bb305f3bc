"""Compiles the kernel with the NVRTC that PyTorch brings, into Triton's cache."""

import hashlib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from cuda.bindings import nvrtc
from triton.runtime.cache import get_cache_manager

NAME = "matmul_ogs_stallscope_decode"

_FILES = ("layout.h", "hopper.h", "routing.h", "layer.cu")
_OPTIONS = (b"--gpu-architecture=sm_90", b"--std=c++17")


def source_for(constants: Mapping[str, int]) -> str:
    lines = [f"constexpr int {name.upper()} = {value:d};" for name, value in constants.items()]
    return "\n".join([*lines, *((files(__package__) / name).read_text() for name in _FILES)])


def binary_of(source: str) -> bytes:
    key = repr((source, _OPTIONS, checked(nvrtc.nvrtcVersion())))
    cache, name = get_cache_manager(hashlib.sha256(key.encode()).hexdigest()), f"{NAME}.cubin"
    with open(cache.get_file(name) or cache.put(_compiled(source), name), "rb") as file:  # noqa: PTH123
        return file.read()


def checked(answer: tuple[Any, ...]) -> Any:
    """CUDA's bindings return a status, and then the results."""
    status, *results = answer
    if status:
        raise RuntimeError(status.name)
    return results[0] if len(results) == 1 else results


def _compiled(source: str) -> bytes:
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"layer.cu", 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), list(_OPTIONS))[0]:
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(log.decode(errors="replace"))
        binary = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)
