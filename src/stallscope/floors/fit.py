"""Whether a model and its caches fit a device's memory, and if not, what would."""

import bisect
import math
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from stallscope.floors.cost import Step, step_cost
from stallscope.floors.devices import devices_with
from stallscope.run.model import ModelShape, Weights

# An engine needs the rest for activations, graphs and the driver.
USABLE_SHARE = 0.9
_DEVICES_IN_A_HOST = 8
_MOST_NAMED = 3


class WouldFit(msgspec.Struct, frozen=True):
    """Each is one change that leaves the engine its headroom, or None or empty if there is none.

    `split` is tensor and pipeline parallel.
    """

    split: tuple[int, int] | None
    batch: int | None
    context_tokens: int | None
    weight_bits: int | None
    devices: tuple[str, ...]


class Memory(msgspec.Struct, frozen=True):
    """What the fullest device holds. `fits` is None if its capacity is not known."""

    weight_bytes: int
    cache_bytes: int
    capacity_bytes: int | None
    fits: bool | None
    would_fit: WouldFit | None = None

    @property
    def needed_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes


def memory_for(model: ModelShape, step: Step, capacity_bytes: int | None) -> Memory:
    weights, cache = _weight_bytes(model, step), _cache_bytes(model, step)
    if capacity_bytes is None:
        return Memory(weights, cache, None, None)
    if weights + cache <= capacity_bytes:
        return Memory(weights, cache, capacity_bytes, True)
    others = _would_fit(model, step, USABLE_SHARE * capacity_bytes)
    return Memory(weights, cache, capacity_bytes, False, others)


def _weight_bytes(model: ModelShape, step: Step, bits: int | None = None) -> int:
    """With `bits`, as if the layers were quantised to so many, with a scale for 32 weights."""
    layers = model.dense + (model.experts.weights if model.experts else Weights())
    in_layers = layers.parameters * (bits + 0.5) / 8 if bits else _stored(layers)
    ends, stages = (_stored(model.lookups), _stored(model.output)), step.pipeline_parallel
    fullest = max(
        in_layers * _stage_share(model, step),
        in_layers * (model.layers // stages) / model.layers + max(ends),
        (in_layers + sum(ends)) / stages,
    )
    return round(fullest / step.tensor_parallel)


def _cache_bytes(model: ModelShape, step: Step) -> int:
    """A step reads all that is cached, but a chunk that has just begun was full before."""
    sliding = replace(model, attention=tuple(replace(a, chunked=False) for a in model.attention))
    moved = step_cost(sliding, step).traffic
    return round((moved.kv + moved.state / 2) * _stage_share(model, step) / step.tensor_parallel)


def _stored(weights: Weights) -> int:
    return weights.value_bytes + weights.scale_bytes


def _stage_share(model: ModelShape, step: Step) -> float:
    return math.ceil(model.layers / step.pipeline_parallel) / model.layers


def _would_fit(model: ModelShape, step: Step, usable_bytes: float) -> WouldFit:
    def needed(other: Step, bits: int | None = None) -> int:
        return _weight_bytes(model, other, bits) + _cache_bytes(model, other)

    def most(below: float, changed: Callable[[int], Step]) -> int | None:
        tried = range(1, int(below))
        return bisect.bisect_right(tried, usable_bytes, key=lambda n: needed(changed(n))) or None

    splits = (
        (tensor, stages)
        for tensor, stages in _splits(model, step)
        if needed(replace(step, tensor_parallel=tensor, pipeline_parallel=stages)) <= usable_bytes
    )
    return WouldFit(
        split=next(splits, None),
        batch=most(step.sequences, lambda n: replace(step, sequences=n)),
        context_tokens=most(step.context_tokens, lambda n: replace(step, context_tokens=n)),
        weight_bits=next((bits for bits in (8, 4) if needed(step, bits) <= usable_bytes), None),
        devices=tuple(devices_with(needed(step) / USABLE_SHARE)[:_MOST_NAMED]),
    )


def _splits(model: ModelShape, step: Step) -> list[tuple[int, int]]:
    """The fewest devices first. A pipeline is added only to the widest tensor split of a host."""
    widths = [
        width
        for width in sorted({1, 2, 4, _DEVICES_IN_A_HOST, step.tensor_parallel})
        if not any(attention.heads % width for attention in model.attention)
    ]
    deeper = [(widths[-1], stages) for stages in range(2, model.layers + 1)]
    return [(width, 1) for width in widths] + deeper
