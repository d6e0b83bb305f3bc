"""A vLLM worker's GPU memory and pinned host memory, phase by phase."""

import gc
import importlib
import sys
from collections.abc import Iterator
from time import monotonic_ns
from typing import Any

from stallscope.probe.collector import Collector, Hook
from stallscope.probe.vllm import variants
from stallscope.run.probe_tables import EngineSetting, Memory, MemoryPhase, ProbeRow, Setting
from stallscope.run.tables import UNKNOWN


class MemoryUse(Collector):
    """While serving, a peak counts as prefill's if any prefill ran since the last sample."""

    name = "GPU memory"

    def __init__(self, worker: Any) -> None:
        super().__init__()
        self.prefilled = False
        self._worker = worker
        self._highest: dict[str, Memory] = {}
        self._kv_bytes = self._allocations = 0
        self._pinned_bytes = UNKNOWN

    def attach(self) -> None:
        optional = {m: p for m, p in variants.OPTIONAL_START_UP.items() if hasattr(self._worker, m)}
        for method, phase in (variants.START_UP | optional).items():
            if phase not in self._highest:
                self.hook(self._worker, method, lambda run, phase=phase: self._after(run, phase))  # type: ignore[misc]

    def drain(self) -> Iterator[ProbeRow]:
        yield from self.take()
        # Until the cache has its size, vLLM needs the allocator's peak for itself.
        last = MemoryPhase.KV_EXTENDED if self._extensible_cache() else MemoryPhase.GRAPH_CAPTURE
        if last not in self._highest:
            return
        prefilled, self.prefilled = self.prefilled, False
        phase = MemoryPhase.PREFILL if prefilled else MemoryPhase.DECODE
        allocations, stats = self._allocations, self._take_stats()
        known = self._highest.get(phase)
        if self._allocations > allocations and not (
            known and stats[1] <= known.reserved_bytes and stats[2] <= known.peak_bytes
        ):
            yield self._describe(phase, stats)

    def snapshot(self) -> Iterator[ProbeRow]:
        yield from list(self._highest.values())
        if self._highest:
            weights = self._worker.model_runner.model_memory_usage
            yield EngineSetting(self.pid, Setting.WEIGHT_BYTES, int(weights))

    def _after(self, original: Hook, phase: MemoryPhase) -> Hook:
        def measured(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with self.guarded():
                if self._worker.device.type != "cuda":
                    return result
                if phase is MemoryPhase.KV_CACHE:
                    # Layers may be views of one packed tensor, each with the whole size.
                    every = args[0].kv_cache_tensors
                    tensors = [t for t in every if not getattr(t, variants.ON_HOST, False)]
                    packed = [t.size for t in tensors if getattr(t, variants.PACKED, 0)]
                    self._kv_bytes = sum(t.size for t in tensors) - sum(packed[1:])
                # After the warm-up vLLM freezes the heap, and its tensors can no longer be found.
                if phase in (MemoryPhase.LOAD, MemoryPhase.KV_CACHE):
                    self._pinned_bytes = _pinned_tensor_bytes()
                self.buffer.append(self._describe(phase, self._take_stats()))
                self._pinned_bytes = UNKNOWN
            return result

        return measured

    def _take_stats(self) -> tuple[int, int, int]:
        cuda, device = sys.modules["torch"].cuda, self._worker.device
        stats = cuda.memory_stats_as_nested_dict(device)
        cuda.reset_peak_memory_stats(device)
        self._allocations = stats["allocation"]["all"]["allocated"]
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        mapped = 0
        if cache := self._extensible_cache():
            # Its tensors' sizes are only address space, and the allocator knows nothing of it.
            mapped = self._kv_bytes = int(cache.physical_bytes)
        return (
            allocated["current"] + mapped,
            reserved["current"] + mapped,
            allocated["peak"] + mapped,
        )

    def _extensible_cache(self) -> Any:
        return getattr(getattr(self._worker, "model_runner", None), variants.EXTENSIBLE_CACHE, None)

    def _describe(self, phase: MemoryPhase, stats: tuple[int, int, int]) -> Memory:
        cuda, held_bytes = sys.modules["torch"].cuda, self._held_bytes()
        self._highest[phase] = row = Memory(
            self.pid,
            self._worker.rank,
            phase,
            monotonic_ns(),
            *stats,
            kv_bytes=self._kv_bytes,
            outside_bytes=held_bytes - stats[1] if held_bytes >= stats[1] else UNKNOWN,
            pinned_requested_bytes=self._pinned_bytes,
            pinned_taken_bytes=cuda.host_memory_stats().get("allocated_bytes.current", UNKNOWN),
        )
        return row

    def _held_bytes(self) -> int:
        """In a container NVML gives the host's ids, but a GPU's only process is still this one."""
        nvml = importlib.import_module("vllm.third_party.pynvml")
        uuid = sys.modules["torch"].cuda.get_device_properties(self._worker.device).uuid
        try:
            nvml.nvmlInit()
            handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            processes = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        except nvml.NVMLError:
            return UNKNOWN
        ours = [process for process in processes if process.pid == self.pid] or processes
        return int(ours[0].usedGpuMemory or UNKNOWN) if len(ours) == 1 else UNKNOWN


def _pinned_tensor_bytes() -> int:
    """What was asked for. PyTorch's pinned allocator counts only what it rounded that up to."""
    torch = sys.modules["torch"]
    kinds = torch.Tensor, torch.nn.Parameter
    plain = (found for found in gc.get_objects() if type(found) in kinds)
    pinned = (t.untyped_storage() for t in plain if t.is_cpu and t.is_pinned())
    return sum({storage.data_ptr(): storage.nbytes() for storage in pinned}.values())
