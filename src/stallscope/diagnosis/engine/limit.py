"""What bounds a server with nothing to fix."""

from stallscope.causes.base.evidence import LoadEvidence
from stallscope.diagnosis.engine.floor import StepFloor, cpu_bandwidth, gpu_floor
from stallscope.diagnosis.findings import Limit
from stallscope.diagnosis.limit import saturated
from stallscope.run.probe_tables import Setting
from stallscope.signals.footprint import GpuUse
from stallscope.units import counted

# Of the peak, while kernels run.
_BANDWIDTH_BOUND = 0.5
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
    floor = gpu_floor(seen) if seen.run.manifest.decoding_model else _weights_floor(seen)
    estimate = floor.evidence if floor else ""
    if gpu and gpu.utilization and gpu.dram_share is not None:
        dram, tensor = gpu.dram_share / gpu.utilization, (gpu.tensor_share or 0) / gpu.utilization
        evidence += f". They used {dram:.0%} of the memory bandwidth"
        if tensor >= max(dram, _COMPUTE_BOUND):
            return Limit("compute", f"{evidence} and {tensor:.0%} of the tensor cores{estimate}")
        bound = dram >= _BANDWIDTH_BOUND
    else:
        bound = floor is not None and _fills_the_steps(seen, floor.memory_s)
    return Limit("memory-bandwidth" if bound else "gpu", evidence + estimate)


def _fills_the_steps(seen: LoadEvidence, each_s: float) -> bool:
    timeline = seen.timeline
    steps = timeline.progress.steps.per_slice(timeline.edges).sum()
    return bool(each_s * steps / timeline.busy_s.sum() >= _BANDWIDTH_BOUND)


def _weights_floor(seen: LoadEvidence) -> StepFloor | None:
    """Without the model's shape, only where reading every weight is most of a step.

    A step of experts reads far fewer.
    """
    bandwidth = seen.run.manifest.hardware.gpu_bytes_per_s
    weights = seen.probed.steps.settings.get(Setting.WEIGHT_BYTES) if seen.probed else None
    if not (bandwidth and weights):
        return None
    floor_s = weights / bandwidth
    if floor_s > seen.timeline.step_cost.step_s or not _fills_the_steps(seen, floor_s):
        return None
    evidence = (
        f". Reading the {weights / 1e9:.1f} GB of weights at {bandwidth / 1e12:.2f} TB/s takes "
        f"{floor_s * 1000:.1f} ms"
    )
    return StepFloor(floor_s, evidence)
