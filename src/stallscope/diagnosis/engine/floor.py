"""How far a run's decode step is from the least that its model allows."""

from dataclasses import dataclass

from stallscope.causes.base.evidence import LoadEvidence
from stallscope.diagnosis.findings import FloorDistance
from stallscope.floors.cost import Cost, Step, distinct_experts, step_cost
from stallscope.floors.results import Peaks, PeakSource, Roofline, build_roofline
from stallscope.run.model import ModelShape
from stallscope.run.probe_tables import Setting
from stallscope.timeline.costs.expected import gpu_rates, usual_step

# Of the peak, while kernels run.
BANDWIDTH_BOUND = 0.5


@dataclass(frozen=True)
class StepFloor:
    """`memory_s` is what a step surely spends on memory, however its tokens are routed."""

    memory_s: float
    evidence: str


def floor_distance(seen: LoadEvidence) -> FloorDistance | None:
    """None where the step beats its floor, which proves an assumption wrong."""
    decode, step_s = seen.account.phases[0], seen.timeline.step_cost.step_s
    if decode.expected:
        step_s, floor_s = decode.seconds, decode.expected.floor_s
    elif roofline := gpu_roofline(seen):
        floor_s = roofline.floor_ms / 1000
    elif not seen.run.manifest.decoding_model and (weights := weights_floor(seen)):
        floor_s = weights.memory_s
    else:
        return None
    return FloorDistance(1000 * step_s, 1000 * floor_s) if 0 < floor_s <= step_s else None


def gpu_roofline(seen: LoadEvidence) -> Roofline | None:
    """Of the usual decode step. None where the step beats it, which proves an assumption wrong."""
    manifest = seen.run.manifest
    model, hardware = manifest.decoding_model, manifest.hardware
    if not (model and (rates := gpu_rates(seen.run, model))):
        return None
    source: PeakSource = "nvml" if hardware.gpu_bytes_per_s else "table"
    tflops = rates.flops_per_s and rates.flops_per_s / 1e12
    peaks = Peaks(hardware.gpus[0], rates.bytes_per_s / 1e9, source, tflops)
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


def fills_the_steps(seen: LoadEvidence, each_s: float) -> bool:
    timeline = seen.timeline
    steps = timeline.progress.steps.per_slice(timeline.edges).sum()
    return bool(each_s * steps / timeline.busy_s.sum() >= BANDWIDTH_BOUND)


def weights_floor(seen: LoadEvidence) -> StepFloor | None:
    """Without the model's shape, only where reading every weight is most of a step.

    A step of experts reads far fewer.
    """
    bandwidth = seen.run.manifest.hardware.gpu_bytes_per_s
    weights = seen.probed.steps.settings.get(Setting.WEIGHT_BYTES) if seen.probed else None
    if not (bandwidth and weights):
        return None
    floor_s = weights / bandwidth
    if floor_s > seen.timeline.step_cost.step_s or not fills_the_steps(seen, floor_s):
        return None
    evidence = (
        f". Reading the {weights / 1e9:.1f} GB of weights at {bandwidth / 1e12:.2f} TB/s takes "
        f"{floor_s * 1000:.1f} ms"
    )
    return StepFloor(floor_s, evidence)


def cpu_bandwidth(seen: LoadEvidence) -> str:
    if not (model := seen.run.manifest.decoding_model):
        return ""
    step = _usual_step(seen)
    cost = step_cost(model, step)
    gbs = cost.traffic.total / seen.timeline.step_cost.step_s / 1e9
    read = _bytes_read(model, step, cost)
    return f". Estimated from the model's shape: {read}, which is {gbs:.1f} GB/s"


def _usual_step(seen: LoadEvidence) -> Step:
    return usual_step(seen.run, seen.timeline, seen.timeline.step_cost.batch)


def _bytes_read(model: ModelShape, step: Step, cost: Cost) -> str:
    text = f"a step reads {cost.traffic.total / 1e9:.2f} GB of weights and cache"
    if experts := model.experts:
        text += f" ({distinct_experts(experts, step.tokens):.0f} of {experts.count} experts a layer"
        text += " if routing is even)" if step.tokens > 1 else ")"
    return text
