# mypy: allow-untyped-decorators
"""A kernel that Triton compiles anew for each value, since the value is a constant of its."""

import torch
import triton
import triton.language as tl


@triton.jit
def _stamp(out: tl.tensor, VALUE: tl.constexpr) -> None:
    tl.store(out, VALUE)


def stamp(value: int) -> None:
    _stamp[(1,)](torch.empty(1, dtype=torch.int32, device="cuda"), value)
