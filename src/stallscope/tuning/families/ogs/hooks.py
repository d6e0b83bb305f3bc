"""Gives one call of `matmul_ogs` its tile. The search and the server use the same code."""

import dataclasses
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from stallscope.errors import InputError
from stallscope.run.tuning import Config
from stallscope.tuning.families.family import Tensor
from stallscope.tuning.families.ogs.wide_sum import sum_widely
from stallscope.tuning.families.tiles import WARP_COLUMNS, warps_of

FLAGS = ("block_m", "block_n", "block_k", "split_k", "num_warps", "num_stages", "group_m")
COMPILER_OPTIONS = ("waves_per_eu", "matrix_instr_nonkdim", "kpack", "maxnreg")
# How vLLM says that it runs the kernels that it bundles: in 0.26, and from 0.33 at the latest.
_BUNDLED = (("use_legacy_triton_kernels", True), ("triton_kernels_version", "3.5.1"))


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of one call."""

    x: Tensor
    weights: Any
    bias: Tensor
    routing: Any
    options: dict[str, Any]

    @property
    def part(self) -> str:
        return "down" if self.options.get("gather_indx") is None else "up"

    @property
    def tokens(self) -> int:
        """The kernel counts rows, of which a token has one for each of its experts."""
        return len(self.x) // (int(self.routing.n_expts_act) if self.part == "down" else 1)


class Hooks:
    def __init__(self) -> None:
        self.engine: Any = importlib.import_module(
            "vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe"
        )
        if not any(getattr(self.engine, name, None) == value for name, value in _BUNDLED):
            raise InputError(
                "this vLLM does not run the triton_kernels 3.5.1 that 0.26 to 0.36 bundle, which "
                "is the only one known; one that is installed beside vLLM takes its place"
            )
        library: Any = importlib.import_module("triton_kernels.matmul_ogs")
        self._own_flags: Any = None
        self._tile: Config = {}
        self._router: Any = importlib.import_module("triton_kernels.routing")
        self._matmul, self._route = self.engine.matmul_ogs, self._router.routing
        self._make_flags, library.make_opt_flags = library.make_opt_flags, self._flags
        self._reduce, library.reduce_grouped = library.reduce_grouped, self._sum

    @property
    def default(self) -> Config:
        """What the engine itself chose for the last call without a tile."""
        tile = {name: getattr(self._own_flags, name) for name in FLAGS}
        return tile | {"wide_sum": 0, **self._own_flags.target_kernel_kwargs}

    def follow(
        self,
        choose: Callable[[Call], Config],
        one_token: Callable[[], bool],
        failed: Callable[[Exception], None] | None = None,
    ) -> None:
        """From now on `choose` gives each call its tile, and `one_token` may shorten the routing.

        With `failed`, a tile that does not compile or launch gives way to the default.
        """
        from stallscope.tuning.families.ogs.one_token_routing import can_route, route_one

        def matmul(x: Tensor, weights: Any, bias: Tensor, routing: Any, **options: Any) -> Tensor:
            call = Call(x, weights, bias, routing, options)
            if tile := choose(call):
                try:
                    return self.call(call, tile)
                except Exception as error:
                    if not failed:
                        raise
                    failed(error)
            return self._matmul(x, weights, bias, routing, **options)

        def route(logits: Tensor, per_token: int, **options: Any) -> Any:
            if not any(options.values()) and can_route(logits, per_token) and one_token():
                return route_one(logits, per_token)
            return self._route(logits, per_token, **options)

        self.engine.matmul_ogs, self._router.routing = matmul, route

    def call(self, call: Call, tile: Config) -> Tensor:
        options, precision = call.options, call.options["precision_config"]
        if tile and (layouts := getattr(precision.weight_scale, "layouts", None)):
            warps = warps_of(tile)
            tile = {"num_warps": warps, "block_n": WARP_COLUMNS * warps} | tile
            precision = dataclasses.replace(precision, weight_scale=layouts[warps])
            options = options | {"precision_config": precision}
        with self._using(tile):
            return self._matmul(call.x, call.weights, call.bias, call.routing, **options)

    @contextmanager
    def _using(self, tile: Config) -> Iterator[None]:
        self._tile = tile
        try:
            yield
        finally:
            self._tile = {}

    def _flags(self, *arguments: Any, **named: Any) -> Any:
        """Triton's own constraints refuse `block_n` on NVIDIA, so its result is edited."""
        flags, tile = self._make_flags(*arguments, **named), self._tile
        if not tile:
            self._own_flags = flags
            return flags
        changes = {name: tile[name] for name in FLAGS if name in tile}
        options = {name: tile[name] for name in COMPILER_OPTIONS if tile.get(name)}
        return dataclasses.replace(
            flags,
            **changes,
            fused_scatter=flags.fused_scatter and changes.get("split_k", 1) == 1,
            target_kernel_kwargs=flags.target_kernel_kwargs | options,
        )

    def _sum(self, x: Tensor, rows: Tensor, out: Tensor, *arguments: Any, **named: Any) -> Any:
        if not self._tile.get("wide_sum") or (rows is None and len(x) == 1):
            return self._reduce(x, rows, out, *arguments, **named)
        _, activation, _ = arguments
        sum_widely(x, rows, out, activation)
        return out, None


@cache
def hooks() -> Hooks:
    return Hooks()
