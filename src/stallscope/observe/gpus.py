"""NVML readings of the GPUs that the server uses."""

from collections.abc import Callable
from typing import Any

import pynvml

from stallscope.observe.tree import ProcessTree
from stallscope.run.clock import now_ns
from stallscope.run.manifest import MissingSignal
from stallscope.run.tables import UNKNOWN, Emit, Gpu

GPU_SIGNAL = "GPU"


class Gpus:
    def __init__(self, handles: dict[int, Any]) -> None:
        self.names = tuple(str(pynvml.nvmlDeviceGetName(handle)) for handle in handles.values())
        self.handles = handles
        self.bytes_per_s = _peak_bandwidth(next(iter(handles.values())))
        self._samples = 0
        self._slow: dict[int, tuple[int, ...]] = {}
        self._limits = {index: _limits(handle) for index, handle in handles.items()}

    def uuids(self) -> dict[str, int]:
        return {str(pynvml.nvmlDeviceGetUUID(h)): index for index, h in self.handles.items()}

    def sample(self, emit: Emit) -> None:
        for index, handle in self.handles.items():
            if self._samples % 5 == 0:
                self._slow[index] = _slow_readings(handle)
            try:
                rates = pynvml.nvmlDeviceGetUtilizationRates(handle)
                busy, memory_busy = rates.gpu, rates.memory
            except pynvml.NVMLError:
                busy = memory_busy = UNKNOWN
            emit(Gpu(now_ns(), index, busy, memory_busy, *self._slow[index], *self._limits[index]))
        self._samples += 1


def nvml_handles() -> dict[int, Any]:
    """Of every GPU, by index. Raises NVMLError."""
    pynvml.nvmlInit()
    return {i: pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())}


def local_gpus() -> Gpus | None:
    try:
        return Gpus(handles) if (handles := nvml_handles()) else None
    except pynvml.NVMLError:
        return None


def open_gpus(tree: ProcessTree) -> Gpus | MissingSignal:
    try:
        if used := _used_by(tree, nvml_handles()):
            return Gpus(used)
        reason = "the server uses none"
    except pynvml.NVMLError:
        reason = "NVML does not know the server's device" if tree.devices else "none found"
    return MissingSignal(GPU_SIGNAL, reason, "only NVIDIA GPUs are read, through the driver's NVML")


def _used_by(tree: ProcessTree, handles: dict[int, Any]) -> dict[int, Any]:
    by_pid = {
        index: handle
        for index, handle in handles.items()
        if tree.members.keys()
        & {p.pid for p in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
    }
    # In a container NVML reports the host's process ids; the open device files still tell.
    return by_pid or {
        index: handle
        for index, handle in handles.items()
        if f"/dev/nvidia{pynvml.nvmlDeviceGetMinorNumber(handle)}" in tree.devices
    }


def _peak_bandwidth(handle: Any) -> float | None:
    """Memory moves data on both edges of its clock."""
    mhz = nvml_value(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_MEM)
    bits = nvml_value(pynvml.nvmlDeviceGetMemoryBusWidth, handle)
    return 2 * mhz * 1e6 * bits / 8 if min(mhz, bits) > 0 else None


def _limits(handle: Any) -> tuple[int, ...]:
    return (
        nvml_value(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM),
        nvml_value(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle),
        nvml_value(pynvml.nvmlDeviceGetPowerManagementDefaultLimit, handle),
    )


def _slow_readings(handle: Any) -> tuple[int, ...]:
    return (
        nvml_value(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used),
        nvml_value(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
        nvml_value(pynvml.nvmlDeviceGetPowerUsage, handle),
        nvml_value(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle),
    )


def nvml_value(query: Callable[..., int], *arguments: object) -> int:
    try:
        return int(query(*arguments))
    except pynvml.NVMLError:
        return UNKNOWN
