"""Triton's `matmul_ogs`, as vLLM runs gpt-oss with it: which tiles are worth a try."""

import math

from msgspec.structs import replace

from stallscope.errors import InputError
from stallscope.run.tuning import Config, Device, Shape, Table
from stallscope.tuning.families.decode import knobs as decode
from stallscope.tuning.families.family import MXFP4, Dispatcher, Family, Knobs, Layer, tallest_block
from stallscope.tuning.families.tiles import (
    ENGINE_WARPS,
    GROUP,
    ONE_TOKEN_ROUTING,
    WARP_COLUMNS,
    layouts_in,
    padded_scales,
    sides,
)

HOPPER = "sm90"

_MOST_SUMS_IN_A_THREAD = 128
# With more blocks than this, every SM has several already.
_ENOUGH_BLOCKS = 4096
_LEAST_STEPS = 2


class MatmulOgs(Family):
    name = "matmul_ogs"
    weights = (MXFP4,)
    parts = {"up": 2, "down": 1}  # noqa: RUF012

    def knobs(self, device: Device) -> Knobs:
        knobs = {
            "block_m": (16, 32, 64, 128),
            "block_n": (32, 64, 128, 256, 512),
            "block_k": (64, 128, 256, 512),
            "split_k": (1, 2, 3, 4, 6, 8),
            "num_warps": (2, 4, 8),
            "num_stages": (2, 3, 4, 5),
            "group_m": (1, 8),
            "wide_sum": (0, 1),
        }
        if device.arch == HOPPER:
            # A split takes just too many registers for a fourth block on an SM.
            return knobs | {"maxnreg": (0, 128)}
        knobs |= {"num_stages": (1, 2, 3), "group_m": (1, 4), "waves_per_eu": (0, 2, 4)}
        # Only CDNA has matrix cores that these two choose among.
        if device.arch.startswith("gfx9"):
            knobs |= {"matrix_instr_nonkdim": (16, 32), "kpack": (1, 2)}
        return knobs

    def fits(self, tile: Config, part: str, tokens: int, shape: Shape, device: Device) -> bool:
        m, n, k, split = (tile[knob] for knob in ("block_m", "block_n", "block_k", "split_k"))
        columns, depth = sides(part, shape)
        if device.arch == HOPPER and n != WARP_COLUMNS * tile["num_warps"]:
            return False
        # CDNA4 stores its scales in blocks, and reads them without a mask.
        if device.arch == "gfx950" and (k % 256 or depth % k or columns % n):
            return False
        blocks = min(tokens * shape.per_token, shape.experts) * -(-columns // n) * split
        return bool(
            m <= tallest_block(tokens, shape)
            and m >= tile.get("matrix_instr_nonkdim", 0)
            and max(tile["num_stages"] - 1, 1) * (2 * m + n // 2) * k <= device.shared_bytes
            and m * n <= _MOST_SUMS_IN_A_THREAD * 32 * tile["num_warps"]
            and (split == 1 or (blocks <= _ENOUGH_BLOCKS and depth >= _LEAST_STEPS * k * split))
            # A split needs the wide sum to pay, and `up` has nothing to sum without one.
            and (tile["wide_sum"] == (split > 1) or (part == "down" and split == 1))
        )

    def extras(self, tokens: int) -> Config:
        return {ONE_TOKEN_ROUTING: 1} if tokens == 1 else {}

    def layer_kernels(self, shape: Shape, device: Device) -> list[Config]:
        return list(decode.variants(shape, device.shared_bytes)) if device.arch == HOPPER else []

    def most_tokens(self, config: Config) -> int | None:
        return decode.MOST_TOKENS if decode.own_knobs(config) else None

    def tunes_dense(self, device: Device) -> bool:
        return device.arch == HOPPER

    def layout_knob(self, device: Device) -> str | None:
        return "num_warps" if device.arch == HOPPER else None

    def extra_bytes(self, table: Table) -> int:
        if "NVIDIA" not in table.target.device:
            return 0
        shape, extra = table.target.shape, 0
        for part in self.parts:
            if layouts := layouts_in(table, part):
                rows, depth = sides(part, shape)
                padded = math.prod(padded_scales(rows, depth // GROUP))
                extra += len(layouts | {ENGINE_WARPS}) * padded - rows * depth // GROUP
        return shape.experts * extra

    def padded(self, shape: Shape, device: Device) -> Shape:
        if device.arch != HOPPER and not device.arch.startswith("gfx"):
            raise InputError(
                f"on {device.arch} vLLM serves this model with another kernel than matmul_ogs, "
                "which can be tuned on Hopper and on AMD"
            )
        from vllm.model_executor.layers.fused_moe.oracle import mxfp4

        hidden, inner = mxfp4.mxfp4_round_up_hidden_size_and_intermediate_size(
            mxfp4.Mxfp4MoeBackend.TRITON, shape.hidden, shape.inner
        )
        return replace(shape, hidden=hidden, inner=inner)

    def layer(self, shape: Shape, device: Device) -> Layer:
        from stallscope.tuning.families.ogs.layer import OgsLayer

        return OgsLayer(shape, self.knobs(device)["num_warps"])

    def serve(self, dispatcher: Dispatcher) -> None:
        from stallscope.tuning.families.ogs.serving import serve

        serve(dispatcher, {part: layouts_in(dispatcher.table, part) for part in self.parts})
