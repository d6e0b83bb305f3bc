"""Compiles a kernel with the NVRTC that PyTorch brings, into Triton's cache, and launches it."""

import ctypes
import hashlib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from cuda.bindings import driver, nvrtc
from triton.runtime.cache import get_cache_manager

_OPTIONS = (b"--gpu-architecture=sm_90", b"--std=c++17")


class Function:
    """Make it before a graph is captured. It may start before the previous kernel has ended."""

    def __init__(
        self,
        name: str,
        source: str,
        blocks: int,
        warps: int,
        shared_bytes: int = 0,
        *,
        cooperative: bool = False,
    ) -> None:
        module = checked(driver.cuModuleLoadData(binary_of(source)))
        self._function = checked(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
        early, together = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
        ids = driver.CUlaunchAttributeID
        early.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        together.id, together.value.cooperative = ids.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, cooperative
        self._launch = launch = driver.CUlaunchConfig()
        launch.gridDimX, launch.blockDimX, launch.sharedMemBytes = blocks, 32 * warps, shared_bytes
        launch.gridDimY = launch.gridDimZ = launch.blockDimY = launch.blockDimZ = 1
        launch.attrs, launch.numAttrs = [early, together], 2

    def __call__(self, arguments: ctypes.Structure, stream: int) -> None:
        listed = ctypes.c_void_p(ctypes.addressof(arguments))
        self._launch.hStream = driver.CUstream(stream)
        checked(driver.cuLaunchKernelEx(self._launch, self._function, ctypes.addressof(listed), 0))


def source_for(constants: Mapping[str, int], *names: str) -> str:
    lines = [f"constexpr int {name.upper()} = {value:d};" for name, value in constants.items()]
    texts = ((files(__package__) / name).read_text() for name in ("layout.h", "hopper.h", *names))
    return "\n".join([*lines, *texts])


def binary_of(source: str) -> bytes:
    key = repr((source, _OPTIONS, checked(nvrtc.nvrtcVersion())))
    cache, name = get_cache_manager(hashlib.sha256(key.encode()).hexdigest()), "stallscope.cubin"
    with open(cache.get_file(name) or cache.put(_compiled(source), name), "rb") as file:  # noqa: PTH123
        return file.read()


def checked(answer: tuple[Any, ...]) -> Any:
    """CUDA's bindings return a status, and then the results."""
    status, *results = answer
    if status:
        raise RuntimeError(status.name)
    return results[0] if len(results) == 1 else results


def _compiled(source: str) -> bytes:
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"stallscope.cu", 0, [], []))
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
