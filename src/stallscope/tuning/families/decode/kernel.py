"""Launches the kernel on the weights as triton_kernels holds them."""

import ctypes
from functools import cache
from typing import Any

import torch

from stallscope.run.tuning import Shape
from stallscope.tuning.families.decode.building import Function, source_for
from stallscope.tuning.families.decode.knobs import MOST_TOKENS, ring_bytes
from stallscope.tuning.families.family import Tensor
from stallscope.tuning.families.tiles import ENGINE_WARPS, sides

NAME = "matmul_ogs_stallscope_decode"

# The values, scales and bias of `up`, and then of `down`.
Weights = dict[str, tuple[Any, Any, Tensor]]

_MOST_EPILOGUE_WARPS = 4
# Of a bulk copy.
_ALIGNMENT = 16


class _Matrix(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("values", "scales", "bias")),
        *((name, ctypes.c_uint32) for name in ("scale_expert_stride", "scale_row_stride")),
    )


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, _Matrix) for name in ("up", "down")),
        *((name, ctypes.c_void_p) for name in ("x", "logits", "padding", "out")),
        *((name, ctypes.c_void_p) for name in ("inner", "results", "counter")),
        ("tokens", ctypes.c_int),
    )


def _matrix_of(part: str, shape: Shape, values: Any, scales: Any, bias: Tensor) -> _Matrix:
    """Raises `ValueError` unless they lie as `layout.h` says."""
    (rows, depth), own, other = sides(part, shape), values.storage.layout, scales.storage.layout
    expert_stride, step, row_stride = scales.stride()
    addresses = values.data_ptr(), scales.data_ptr(), bias.data_ptr(), expert_stride, row_stride
    if not (
        (own.name, own.mma_version) == ("HOPPER_VALUE", 3)
        and (other.name, other.num_warps, step) == ("HOPPER_SCALE", ENGINE_WARPS, 1)
        and tuple(values.shape) == (shape.experts, depth, rows)
        and values.stride() == (rows * depth // 2, 1, 2 * depth)
        and (bias.dtype, bias.stride()) == (torch.float32, (rows, 1))
        and not any(number % _ALIGNMENT for number in addresses)
    ):
        raise ValueError(f"the weights of {part} are not laid out as {NAME} reads them")
    return _Matrix(*addresses)


def weights_of(up: Any, down: Any, quantisation: Any) -> Weights:
    """From what vLLM passes to its own kernels."""
    return {
        "up": (up, quantisation.w1_precision.weight_scale, quantisation.w1_bias),
        "down": (down, quantisation.w2_precision.weight_scale, quantisation.w2_bias),
    }


class Kernel:
    """Make it before a graph is captured. Launches of one shape must follow each other."""

    def __init__(self, shape: Shape, warps: int, stages: int) -> None:
        self._shape, self._scratch = shape, _scratch_for(shape)
        sms = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
        epilogue_warps = min(_MOST_EPILOGUE_WARPS, stages)
        constants = {
            "warps": warps,
            "epilogue_warps": epilogue_warps,
            "stages": stages,
            "blocks": sms,
        }
        constants |= {n: getattr(shape, n) for n in ("experts", "per_token", "hidden", "inner")}
        source = source_for(constants, "routing.h", "layer.cu")
        # One more warp clears the scratch memory.
        sizes = sms, warps + epilogue_warps + 1, ring_bytes(shape, stages)
        self._function = Function(NAME, source, *sizes, cooperative=True)

    def __call__(
        self, x: Tensor, logits: Tensor, weights: Weights, padding: Tensor | None = None
    ) -> Tensor:
        """Rows that are true in `padding` read no expert, and come out as zeros."""
        tokens, shape = len(x), self._shape
        if not (
            0 < tokens <= MOST_TOKENS
            and x.dtype == logits.dtype == torch.bfloat16
            and (x.shape, logits.shape) == ((tokens, shape.hidden), (tokens, shape.experts))
            and (padding is None or (padding.dtype, padding.shape) == (torch.bool, (tokens,)))
        ):
            raise ValueError(f"{NAME} takes no {x.dtype} {[*x.shape]} with {logits.dtype} logits")
        matrices = [_matrix_of(part, shape, *own) for part, own in weights.items()]
        x, logits = x.contiguous(), logits.contiguous()
        out = torch.empty_like(x)
        tensors = x, logits, padding, out, *self._scratch
        pointers = (None if tensor is None else tensor.data_ptr() for tensor in tensors)
        arguments = _Arguments(*matrices, *pointers, tokens)
        self._function(arguments, torch.cuda.current_stream().cuda_stream)
        return out


kernel_for = cache(Kernel)


@cache
def _scratch_for(shape: Shape) -> tuple[Tensor, ...]:
    pairs = MOST_TOKENS * shape.per_token
    words = pairs * shape.inner // 2, pairs * shape.hidden, 1
    scratch = tuple(torch.zeros(count, dtype=torch.int32, device="cuda") for count in words)
    # The first launch may be on another stream.
    torch.cuda.synchronize()
    return scratch
