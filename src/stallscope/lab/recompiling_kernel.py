# mypy: allow-untyped-decorators
"""A Triton kernel that is recompiled for each value, since the value is a `constexpr`."""

import torch
import triton
import triton.language as tl


@triton.jit
def _stamp(out: tl.tensor, VALUE: tl.constexpr) -> None:
    tl.store(out, VALUE)


def stamp(value: int) -> None:
    _stamp[(1,)](torch.empty(1, dtype=torch.int32, device="cuda"), value)
