"""Where `tune` can put stallscope's decode kernel, and what that kernel was measured to take."""

import re
from collections.abc import Collection

from stallscope.floors.devices import DevicePeaks
from stallscope.run.model import ModelShape
from stallscope.timeline.assumptions import DECODE_KERNEL_PEAK_SHARE
from stallscope.timeline.trace.names import tile_of

_MOST_TOKENS = 32
# Of the same fit as its share of the peak.
_START_S = 9.5e-6
# The H200's. With fewer or slower cores for its bandwidth, a GPU is bound by unpacking FP4.
_BYTES_PER_FLOP = 4800e9 / 989.4e12
_HOPPER = re.compile(r"G?H\d")
# With LoRA the activation is a kernel apart, and the layer is not taken over.
_UP = re.compile(r"_matmul_ogs_.*xmxfp4_.*_swiglu")
_UNTUNED_TILE = (16, 256, 128)
_AROUND = re.compile(r"_topk_forward|_sum_bitmatrix_rows|_combined_routing_|_reduce_grouped")


def can_replace(names: Collection[str], model: ModelShape, peaks: DevicePeaks, tokens: int) -> bool:
    """`names` are those of the experts' kernels."""
    fits = model.architecture == "gpt_oss" and tokens <= _MOST_TOKENS
    return bool(fits and _HOPPER.match(peaks.name) and any(map(_UP.match, names)))


def is_untuned(names: Collection[str]) -> bool:
    return all(tile_of(name) == _UNTUNED_TILE and re.search(r"x1(_|$)", name) for name in names)


def also_replaces(name: str) -> bool:
    """The routing and the sum."""
    return bool(_AROUND.match(name))


def expected_s(floor_s: float, model: ModelShape, peaks: DevicePeaks) -> float:
    """For all layers. `floor_s` is for even routing, and any other makes the kernel faster."""
    unpacking = max(peaks.bytes_per_s / peaks.flops_per_s / _BYTES_PER_FLOP, 1)
    return model.layers * _START_S + unpacking * floor_s / DECODE_KERNEL_PEAK_SHARE.value
