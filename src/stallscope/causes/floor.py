"""How far a run's decode step is from the least that its model allows."""

from dataclasses import dataclass

import numpy as np

from stallscope.analysis.devices import find_device
from stallscope.analysis.roofline import Cost, Step, distinct_experts, step_cost, step_floor
from stallscope.causes.suspect import Case
from stallscope.run.model import ModelShape


@dataclass(frozen=True)
class StepFloor:
    """`reading_s` is what a step surely spends on memory, however its tokens are routed."""

    reading_s: float
    evidence: str


def gpu_floor(case: Case) -> StepFloor | None:
    """None where the step beats it, which proves an assumption wrong."""
    manifest, step_s = case.run.manifest, case.timeline.step_cost.step_s
    model, hardware = manifest.model, manifest.hardware
    device = find_device(hardware.gpus[0]) if hardware.gpus else None
    bandwidth = hardware.gpu_bytes_per_s or (device and device.bytes_per_s)
    if not (model and bandwidth):
        return None
    # Other counts mean replicas or stages, between which the batch is dealt in some way.
    if len(hardware.gpus) != manifest.server.tensor_parallel:
        return None
    step = _usual_step(case)
    cost = step_cost(model, step)
    floor = step_floor(cost, bandwidth, device.flops_at(model.compute_bits) if device else None)
    if not 0 < floor.seconds <= step_s:
        return None
    each = f" on each of {cost.devices_at_once} GPUs" * (cost.devices_at_once > 1)
    work = f"{_reading(model, step, cost)}, at {bandwidth / 1e12:.2f} TB/s{each}"
    if floor.bound == "compute":
        work = f"a step does {cost.operations.total / 1e12:.2f} TFLOP"
    evidence = (
        f". Estimated from the model's shape, not from counters: {work}, so the floor is "
        f"{floor.seconds * 1000:.2f} ms and the step {step_s / floor.seconds:.1f}x that"
    )
    surely_bytes = cost.traffic.total - _avoidable_bytes(model, cost)
    reading_s = surely_bytes / cost.devices_at_once / bandwidth
    return StepFloor(0.0 if floor.bound == "compute" else reading_s, evidence)


def cpu_reading(case: Case) -> str:
    """A rate and no floor: measuring the host's memory would disturb the server."""
    if not (model := case.run.manifest.model):
        return ""
    step = _usual_step(case)
    cost = step_cost(model, step)
    gbs = cost.traffic.total / case.timeline.step_cost.step_s / 1e9
    return (
        f". Estimated from the model's shape: {_reading(model, step, cost)}, which is {gbs:.1f} "
        "GB/s. `stallscope roofline MODEL --device cpu` measures what the memory allows"
    )


def _usual_step(case: Case) -> Step:
    requests = case.timeline.requests
    decoded = np.nan_to_num(requests.tokens)
    # A prompt of unknown length counts as empty, which can only lower the floor.
    contexts = np.nan_to_num(requests.prompt_tokens) + decoded / np.maximum(requests.choices, 1) / 2
    return Step(
        sequences=case.timeline.step_cost.batch,
        context_tokens=float(contexts @ decoded / max(decoded.sum(), 1)),
        tensor_parallel=case.run.manifest.server.tensor_parallel,
    )


def _reading(model: ModelShape, step: Step, cost: Cost) -> str:
    text = f"a step reads {cost.traffic.total / 1e9:.2f} GB of weights and cache"
    if experts := model.experts:
        text += f" ({distinct_experts(experts, step.tokens):.0f} of {experts.count} experts a layer"
        text += " if routing is even)" if step.tokens > 1 else ")"
    return text


def _avoidable_bytes(model: ModelShape, cost: Cost) -> int:
    """What is not read if all tokens select the same experts."""
    return cost.traffic.weights - step_cost(model, Step()).traffic.weights
