"""Programs whose kernels are slower than they need be."""

from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from torch import Tensor

from .parts import DEVICE, Step, captured, dense_work, random

_WIDTH = 2048


@triton.jit
def _gate(hidden: tl.tensor, residual: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(hidden + at).to(tl.float32)
    tl.store(out + at, values * tl.sigmoid(values) + tl.load(residual + at))


@triton.jit
def _scale(hidden: tl.tensor, weight: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.arange(0, BLOCK)
    values = tl.load(hidden + at).to(tl.float32)
    tl.store(out + at, values / tl.sqrt(tl.sum(values * values)) * tl.load(weight + at))


@triton.jit
def _product(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, N: tl.constexpr, TILE: tl.constexpr
) -> None:
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inner, total = tl.arange(0, 32), tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, N, 32):
        left = tl.load(a + rows * N + k + inner[None, :])
        total += tl.dot(left, tl.load(b + (k + inner[:, None]) * N + columns))
    tl.store(out + rows * N + columns, total)


def small_kernels(size: float) -> dict[str, Step]:
    """Six kernels after each projection, or two that do the same. Both run in a graph."""
    weights = [random(_WIDTH, _WIDTH) for _ in range(round(96 * size))]
    start, gain = random(1, _WIDTH), random(1, _WIDTH)

    def six(hidden: Tensor, residual: Tensor) -> Tensor:
        mixed = hidden * hidden.sigmoid() + residual
        return mixed / torch.linalg.vector_norm(mixed) * gain

    def two(hidden: Tensor, residual: Tensor) -> Tensor:
        mixed, out = torch.empty_like(hidden), torch.empty_like(hidden)
        _gate[(_WIDTH // 256,)](hidden, residual, mixed, 256)
        _scale[(1,)](mixed, gain, out, _WIDTH)
        return out

    def forward(fused: bool) -> Tensor:
        hidden = start
        for weight in weights:
            hidden = (two if fused else six)(hidden @ weight, hidden)
        return hidden

    return {"faulty": captured(lambda: forward(False)), "fixed": captured(lambda: forward(True))}


def pinned_reads(size: float) -> dict[str, Step]:
    """A kernel gathers rows straight from pinned host memory, with no copy to be seen."""
    forward, bias = dense_work(2), torch.zeros(8, device=DEVICE)
    pinned = torch.zeros(2**17, 1024, dtype=torch.float16).pin_memory()
    layout = {"shape": tuple(pinned.shape), "typestr": "<f2", "data": (pinned.data_ptr(), False)}
    view = SimpleNamespace(__cuda_array_interface__=layout | {"version": 2}, owner=pinned)
    rows = torch.randint(len(pinned), (round(size * 2**14),), device=DEVICE)

    def reading(table: Tensor) -> Step:
        return lambda: ([table.index_select(0, rows) for _ in range(3)], forward(bias))

    mapped = torch.as_tensor(view, device=DEVICE)
    return {"faulty": reading(mapped), "fixed": reading(pinned.to(DEVICE))}


def poor_tiles(size: float) -> dict[str, Step]:
    """A matrix product in tiles of 16 x 16, against the library's."""
    width = 512 * round(8 * size)
    a, b, out = random(width, width), random(width, width), random(width, width)
    tiles = width // 16, width // 16
    return {
        "faulty": lambda: (_product[tiles](a, b, out, width, 16), a @ b),
        "fixed": lambda: (a @ b, a @ b),
    }
