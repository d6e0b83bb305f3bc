"""How far a run's decode step is from the least that its model allows."""

from dataclasses import dataclass

import numpy as np

from stallscope.causes.base.evidence import LoadEvidence
from stallscope.floors.cost import Cost, Step, distinct_experts, step_cost
from stallscope.floors.devices import find_device
from stallscope.floors.results import Peaks, PeakSource, Roofline, build_roofline
from stallscope.run.model import ModelShape


@dataclass(frozen=True)
class StepFloor:
    """`memory_s` is what a step surely spends on memory, however its tokens are routed."""

    memory_s: float
    evidence: str


def gpu_roofline(seen: LoadEvidence) -> Roofline | None:
    """Of the usual decode step. None where the step beats it, which proves an assumption wrong."""
    manifest = seen.run.manifest
    model, hardware = manifest.model, manifest.hardware
    device = find_device(hardware.gpus[0]) if hardware.gpus else None
    bandwidth = hardware.gpu_bytes_per_s or (device and device.bytes_per_s)
    # Other counts mean replicas or stages, between which the batch is dealt in some way.
    if not (model and bandwidth and len(hardware.gpus) == manifest.server.tensor_parallel):
        return None
    flops = device.flops_for(model) if device else None
    source: PeakSource = "nvml" if hardware.gpu_bytes_per_s else "table"
    peaks = Peaks(hardware.gpus[0], bandwidth / 1e9, source, flops and flops / 1e12)
    step = _usual_step(seen)
    if not step_cost(model, step).traffic.total:
        return None
    found = build_roofline(manifest.workload.model, model, step, peaks)
    return found if found.floor_ms <= 1000 * seen.timeline.step_cost.step_s else None


def gpu_floor(seen: LoadEvidence) -> StepFloor | None:
    if not ((model := seen.run.manifest.model) and (floor := gpu_roofline(seen))):
        return None
    cost, bandwidth = step_cost(model, floor.step), floor.peaks.bandwidth_gbs * 1e9
    each = f" on each of {cost.devices_at_once} GPUs" * (cost.devices_at_once > 1)
    work = f"{_bytes_read(model, floor.step, cost)}, at {bandwidth / 1e12:.2f} TB/s{each}"
    if floor.bound == "compute":
        work = f"a step does {cost.operations.total / 1e12:.2f} TFLOP"
    distance = 1000 * seen.timeline.step_cost.step_s / floor.floor_ms
    evidence = (
        f". Estimated from the model's shape, not from counters: {work}, so the floor is "
        f"{floor.floor_ms:.2f} ms and the step {distance:.1f}x that"
    )
    # If all tokens select the same experts, the weights that are read are those of one token.
    surely_bytes = cost.traffic.kv + cost.traffic.state + step_cost(model, Step()).traffic.weights
    memory_s = surely_bytes / cost.devices_at_once / bandwidth
    return StepFloor(0.0 if floor.bound == "compute" else memory_s, evidence)


def cpu_bandwidth(seen: LoadEvidence) -> str:
    """A rate and no floor: measuring the host's memory would disturb the server."""
    if not (model := seen.run.manifest.model):
        return ""
    step = _usual_step(seen)
    cost = step_cost(model, step)
    gbs = cost.traffic.total / seen.timeline.step_cost.step_s / 1e9
    return (
        f". Estimated from the model's shape: {_bytes_read(model, step, cost)}, which is {gbs:.1f} "
        "GB/s. `stallscope roofline MODEL --device cpu` measures what the memory allows"
    )


def _usual_step(seen: LoadEvidence) -> Step:
    requests = seen.timeline.requests
    decoded = np.nan_to_num(requests.tokens)
    # A prompt of unknown length counts as empty, which can only lower the floor.
    contexts = np.nan_to_num(requests.prompt_tokens) + decoded / np.maximum(requests.choices, 1) / 2
    return Step(
        sequences=seen.timeline.step_cost.batch,
        context_tokens=float(contexts @ decoded / max(decoded.sum(), 1)),
        tensor_parallel=seen.run.manifest.server.tensor_parallel,
    )


def _bytes_read(model: ModelShape, step: Step, cost: Cost) -> str:
    text = f"a step reads {cost.traffic.total / 1e9:.2f} GB of weights and cache"
    if experts := model.experts:
        text += f" ({distinct_experts(experts, step.tokens):.0f} of {experts.count} experts a layer"
        text += " if routing is even)" if step.tokens > 1 else ")"
    return text
