"""On Hopper a tile needs the scales stored for its warps. These are the copies for that."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch

from stallscope.tuning.families.family import Tensor
from stallscope.tuning.families.tiles import ENGINE_WARPS, padded_scales
from stallscope.tuning.reloads import Reloads

Swizzle = Callable[[Tensor, Tensor], Any]


def with_layouts(swizzle: Swizzle, values: Tensor, scales: Tensor, warps: Collection[int]) -> Any:
    """As the engine's `swizzle`. On Hopper the scales then carry a copy for each of `warps`."""
    if torch.version.hip or not warps:
        return swizzle(values, scales)
    _, rows, groups = scales.shape
    more_rows, more_groups = padded_scales(rows, groups)
    scales = torch.nn.functional.pad(scales, (0, more_groups - groups, 0, more_rows - rows))
    stored, flex, own = swizzle(values, scales)
    own.layouts = {ENGINE_WARPS: dataclasses.replace(own)} | _copies_of(own, warps)
    return stored, flex, own


class Copies:
    """Those of a server. Its graphs hold the first ones, so new weights are written into them."""

    def __init__(self, reloads: Reloads) -> None:
        self._reloads = reloads
        self._first: list[Any] = []
        self._reloaded: list[tuple[Any, Collection[int]]] = []
        reloads.follow(self._refresh)

    def load(self, swizzle: Swizzle, values: Tensor, scales: Tensor, warps: Collection[int]) -> Any:
        if set(warps) <= {ENGINE_WARPS}:
            return with_layouts(swizzle, values, scales, warps)
        if not self._reloads.started:
            *_, own = loaded = with_layouts(swizzle, values, scales, warps)
            self._first.append(own)
            return loaded
        # Padded as before. The KV cache has taken the room for more copies.
        self._reloads.note()
        *_, own = loaded = with_layouts(swizzle, values, scales, {ENGINE_WARPS})
        self._reloaded.append((own, warps))
        return loaded

    def _refresh(self) -> None:
        """vLLM keeps the first scales up to date for its own graphs, however it reloads."""
        with torch.inference_mode():
            for own in self._first:
                for count, copy in _copies_of(own, own.layouts).items():
                    own.layouts[count].data.copy_(copy.data)
            known = {own.data_ptr(): own.layouts for own in self._first}
            for own, warps in self._reloaded:
                own.layouts |= known.get(own.data_ptr()) or _copies_of(own, warps)
        self._reloaded.clear()


def _copies_of(own: Any, warps: Collection[int]) -> dict[int, Any]:
    from triton_kernels.tensor import convert_layout
    from triton_kernels.tensor_details.layout import HopperMXScaleLayout

    return {
        count: convert_layout(own, HopperMXScaleLayout, mx_axis=1, num_warps=count)
        for count in set(warps) - {ENGINE_WARPS}
    }
