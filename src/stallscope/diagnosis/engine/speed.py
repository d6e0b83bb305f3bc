"""Whether an engine's own work takes what it should, by the floors of its decode and prefill."""

import numpy as np

from stallscope.causes.base.candidate import NOTICEABLE_SHARE
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.diagnosis.verdict import Assessment, Speed
from stallscope.floors.cost import Step, step_cost, step_floor
from stallscope.floors.results import Roofline
from stallscope.signals.requests import prompt_sizes
from stallscope.timeline.state import State
from stallscope.units import duration

# A healthy 8B model's step takes 1.3 to 1.7 times its floor on an H100 or H200.
_NORMAL_DECODE, _SLOW_DECODE = 2.0, 3.0
# A healthy 0.5B model's step is its host's work instead: 1.4 to 3.8 ms at up to 8 streams.
_MOST_HOST_STEP_S, _MOST_HOST_SEQUENCE_S = 0.005, 50e-6
# Over the floor of its operations. A prompt also takes a step of its own, without a full graph.
_NORMAL_PREFILL, _HOST_PREFILL_S = 2.5, 0.03
_SLOW_PREFILL = 2.0
_PROMPT_QUANTILES = np.linspace(0.005, 0.995, 100)


def check_speed(seen: LoadEvidence, floor: Roofline | None) -> Speed:
    if not floor:
        return Speed(Assessment.UNKNOWN, _why_no_floor(seen))
    step_s, floor_s = seen.timeline.step_cost.step_s, floor.floor_ms / 1000
    decode = f"a decode step takes {duration(step_s)}, {step_s / floor_s:.1f}x its floor"
    host_s = _MOST_HOST_STEP_S + _MOST_HOST_SEQUENCE_S * floor.step.sequences
    if step_s > _SLOW_DECODE * floor_s + host_s:
        return Speed(Assessment.SLOW, f"{decode} of {duration(floor_s)}")
    if prefill := _check_prefill(seen, floor):
        return prefill
    if step_s > _NORMAL_DECODE * floor_s:
        return Speed(Assessment.UNKNOWN, f"{decode}, which the host's own work may account for")
    return Speed(Assessment.HEALTHY, decode)


def _check_prefill(seen: LoadEvidence, floor: Roofline) -> Speed | None:
    """None if it is normal, or too short to matter."""
    timeline, model, peaks = seen.timeline, seen.run.manifest.model, floor.peaks
    assert model
    tokens = prompt_sizes(timeline.requests) - np.nan_to_num(timeline.requests.cached_tokens)
    split = floor.step.tensor_parallel
    floors = [
        step_floor(
            step_cost(model, Step(sequences=0, prefill_tokens=size, tensor_parallel=split)),
            peaks.bandwidth_gbs * 1e9,
            peaks.tflops and peaks.tflops * 1e12,
        )
        for size in np.quantile(tokens.clip(min=1), _PROMPT_QUANTILES).tolist()
    ]
    floor_s = float(np.mean([one.seconds for one in floors]))
    normal_s = _NORMAL_PREFILL * floor_s + _HOST_PREFILL_S
    prefill_s = timeline.seconds[State.PREFILL] + timeline.seconds[State.LONG_PREFILL]
    each_s = float(prefill_s.sum()) / len(tokens)
    if (each_s - normal_s) * len(tokens) < NOTICEABLE_SHARE * timeline.busy_s.sum():
        return None
    if not peaks.tflops:
        return Speed(Assessment.UNKNOWN, "prefill matters here, and the GPU's peak is not known")
    reason = f"a prefill takes {duration(each_s)}, {each_s / floor_s:.1f}x its floor"
    slow = each_s > _SLOW_PREFILL * normal_s
    return Speed(Assessment.SLOW if slow else Assessment.UNKNOWN, reason)


def _why_no_floor(seen: LoadEvidence) -> str:
    if not (host := seen.timeline.host):
        return "the engine's host was not seen"
    if not host.uses_accelerator:
        return "a step on a CPU has no floor to compare it with"
    return "the floor of this model's step on this device is not known"
