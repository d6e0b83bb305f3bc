"""A layer's weights in vLLM 0.36's Marlin back end, run with the kernels that a server launches."""

from types import SimpleNamespace

import torch
from torch.nn import functional
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.fused_moe.oracle import mxfp4
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
from vllm.scalar_type import scalar_types


def padded(tensor, *sides):
    """With zeros, in its last dimensions."""
    ends = zip(reversed(sides), reversed(tensor.shape), strict=False)
    return functional.pad(tensor, [n for side, own in ends for n in (0, side - own)])


class MarlinLayer:
    """Its inputs must be padded to `hidden`, and so are its results."""

    def __init__(self, layer):
        shape = layer._shape
        self.hidden, inner = mxfp4.mxfp4_round_up_hidden_size_and_intermediate_size(
            mxfp4.Mxfp4MoeBackend.MARLIN, shape.hidden, shape.inner
        )
        sides = (2 * inner, self.hidden), (self.hidden, inner)
        up, down = (
            (
                padded(values, rows, depth // 2),
                padded(scales, rows, depth // 32),
                padded(bias, rows),
            )
            for (values, scales, bias), (rows, depth) in zip(layer._plain, sides, strict=True)
        )
        stored = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
            SimpleNamespace(params_dtype=torch.bfloat16),
            *(tensor for pair in zip(up, down, strict=True) for tensor in pair),
        )
        names = "w1", "w2", "w1_scale", "w2_scale", "bias1", "bias2"
        self._weights, self._per_token = dict(zip(names, stored, strict=True)), shape.per_token
        self._locks = marlin_utils.get_marlin_workspace(stored[0].device)

    def __call__(self, x, logits):
        gates, chosen, _ = fused_topk(x, logits, self._per_token, renormalize=True)
        out = torch.empty_like(x)
        fused_marlin_moe(
            x,
            **self._weights,
            topk_weights=gates,
            topk_ids=chosen,
            quant_type_id=scalar_types.float4_e2m1f.id,
            activation=MoEActivation.SWIGLUOAI,
            moe_sum=lambda results, *_: ops.moe_sum(results, out),
            workspace=self._locks,
            output=out,
        )
        return out
