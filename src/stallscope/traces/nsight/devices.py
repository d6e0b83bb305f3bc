"""The GPUs that an export of Nsight Systems describes."""

from stallscope.run.trace_tables import TracedDevice
from stallscope.traces.naming import device_name
from stallscope.traces.nsight.database import Database

_GPUS = "TARGET_INFO_GPU"
_SEEN_BY_CUDA = "TARGET_INFO_CUDA_DEVICE"
_FIGURES = ("id", "computeMajor", "computeMinor", "smCount", "totalMemory", "memoryBandwidth")


class Devices:
    def __init__(self, database: Database) -> None:
        figures = [database.number(_GPUS, column, 0) for column in _FIGURES]
        gpus = database.rows(_GPUS, [*figures, database.first_of(_GPUS, "name")])
        self._gpus = {gpu[0]: gpu[1:] for gpu in gpus}
        ids = [database.number(_SEEN_BY_CUDA, column, -1) for column in ("pid", "cudaId", "gpuId")]
        # `CUDA_VISIBLE_DEVICES` gives each process its own numbers.
        self._gpu_ids = {(pid, index): gpu for pid, index, gpu in database.rows(_SEEN_BY_CUDA, ids)}

    def describe(self, system_pid: int, index: int) -> TracedDevice:
        gpu = self._gpus.get(self._gpu_ids.get((system_pid, index), index))
        if gpu is None:
            return TracedDevice(index)
        major, minor, multiprocessors, memory_bytes, bytes_per_s, name = gpu
        return TracedDevice(
            index,
            device_name(str(name or "")),
            f"{major}.{minor}" if major else "",
            multiprocessors or None,
            memory_bytes or None,
            float(bytes_per_s) or None,
        )
