"""vLLM's `fused_moe_kernel`. Its config files give both projections one tile."""

import importlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from stallscope.run.tuning import Config, Device, Range, Shape, Table, range_at
from stallscope.tuning.families.family import (
    FP8_BLOCKS,
    PLAIN,
    WEIGHT_BYTES,
    Dispatcher,
    Family,
    Knobs,
    Layer,
    Tensor,
    tallest_block,
)

_PACKAGE = "vllm.model_executor.layers.fused_moe"
_FOLDER, _FOLDER_VARIABLE = "fused_moe", "VLLM_TUNED_CONFIG_FOLDER"
_SCALE_BLOCK = 128
# vLLM's name for the type, and the block of its scales.
_TYPES = {PLAIN: (None, None), FP8_BLOCKS: ("fp8_w8a8", [_SCALE_BLOCK, _SCALE_BLOCK])}
# vLLM's choice no longer changes beyond this.
_LAST_CHANGE_TOKENS = 2**16
_MOST_SUMS_IN_A_THREAD = 256


class FusedMoe(Family):
    name = "fused_moe"
    weights = tuple(_TYPES)
    parts = {"": 3}  # noqa: RUF012

    def knobs(self, device: Device) -> Knobs:
        knobs = {
            "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
            "BLOCK_SIZE_N": (32, 64, 128, 256),
            "BLOCK_SIZE_K": (32, 64, 128, 256),
            "GROUP_SIZE_M": (1, 16, 64),
            "num_warps": (2, 4, 8),
            "num_stages": (2, 3, 4, 5, 6),
        }
        if device.arch.startswith("gfx"):
            knobs |= {"num_stages": (1, 2), "waves_per_eu": (0, 1, 2, 4)}
        if device.arch.startswith("gfx9"):
            knobs |= {"matrix_instr_nonkdim": (16, 32), "kpack": (1, 2)}
        return knobs

    def fits(self, tile: Config, part: str, tokens: int, shape: Shape, device: Device) -> bool:
        m, n, k = (tile[f"BLOCK_SIZE_{axis}"] for axis in "MNK")
        buffers = max(tile["num_stages"] - 1, 1)
        return bool(
            m <= tallest_block(tokens, shape)
            and m >= tile.get("matrix_instr_nonkdim", 0)
            and buffers * (m + n) * k * WEIGHT_BYTES[shape.weights] <= device.shared_bytes
            and m * n <= _MOST_SUMS_IN_A_THREAD * 32 * tile["num_warps"]
            and (shape.weights == PLAIN or k <= _SCALE_BLOCK)
        )

    def files(self, table: Table) -> dict[str, object]:
        """vLLM takes the nearest size however far it is, so both ends of every range are listed."""
        ranges = (*table.tuned, *table.defaults)
        ends = {one.min_tokens + step for one in ranges for step in (-1, 0)}
        ends |= {one.max_tokens + step for one in ranges if one.max_tokens for step in (0, 1)}

        def config(tokens: int) -> Config:
            default, tuned = (range_at(some, tokens) for some in (table.defaults, table.tuned))
            return {**((default and default.config) or {}), **((tuned and tuned.config) or {})}

        document = {str(tokens): config(tokens) for tokens in sorted(ends - {0})}
        return {f"{_FOLDER}/{_file_name(table)}": document}

    def variables(self, folder: Path) -> dict[str, str]:
        return {_FOLDER_VARIABLE: str(folder / _FOLDER)}

    def padded(self, shape: Shape, device: Device) -> Shape:
        return shape

    def layer(self, shape: Shape, device: Device) -> Layer:
        return _Layer(shape)

    def defaults(self, shape: Shape) -> tuple[Range, ...]:
        sizes, ranges = range(1, _LAST_CHANGE_TOKENS + 1), []
        for config, alike in itertools.groupby(sizes, lambda tokens: _default(shape, tokens)):
            span = list(alike)
            ranges.append(Range(span[0], span[-1] if span[-1] < sizes[-1] else None, config))
        return tuple(ranges)

    def serve(self, dispatcher: Dispatcher) -> None:
        """vLLM reads the file itself. This checks, before it does, that the table fits."""
        callers: list[Any] = [
            importlib.import_module(f"{_PACKAGE}.{name}")
            for name in ("fused_moe", "experts.triton_moe")
        ]
        choose = callers[0].try_get_optimal_moe_config

        def check(
            up: Sequence[int],
            down: Sequence[int],
            top_k: int,
            dtype: str | None,
            tokens: int,
            block_shape: list[int] | None = None,
        ) -> None:
            kinds = (kind for kind, known in _TYPES.items() if known == (dtype, block_shape))
            kind = next(kinds, str(dtype)) + ", ungated" * (up[1] != 2 * down[2])
            if dispatcher.accepts(Shape(down[0], top_k, down[1], down[2], kind)):
                dispatcher.tile("", tokens)

        def guarded(*arguments: Any, **named: Any) -> Any:
            try:
                check(*arguments, **named)
            except Exception as error:
                dispatcher.give_up(error)
            return choose(*arguments, **named)

        for caller in callers:
            caller.try_get_optimal_moe_config = guarded


def _file_name(table: Table) -> str:
    shape, device = table.target.shape, table.target.device.replace(" ", "_").replace("/", "_")
    dtype, block = _TYPES[shape.weights]
    device = "NVIDIA_H200" if "H200" in device.split("_") else device
    kind = f",dtype={dtype},block_shape={block}".replace(" ", "") if dtype else ""
    return f"E={shape.experts},N={shape.inner},device_name={device}{kind}.json"


def _default(shape: Shape, tokens: int) -> Config:
    from vllm.model_executor.layers.fused_moe.fused_moe import try_get_optimal_moe_config

    up = shape.experts, 2 * shape.inner, shape.hidden
    down, (dtype, block) = (shape.experts, shape.hidden, shape.inner), _TYPES[shape.weights]
    return dict(try_get_optimal_moe_config(up, down, shape.per_token, dtype, tokens, block))


class _Layer:
    def __init__(self, shape: Shape) -> None:
        import torch
        from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
        from vllm.platforms import current_platform

        self._shape, self._quantisation = shape, None
        sides = (2 * shape.inner, shape.hidden), (shape.hidden, shape.inner)
        self._weights: list[Tensor] = []
        self._scales: list[Tensor] = []
        for rows, columns in sides:
            values = torch.randn(shape.experts, rows, columns, dtype=torch.bfloat16)
            if shape.weights == PLAIN:
                self._weights.append(values.mul_(columns**-0.5))
                continue
            blocks = -(-rows // _SCALE_BLOCK), -(-columns // _SCALE_BLOCK)
            self._weights.append(values.to(current_platform.fp8_dtype()))
            self._scales.append((0.5 + torch.rand(shape.experts, *blocks)) * columns**-0.5)
        if self._scales:
            block = _TYPES[shape.weights][1]
            self._quantisation = fp8_w8a8_moe_quant_config(*self._scales, block_shape=block)

    def run(self, x: Tensor, logits: Tensor, config: Config) -> Tensor:
        from vllm.model_executor.layers.fused_moe import fused_experts, fused_topk, override_config

        gates, chosen, _ = fused_topk(x, logits, self._shape.per_token, renormalize=True)
        # It does not restore itself after an error, so it is entered for the default as well.
        with override_config(config or None):
            return fused_experts(x, *self._weights, gates, chosen, quant_config=self._quantisation)

    def prepared(
        self, part: str, x: Tensor, logits: Tensor
    ) -> tuple[Callable[[Config], object], Config]:
        from vllm.model_executor.layers.fused_moe import override_config

        with override_config(None):
            return lambda config: self.run(x, logits, config), _default(self._shape, len(x))

    def expert(self, index: int, x: Tensor) -> Tensor:
        up, down = (self._matrix(which, index) for which in (0, 1))
        gate, linear = (x @ up.T).chunk(2, dim=1)
        return (gate * gate.sigmoid() * linear) @ down.T

    def _matrix(self, which: int, index: int) -> Tensor:
        values = self._weights[which][index].float()
        if not self._scales:
            return values
        scales = self._scales[which][index].repeat_interleave(_SCALE_BLOCK, 0)
        return values * scales.repeat_interleave(_SCALE_BLOCK, 1)[: len(values), : values.shape[1]]
