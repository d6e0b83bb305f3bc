"""How the server's GPUs are connected. An idle link downclocks, so it is read under load."""

from typing import Any

import pynvml

from stallscope.observe.gpus import nvml_value
from stallscope.run.clock import now_ns
from stallscope.run.tables import UNKNOWN, Emit, GpuLink

# As `nvidia-smi topo -m` spells them.
_PATHS = {0: "X", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}


class GpuLinks:
    def __init__(self, handles: dict[int, Any]) -> None:
        self._handles = handles
        self._fixed = {
            index: (
                nvml_value(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle),
                nvml_value(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle),
                _numa_node(handle),
                " ".join(f"{n}:{_path(handle, peer)}" for n, peer in handles.items() if n != index),
            )
            for index, handle in handles.items()
        }

    def sample(self, emit: Emit) -> None:
        for index, handle in self._handles.items():
            generation = nvml_value(pynvml.nvmlDeviceGetCurrPcieLinkGeneration, handle)
            width = nvml_value(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle)
            emit(GpuLink(now_ns(), index, generation, width, *self._fixed[index]))


def _numa_node(handle: Any) -> int:
    scope = pynvml.NVML_AFFINITY_SCOPE_NODE
    mask = nvml_value(lambda: pynvml.nvmlDeviceGetMemoryAffinity(handle, 1, scope)[0])
    return mask.bit_length() - 1 if mask > 0 and mask.bit_count() == 1 else UNKNOWN


def _path(handle: Any, peer: Any) -> str:
    nvlink = nvml_value(
        pynvml.nvmlDeviceGetP2PStatus, handle, peer, pynvml.NVML_P2P_CAPS_INDEX_NVLINK
    )
    if nvlink == pynvml.NVML_P2P_STATUS_OK:
        return "NV"
    return _PATHS.get(nvml_value(pynvml.nvmlDeviceGetTopologyCommonAncestor, handle, peer), "?")
