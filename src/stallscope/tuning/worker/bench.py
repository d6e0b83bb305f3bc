"""Checks and times configurations on a stack of layers that is too large for the L2 cache."""

import itertools
import math
import statistics
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from triton.errors import TritonError

from stallscope.errors import InputError
from stallscope.run.tuning import Config, Device, Fault, Shape, Size
from stallscope.tuning.families.family import WEIGHT_BYTES, Family, Layer, Tensor
from stallscope.tuning.worker.compiling import compile_for
from stallscope.tuning.worker.graphs import Graphs, alternate
from stallscope.tuning.worker.inputs import TIMES_DEFAULT, Batch, distance, random_batch, reference
from stallscope.tuning.worker.protocol import (
    Check,
    Compare,
    Compile,
    Describe,
    Outcome,
    Screen,
    TimeDense,
    in_brief,
)
from stallscope.units import counted

# The weights read between two uses of the same ones, as a multiple of the L2 cache.
_TIMES_L2 = 3
_MOST_LAYERS = 16
# A layer also keeps its plain weights, and making it takes room.
_MEMORY_SHARE = 0.25
_FEWEST_CALLS, _MOST_CALLS, _ROWS_IN_A_GRAPH = 4, 16, 2048
_CLEARLY_SLOWER = 1.1
# Rounding to 16 bits moves a result by about 0.4%, and a wrong tile by far more.
_LEAST_LIMIT = 0.01
_FARTHEST_DEFAULT = 0.15


class Bench:
    def __init__(self, family: Family, shape: Shape, device: Device, compilers: int) -> None:
        torch.set_default_device("cuda")
        torch.set_grad_enabled(False)
        torch.manual_seed(0)
        self._family, self._shape, self._compilers = family, shape, compilers
        self._graphs = Graphs()
        self._bytes_per_s = self._graphs.bytes_per_s()
        self._matrix_bytes = shape.hidden * shape.inner * WEIGHT_BYTES[shape.weights]
        least_read = min(family.parts.values()) * shape.per_token * self._matrix_bytes
        self._past_l2_bytes = _TIMES_L2 * device.l2_bytes
        wanted = math.ceil(self._past_l2_bytes / least_read)
        room = (
            _MEMORY_SHARE * torch.cuda.mem_get_info()[0] / (3 * shape.experts * self._matrix_bytes)
        )
        count = max(min(wanted, _MOST_LAYERS, int(room)), 2)
        self._layers = [family.layer(shape, device) for _ in range(count)]
        # From here on the engine's code must make its tensors where it does in a server.
        torch.set_default_device(None)
        self._screened = lru_cache(64)(partial(self._batches, 1))
        self._prepared = lru_cache(64)(self._prepare)
        self._examples = lru_cache(64)(self._work_out)
        self._limit = lru_cache(64)(self._error_limit)

    def answer(self, request: Compile | Describe | Screen | Check | Compare | TimeDense) -> object:
        match request:
            case Compile(jobs):
                calls = [partial(self._run, *self._screened(n)[0], config) for n, config in jobs]
                return compile_for(calls, self._compilers)
            case Describe(tokens):
                return self._describe(tokens)
            case Check(tokens, config):
                return self._check(tokens, config)
            case Screen():
                return self._screen(request)
            case Compare(tokens, configs):
                return self._compare(tokens, configs)
            case TimeDense(tokens, matrix):
                from stallscope.tuning.worker.dense import time_dense

                return time_dense(self._graphs, matrix, tokens, self._past_l2_bytes)

    def _describe(self, tokens: int) -> Size:
        experts = statistics.fmean(len(b.chosen.unique()) for _, b in self._screened(tokens))
        matrix_us = 1e6 * experts * self._matrix_bytes / self._bytes_per_s
        parts = self._family.parts
        return Size(
            tokens,
            defaults={part: self._prepared(tokens, part)[0][1] for part in parts},
            floors_us={part: matrices * matrix_us for part, matrices in parts.items()},
        )

    def _check(self, tokens: int, config: Config) -> Outcome:
        limit = self._limit(tokens)
        try:
            error = self._error(tokens, config)
        except TritonError as refusal:
            return Outcome(fault=Fault.NO_LAUNCH, detail=in_brief(refusal))
        if error > limit:
            detail = f"{error:.1%} from the reference, where {limit:.1%} is allowed"
            return Outcome(error=error, fault=Fault.WRONG, detail=detail)
        return Outcome(error=error)

    def _screen(self, request: Screen) -> Outcome:
        if (checked := self._check(request.tokens, request.config)).fault:
            return checked
        prepared = self._prepared(request.tokens, request.part)
        graph = self._graphs.capture([partial(call, request.config) for call, _ in prepared])
        if (us := graph.us(1)) < _CLEARLY_SLOWER * (request.best_us or us):
            us = graph.us(7)
        return Outcome(us=us, error=checked.error)

    def _compare(self, tokens: int, configs: list[Config]) -> list[list[float]]:
        """On other batches than those that the configurations were chosen for."""
        batches, graphs = self._batches(2, tokens), []
        for config in configs:
            self._run(*batches[0], config)
            graphs.append(self._graphs.capture([partial(self._run, *b, config) for b in batches]))
        return alternate(graphs)

    def _run(self, layer: Layer, batch: Batch, config: Config) -> Tensor:
        return layer.run(batch.x, batch.logits, config)

    def _batches(self, seed: int, tokens: int) -> list[tuple[Layer, Batch]]:
        calls = _ROWS_IN_A_GRAPH // (tokens * self._shape.per_token)
        layers = itertools.cycle(self._layers)
        torch.manual_seed(1000 * tokens + seed)
        with torch.device("cuda"):
            return [
                (next(layers), random_batch(self._shape, tokens))
                for _ in range(min(max(calls, _FEWEST_CALLS), _MOST_CALLS))
            ]

    def _prepare(self, tokens: int, part: str) -> list[tuple[Callable[[Config], object], Config]]:
        return [layer.prepared(part, b.x, b.logits) for layer, b in self._screened(tokens)]

    def _work_out(self, tokens: int) -> list[tuple[Layer, Batch, Tensor]]:
        """Two, so that what a kernel leaves unwritten is the other's result and not its own."""
        with torch.device("cuda"):
            return [(layer, b, reference(layer, b)) for layer, b in self._screened(tokens)[:2]]

    def _error(self, tokens: int, config: Config) -> float:
        return max(
            distance(self._run(layer, batch, config), expected)
            for layer, batch, expected in self._examples(tokens)
        )

    def _error_limit(self, tokens: int) -> float:
        """A layer that quantises its inputs is far from the reference by default."""
        if (error := self._error(tokens, {})) > _FARTHEST_DEFAULT:
            raise InputError(
                f"the engine's own {self._family.name} is {error:.0%} from the reference at "
                f"{counted(tokens, 'token')}, so no result of it can be checked"
            )
        return max(TIMES_DEFAULT * error, _LEAST_LIMIT)
