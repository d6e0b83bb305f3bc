"""The kernel for a small batch of a dense projection, and its place in a server."""

import ctypes
import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from stallscope.run.tuning import range_at
from stallscope.tuning.dense import MOST_TOKENS, Matrix, matrices_in
from stallscope.tuning.families.decode.building import Function, source_for
from stallscope.tuning.families.family import Dispatcher, Tensor

NAME = "gemm_stallscope_decode"

_TILE_ROWS, _ALIGNMENT = 8, 16


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "weights", "bias", "out")),
        ("tokens", ctypes.c_int),
    )


@cache
def _function_for(matrix: Matrix, warps: int) -> Function:
    source = source_for({"rows": matrix.rows, "depth": matrix.depth, "warps": warps}, "dense.cu")
    sms = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
    return Function(NAME, source, min(matrix.rows // _TILE_ROWS, sms), warps)


def multiply(bias: Tensor | None, x: Tensor, weights: Tensor, out: Tensor, warps: int) -> bool:
    """As `torch.addmm`. False, and nothing is done, unless they lie as in a linear layer."""
    tensors, (depth, rows) = (x, weights, bias, out), weights.shape
    if not (
        0 < len(x) <= MOST_TOKENS
        and all(one is None or (one.is_cuda and one.dtype == torch.bfloat16) for one in tensors)
        and (x.shape, out.shape) == ((len(x), depth), (len(x), rows))
        and all(one.is_contiguous() for one in (x, weights.T, out))
        and (bias is None or (bias.shape[-1:] == (rows,) and bias.stride() in ((1,), (0, 1))))
        and x.data_ptr() % _ALIGNMENT == weights.data_ptr() % _ALIGNMENT == 0
    ):
        return False
    arguments = _Arguments(*(None if one is None else one.data_ptr() for one in tensors), len(x))
    _function_for(Matrix(rows, depth), warps)(arguments, torch.cuda.current_stream().cuda_stream)
    return True


def take_over(dispatcher: Dispatcher) -> None:
    """Compiled models look up cuBLAS's calls in `extern_kernels`, so none is compiled anew."""
    # It lists them there when it is imported.
    importlib.import_module("torch._inductor.kernel.mm")
    calls = importlib.import_module("torch._inductor.select_algorithm").extern_kernels
    ranges = dispatcher.table.tuned
    # Now, before vLLM captures a graph.
    for span in ranges:
        for matrix, warps in matrices_in(span.config).items():
            _function_for(matrix, warps)

    def ran(bias: Tensor | None, x: Tensor, weights: Tensor, out: Tensor) -> bool:
        span, matrix = range_at(ranges, len(x)), Matrix(*weights.shape[::-1])
        warps = matrices_in(span.config).get(matrix) if span and dispatcher.in_use else None
        if done := bool(warps and multiply(bias, x, weights, out, warps)):
            dispatcher.tell(len(x), True, f"{NAME} ran for {matrix} with {warps} warps")
        return done

    def before(own: Callable[..., Tensor], *no_bias: Any) -> Callable[..., Tensor]:
        def call(*operands: Tensor, **named: Any) -> Tensor:
            try:
                bias, x, weights = no_bias + operands
                if x.shape[0] <= MOST_TOKENS:
                    factors = dict(named)
                    out = factors.pop("out", None)
                    plain = out is not None and all(factor == 1 for factor in factors.values())
                    if plain and ran(bias, x, weights, out):
                        return out
            except Exception as error:
                dispatcher.give_up(error)
            return own(*operands, **named)

        return call

    calls.mm, calls.addmm = before(calls.mm, None), before(calls.addmm)
    calls.bias_addmm = before(calls.bias_addmm)
