"""Adds up the partial results of `matmul_ogs`, with a block for every few columns.

Triton's own sum gives a token one warp, which walks through all columns and waits for each split
in turn. That costs a small batch what a split of K gains it.
"""

from typing import Any

import triton
import triton.language as tl

from stallscope.tuning.families.family import Tensor

_COLUMNS = 512


def sum_widely(partial: Tensor, rows: Tensor | None, out: Tensor, activation: Any) -> None:
    """`rows` lists those of `partial` that make each row of `out`; without it they are the same."""
    splits, _, count, columns = partial.shape
    results, terms = (count, 1) if rows is None else rows.shape
    _sum_partial_results[results, triton.cdiv(columns, _COLUMNS)](
        *(partial, partial.stride(0), partial.stride(2), rows, out, out.stride(1), columns),
        *(activation.fn_args or (None, None)),
        activate=activation.specs.fn,
        narrowing=activation.reduction_n,
        splits=splits,
        terms=terms,
        block=_COLUMNS,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _sum_partial_results(  # type: ignore[no-untyped-def]
    partial,
    split_stride,
    row_stride,
    rows,
    out,
    out_stride,
    columns,
    alpha,
    limit,
    activate: tl.constexpr,
    narrowing: tl.constexpr,
    splits: tl.constexpr,
    terms: tl.constexpr,
    block: tl.constexpr,
) -> None:
    result = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros([block // narrowing], tl.float32)
    for term in tl.static_range(terms):
        row = result if rows is None else tl.load(rows + result * terms + term).to(tl.int64)
        # A row below 0 is an expert on another GPU.
        wanted = (column < columns) & (row >= 0)
        values, one = partial + row * row_stride + column, tl.zeros([block], tl.float32)
        for _ in tl.static_range(splits):
            one += tl.load(values, mask=wanted, other=0.0).to(tl.float32)
            values += split_stride
        if activate is None:
            total += one
        else:
            total += tl.reshape(activate(one[None, :], alpha, limit), [block // narrowing])
    place = tl.program_id(1) * (block // narrowing) + tl.arange(0, block // narrowing)
    tl.store(out + result * out_stride + place, total, mask=place < columns // narrowing)
