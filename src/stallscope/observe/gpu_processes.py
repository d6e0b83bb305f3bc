"""Who holds memory on the server's GPUs, and who runs kernels there."""

from collections import defaultdict
from statistics import mean
from typing import Any

import pynvml

from stallscope.observe import files
from stallscope.observe.tree import ProcessTree
from stallscope.run.clock import now_ns
from stallscope.run.tables import UNKNOWN, Emit, GpuProcess


class GpuProcesses:
    def __init__(self, handles: dict[int, Any], tree: ProcessTree) -> None:
        self._handles, self._tree = handles, tree
        self._seen_us = dict.fromkeys(handles, 0)

    def sample(self, emit: Emit) -> None:
        for index, handle in self._handles.items():
            try:
                processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            except pynvml.NVMLError:
                continue
            busy, time_ns = self._busy_percent(index, handle), now_ns()
            # In a container NVML gives the host's pids, which mean nothing in our namespace.
            our_ids = any(process.pid in self._tree.members for process in processes)
            for process in processes:
                pid = process.pid
                emit(
                    GpuProcess(
                        time_ns,
                        index,
                        pid,
                        name=files.process_name(pid) if our_ids else "",
                        in_server=pid in self._tree.members,
                        memory_bytes=process.usedGpuMemory or UNKNOWN,
                        busy_percent=busy.get(pid, 0) if busy else UNKNOWN,
                    )
                )

    def _busy_percent(self, index: int, handle: Any) -> dict[int, int]:
        """Empty where the driver has no new sample, or keeps none."""
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(handle, self._seen_us[index])
        except pynvml.NVMLError:
            return {}
        # The first answer reaches back to before the run.
        first = not self._seen_us[index]
        percents = defaultdict(list)
        for sample in samples:
            self._seen_us[index] = max(self._seen_us[index], sample.timeStamp)
            percents[sample.pid].append(min(sample.smUtil, 100))
        return {} if first else {pid: round(mean(values)) for pid, values in percents.items()}
