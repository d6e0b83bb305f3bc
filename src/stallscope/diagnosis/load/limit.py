"""What bounds a server with nothing to fix."""

from stallscope.causes.suspect import Case
from stallscope.diagnosis.findings import Limit
from stallscope.diagnosis.load.floor import StepFloor, cpu_reading, gpu_floor
from stallscope.run.probe_tables import Setting
from stallscope.signals.footprint import GpuUse

_SATURATED = 0.7
# Of the peak, while kernels run.
_BANDWIDTH_BOUND = 0.5
_COMPUTE_BOUND = 0.4


def find_limit(case: Case, gpu: GpuUse | None) -> Limit | None:
    host, cost = case.timeline.host, case.timeline.step_cost
    if host is None or not cost.step_s:
        return None
    busy_s = case.timeline.busy_s.sum()
    on_cpu = host.run_s.sum() / busy_s
    step = f"a step of {cost.batch:.0f} stream(s) takes {cost.step_s * 1000:.1f} ms"
    if host.gpu_busy_s is not None:
        on_gpu = host.gpu_busy_s.sum() / busy_s
        if case.gpu_neighbours.busiest:
            return None
        if on_gpu >= _SATURATED:
            return _on_gpu(case, gpu, f"kernels ran {on_gpu:.0%} of the busy time, and {step}")
        if on_cpu >= _SATURATED:
            evidence = (
                f"the engine's thread ran {on_cpu:.0%} of the busy time, kernels only {on_gpu:.0%}"
            )
            floor = gpu_floor(case)
            return Limit("host-work", f"{evidence}, and {step}{floor.evidence if floor else ''}")
    elif on_cpu >= _SATURATED and not host.uses_accelerator:
        evidence = f"the engine computed {on_cpu:.0%} of the busy time, and {step}"
        return Limit("cpu", evidence + cpu_reading(case))
    return None


def _on_gpu(case: Case, gpu: GpuUse | None, evidence: str) -> Limit:
    floor = gpu_floor(case) if case.run.manifest.model else _weights_floor(case)
    estimate = floor.evidence if floor else ""
    if gpu and gpu.utilization and gpu.dram_share is not None:
        dram, tensor = gpu.dram_share / gpu.utilization, (gpu.tensor_share or 0) / gpu.utilization
        evidence += f". They used {dram:.0%} of the memory bandwidth"
        if tensor >= max(dram, _COMPUTE_BOUND):
            return Limit("compute", f"{evidence} and {tensor:.0%} of the tensor cores{estimate}")
        bound = dram >= _BANDWIDTH_BOUND
    else:
        bound = floor is not None and _fills_the_steps(case, floor.reading_s)
    return Limit("memory-bandwidth" if bound else "gpu", evidence + estimate)


def _fills_the_steps(case: Case, each_s: float) -> bool:
    timeline = case.timeline
    steps = timeline.progress.steps.per_slice(timeline.edges).sum()
    return bool(each_s * steps / timeline.busy_s.sum() >= _BANDWIDTH_BOUND)


def _weights_floor(case: Case) -> StepFloor | None:
    """Without the model's shape, only where reading every weight is most of a step.

    A step of experts reads far fewer.
    """
    bandwidth = case.run.manifest.hardware.gpu_bytes_per_s
    weights = case.inside.steps.settings.get(Setting.WEIGHT_BYTES) if case.inside else None
    if not (bandwidth and weights):
        return None
    floor_s = weights / bandwidth
    if floor_s > case.timeline.step_cost.step_s or not _fills_the_steps(case, floor_s):
        return None
    evidence = (
        f". Reading the {weights / 1e9:.1f} GB of weights at {bandwidth / 1e12:.2f} TB/s takes "
        f"{floor_s * 1000:.1f} ms"
    )
    return StepFloor(floor_s, evidence)
