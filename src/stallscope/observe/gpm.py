"""NVML's GPM counters: how busy the SMs are. `utilization.gpu` only says that a kernel ran."""

import math
from contextlib import suppress
from typing import Any

import pynvml

from stallscope.run.clock import now_ns
from stallscope.run.manifest import MissingSignal
from stallscope.run.tables import UNKNOWN, Emit, GpuCounters

COUNTERS_SIGNAL = "GPU counters"

# Each with the factor to a share, or to bytes a second.
_METRICS = (
    ("NVML_GPM_METRIC_SM_UTIL", 0.01),
    ("NVML_GPM_METRIC_ANY_TENSOR_UTIL", 0.01),
    ("NVML_GPM_METRIC_DRAM_BW_UTIL", 0.01),
    ("NVML_GPM_METRIC_PCIE_TX_PER_SEC", 2**20),
    ("NVML_GPM_METRIC_PCIE_RX_PER_SEC", 2**20),
)


class Counters:
    def __init__(self, handles: dict[int, Any]) -> None:
        self._handles = handles
        self._samples = {i: [pynvml.nvmlGpmSampleAlloc() for _ in range(2)] for i in handles}
        self._started: set[int] = set()

    def sample(self, emit: Emit) -> None:
        for index, handle in self._handles.items():
            older, newer = self._samples[index]
            try:
                pynvml.nvmlGpmSampleGet(handle, newer)
                values = _between(older, newer) if index in self._started else [UNKNOWN] * 5
            except pynvml.NVMLError:
                continue
            emit(GpuCounters(now_ns(), index, "gpm", *values))
            self._started.add(index)
            self._samples[index].reverse()


def open_counters(handles: dict[int, Any]) -> Counters | MissingSignal:
    with suppress(pynvml.NVMLError, AttributeError):
        if all(pynvml.nvmlGpmQueryDeviceSupport(h).isSupportedDevice for h in handles.values()):
            return Counters(handles)
    return MissingSignal(
        COUNTERS_SIGNAL, "NVML has GPM from Hopper on", "name an exporter with --dcgm"
    )


def _between(older: Any, newer: Any) -> list[float]:
    query = pynvml.c_nvmlGpmMetricsGet_t()
    query.version, query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(_METRICS)
    query.sample1, query.sample2 = older, newer
    for slot, (name, _) in enumerate(_METRICS):
        query.metrics[slot].metricId = getattr(pynvml, name)
    pynvml.nvmlGpmMetricsGet(query)
    return [
        metric.value * factor if metric.nvmlReturn == 0 and math.isfinite(metric.value) else UNKNOWN
        for metric, (_, factor) in zip(query.metrics, _METRICS, strict=False)
    ]
