"""What a healthy engine's step takes, as multiples of its floors. `calibration.toml` has them."""

from functools import cache
from importlib import resources
from statistics import fmean
from typing import NamedTuple

import msgspec

from stallscope.floors.cost import Step, step_cost
from stallscope.run.manifest import Hardware
from stallscope.run.model import ModelShape


class Rates(NamedTuple):
    """Of the devices together. Without a peak of operations, only memory gives a floor."""

    bytes_per_s: float
    flops_per_s: float | None


class Factors(msgspec.Struct, frozen=True):
    """The first three multiply floors: of reading weights, of multiplying them, and of attention.

    A batch takes `batching` more readings, since another kernel then packs the weights first.
    The host takes `host_ms` for a step, and `sequence_ms` more for each sequence in it. Without
    a graph, it launches a layer's kernels in `launch_ms`.
    """

    reading: float = 0.0
    multiplying: float = 0.0
    attention: float = 0.0
    batching: float = 0.0
    layer_ms: float = 0.0
    host_ms: float = 0.0
    sequence_ms: float = 0.0
    launch_ms: float = 0.0

    def on_host(self, slowness: float) -> "Factors":
        names = "host_ms", "sequence_ms", "launch_ms"
        return msgspec.structs.replace(self, **{n: getattr(self, n) * slowness for n in names})


class Reference(msgspec.Struct, frozen=True):
    """`options`, `weight_bits` and `cpu_maker` are those of the servers that were measured.

    PyTorch's matmuls come twice as near to their floor on one maker's CPUs as on another's.
    A prefill of fewer than `few_tokens` may attend in the slower kernels of a decode batch, and one
    of half as many multiply in them too. The host's times are those of one that takes
    `host_work_us` for a fixed piece of work.
    """

    engine: str
    on_gpu: bool
    measured_on: str
    decode: Factors
    prefill: Factors
    options: tuple[str, ...] = ()
    weight_bits: int | None = None
    cpu_maker: str = ""
    few_tokens: int = 0
    host_work_us: float | None = None

    def fits(self, engine: str, cpu_model: str | None) -> bool:
        return self.engine == engine and self.cpu_maker.lower() in (cpu_model or "").lower()

    def slowness_of(self, host: Hardware) -> float | None:
        """Of a GPU's host beside this one's, if both were measured."""
        own_us, usual_us = host.host_work_us, self.host_work_us
        return fmean(own_us) / usual_us if own_us and usual_us else None


class Floors(NamedTuple):
    """Seconds that a step's parts need at the least. `experts` is a share of the first two."""

    reading_s: float
    multiplying_s: float
    attention_s: float
    experts: float
    total_s: float


class Terms(NamedTuple):
    """Seconds of one step."""

    matmul: float
    experts: float
    attention: float
    elementwise: float
    host: float

    @property
    def device(self) -> float:
        return sum(self) - self.host


@cache
def references() -> list[Reference]:
    text = (resources.files(__package__) / "calibration.toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, list[Reference]])["reference"]


def reference_for(engine: str, cpu_model: str | None, *, on_gpu: bool) -> Reference | None:
    """The one that fits, or else the first. On a CPU, another engine's would differ too much."""
    usable = [
        one for one in references() if one.on_gpu == on_gpu and (on_gpu or one.engine == engine)
    ]
    return max(usable, key=lambda one: one.fits(engine, cpu_model), default=None)


def part_floors(model: ModelShape, step: Step, rates: Rates) -> Floors:
    cost = step_cost(model, step)
    traffic, operations = cost.traffic, cost.operations
    byte_s, flop_s = 1 / rates.bytes_per_s, 1 / rates.flops_per_s if rates.flops_per_s else 0.0
    reading_s, multiplying_s = (
        traffic.weights * byte_s,
        (operations.total - operations.attention) * flop_s,
    )
    routed = (traffic.experts, traffic.dense)
    if multiplying_s > reading_s:
        routed = (operations.experts, operations.dense)
    return Floors(
        reading_s,
        multiplying_s,
        max((traffic.kv + traffic.state) * byte_s, operations.attention * flop_s),
        routed[0] / max(sum(routed), 1),
        max(traffic.total * byte_s, operations.total * flop_s),
    )


def least_terms(floors: Floors) -> Terms:
    """On the scale of the whole step's floor, in which memory and arithmetic overlap."""
    weights_s = max(floors.reading_s, floors.multiplying_s)
    scale = floors.total_s / ((weights_s + floors.attention_s) or 1.0)
    experts_s = weights_s * floors.experts
    parts_s = weights_s - experts_s, experts_s, floors.attention_s, 0.0, 0.0
    return Terms(*(scale * part_s for part_s in parts_s))


def expected_terms(
    factors: Factors, floors: Floors, layers: int, sequences: float, *, on_gpu: bool
) -> Terms:
    """A GPU reads while it multiplies. A CPU engine was seen to take the sum of both."""
    readings = factors.reading + factors.batching * min(max(sequences - 1, 0), 1)
    both_s = readings * floors.reading_s, factors.multiplying * floors.multiplying_s
    weights_s = max(both_s) if on_gpu else sum(both_s)
    return Terms(
        weights_s * (1 - floors.experts),
        weights_s * floors.experts,
        factors.attention * floors.attention_s,
        factors.layer_ms * layers / 1000,
        (factors.host_ms + factors.sequence_ms * sequences + factors.launch_ms * layers) / 1000,
    )
