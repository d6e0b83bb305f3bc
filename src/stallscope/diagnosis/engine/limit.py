"""What bounds a server with nothing to fix."""

from stallscope.causes.base.evidence import LoadEvidence
from stallscope.diagnosis.engine.floor import (
    BANDWIDTH_BOUND,
    cpu_bandwidth,
    fills_the_steps,
    gpu_floor,
    weights_floor,
)
from stallscope.diagnosis.findings import Limit
from stallscope.diagnosis.limit import saturated
from stallscope.signals.footprint import GpuUse
from stallscope.units import counted

# Of the peak, while kernels run.
_COMPUTE_BOUND = 0.4


def find_limit(seen: LoadEvidence, gpu: GpuUse | None) -> Limit | None:
    host, cost = seen.timeline.host, seen.timeline.step_cost
    if host is None or not cost.step_s:
        return None
    busy_s = seen.timeline.busy_s.sum()
    on_gpu = None if host.gpu_busy_s is None else host.gpu_busy_s.sum() / busy_s
    limit = saturated(host.run_s.sum() / busy_s, on_gpu, accelerated=host.uses_accelerator)
    if not limit or (on_gpu is not None and seen.gpu_neighbours.busiest):
        return None
    step = f"a step of {counted(cost.batch, 'stream')} takes {cost.step_s * 1000:.1f} ms"
    evidence = f"{limit.evidence}, and {step}"
    if limit.kind == "gpu":
        return _on_gpu(seen, gpu, evidence)
    if on_gpu is None:
        return Limit(limit.kind, evidence + cpu_bandwidth(seen))
    return Limit(limit.kind, evidence + (floor.evidence if (floor := gpu_floor(seen)) else ""))


def _on_gpu(seen: LoadEvidence, gpu: GpuUse | None, evidence: str) -> Limit:
    floor = gpu_floor(seen) if seen.run.manifest.decoding_model else weights_floor(seen)
    estimate = floor.evidence if floor else ""
    if gpu and gpu.utilization and gpu.dram_share is not None:
        dram, tensor = gpu.dram_share / gpu.utilization, (gpu.tensor_share or 0) / gpu.utilization
        evidence += f". They used {dram:.0%} of the memory bandwidth"
        if tensor >= max(dram, _COMPUTE_BOUND):
            return Limit("compute", f"{evidence} and {tensor:.0%} of the tensor cores{estimate}")
        bound = dram >= BANDWIDTH_BOUND
    else:
        bound = floor is not None and fills_the_steps(seen, floor.memory_s)
    return Limit("memory-bandwidth" if bound else "gpu", evidence + estimate)
