"""A layer of gpt-oss's experts with random weights, run as vLLM runs it."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from stallscope.run.tuning import Config, Shape
from stallscope.tuning.configs import tile_for
from stallscope.tuning.families.decode.knobs import own_knobs
from stallscope.tuning.families.family import Tensor
from stallscope.tuning.families.ogs.hooks import Call, hooks
from stallscope.tuning.families.ogs.layouts import with_layouts
from stallscope.tuning.families.tiles import GROUP, ONE_TOKEN_ROUTING, sides

_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SCALE_BIAS = 127
# Powers of two that keep results near 1, below the activation's limit.
_EXPONENTS = (-9, -6)
_ALPHA, _LIMIT = 1.702, 7.0


class OgsLayer:
    def __init__(self, shape: Shape, layouts: Collection[int]) -> None:
        self._shape, self._hooks = shape, hooks()
        from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig
        from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
        from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

        self._plain = [_random_weights(shape.experts, *sides(p, shape)) for p in ("up", "down")]
        self._stored, precisions = [], []
        for values, scales, _ in self._plain:
            stored, flex, scales = with_layouts(_swizzle_mxfp4, values, scales, layouts)
            self._stored.append(stored)
            precisions.append(PrecisionConfig(weight_scale=scales, flex_ctx=FlexCtx(rhs_data=flex)))
        biases = [bias for *_, bias in self._plain]
        self._quantisation = mxfp4_w4a16_moe_quant_config(*precisions, *biases)

    def run(self, x: Tensor, logits: Tensor, config: Config) -> Tensor:
        if knobs := own_knobs(config):
            from stallscope.tuning.families.decode.kernel import kernel_for, weights_of

            weights = weights_of(self._stored[0], self._stored[1], self._quantisation)
            return kernel_for(self._shape, **knobs)(x, logits, weights)
        self._hooks.follow(
            lambda call: tile_for(call.part, config), lambda: bool(config.get(ONE_TOKEN_ROUTING))
        )
        return self._forward(x, logits)

    def prepared(
        self, part: str, x: Tensor, logits: Tensor
    ) -> tuple[Callable[[Config], object], Config]:
        calls: dict[str, Call] = {}

        def keep(call: Call) -> Config:
            calls[call.part] = call
            return {}

        def alone(config: Config) -> object:
            return self._hooks.call(calls[part], tile_for(part, config))

        self._hooks.follow(keep, lambda: False)
        self._forward(x, logits)
        alone({})
        return alone, self._hooks.default

    def expert(self, index: int, x: Tensor) -> Tensor:
        up, down = ([each[index] for each in weights] for weights in self._plain)
        both = _product(x, *up)
        gate, linear = both[:, 0::2].clamp(max=_LIMIT), both[:, 1::2].clamp(-_LIMIT, _LIMIT)
        return _product(gate * (_ALPHA * gate).sigmoid() * (linear + 1), *down)

    def _forward(self, x: Tensor, logits: Tensor) -> Tensor:
        return self._hooks.engine.triton_kernel_moe_forward(
            x, *self._stored, logits, self._shape.per_token, True, quant_config=self._quantisation
        )


def _random_weights(experts: int, rows: int, depth: int) -> tuple[Any, ...]:
    low, high = (_SCALE_BIAS + exponent for exponent in _EXPONENTS)
    return (
        torch.randint(256, (experts, rows, depth // 2), dtype=torch.uint8),
        torch.randint(low, high, (experts, rows, depth // GROUP), dtype=torch.uint8),
        0.1 * torch.randn(experts, rows),
    )


def _product(x: Tensor, values: Tensor, scales: Tensor, bias: Tensor) -> Tensor:
    """A byte has two values, the first in its low half. The high bit of each is its sign."""
    meanings = torch.tensor([*_FP4, *(-value for value in _FP4)])
    matrix = meanings[torch.stack((values & 15, values >> 4), dim=-1).flatten(1).int()]
    factors = torch.exp2(scales.float() - _SCALE_BIAS).repeat_interleave(GROUP, dim=1)
    return x @ (matrix * factors).T + bias
