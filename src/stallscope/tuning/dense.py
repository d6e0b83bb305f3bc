"""The dense projections of a layer, and their knobs in a table. This needs no GPU."""

import re
from typing import NamedTuple

from stallscope.run.model import ModelShape
from stallscope.run.tuning import Config

WARPS = (8, 16, 32)
MOST_TOKENS = 16

# A warp keeps its share of eight rows in registers.
_MOST_DEPTH, _MOST_ROWS = 4096, 2**16


class Matrix(NamedTuple):
    rows: int
    depth: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.depth}"

    @property
    def knob(self) -> str:
        return f"dense.{self}"

    @property
    def fits(self) -> bool:
        whole = self.rows % 8 == self.depth % 32 == 0
        return whole and 0 < self.rows <= _MOST_ROWS and 0 < self.depth <= _MOST_DEPTH


def matrices_of(model: ModelShape, ranks: int) -> tuple[Matrix, ...]:
    """One GPU's share of attention's two projections, and the router."""
    if not (model.experts and (hidden := model.experts.hidden_width)):
        return ()
    found = []
    for one in model.attention:
        heads, kv_heads = one.heads // ranks, max(one.kv_heads // ranks, 1)
        found.append(
            Matrix((heads + kv_heads) * one.key_width + kv_heads * one.value_width, hidden)
        )
        found.append(Matrix(hidden, heads * one.value_width))
    found.append(Matrix(model.experts.count, hidden))
    return tuple(matrix for matrix in dict.fromkeys(found) if matrix.fits)


def matrices_in(config: Config | None) -> dict[Matrix, int]:
    """With their warps."""
    found = ((_matrix_named(knob), warps) for knob, warps in (config or {}).items())
    return {matrix: warps for matrix, warps in found if matrix}


def for_experts(config: Config | None) -> Config:
    return {knob: value for knob, value in (config or {}).items() if not _matrix_named(knob)}


def _matrix_named(knob: str) -> Matrix | None:
    sides = re.fullmatch(r"dense\.([1-9][0-9]{0,8})x([1-9][0-9]{0,8})", knob)
    return Matrix(*map(int, sides.groups())) if sides else None
