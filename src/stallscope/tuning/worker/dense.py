"""Checks and times the kernel of a dense projection, beside cuBLAS."""

import math
from functools import partial

import torch

from stallscope.run.tuning import Config, DenseTiming, Fault
from stallscope.tuning.dense import WARPS, Matrix
from stallscope.tuning.families.decode.dense import multiply
from stallscope.tuning.families.family import Tensor
from stallscope.tuning.worker.graphs import Graphs, alternate
from stallscope.tuning.worker.inputs import TIMES_DEFAULT, distance

_CALLS = 32


def time_dense(graphs: Graphs, matrix: Matrix, tokens: int, least_bytes: int) -> list[DenseTiming]:
    """The default comes first. `least_bytes` of other weights are read between two uses of one."""
    with torch.device("cuda"):
        count = min(math.ceil(least_bytes / (2 * matrix.rows * matrix.depth)) + 1, _CALLS)
        stack = torch.randn(count, *matrix, dtype=torch.bfloat16).mul_(matrix.depth**-0.5)
        source, bias = (
            torch.randn(tokens, matrix.depth).bfloat16(),
            torch.randn(matrix.rows).bfloat16(),
        )
    x, out = -source, source.new_empty(tokens, matrix.rows)

    def run(warps: int, weights: Tensor) -> Tensor:
        # As a norm does in a server. Without it, launches would overlap more than they do there.
        torch.neg(source, out=x)
        if not warps:
            return torch.addmm(bias, x, weights.T, out=out)
        multiply(bias, x, weights.T, out, warps)
        return out

    expected, errors = x.float() @ stack[0].float().T + bias, {}
    for warps in (0, *WARPS):
        out.fill_(torch.nan)
        errors[warps] = distance(run(warps, stack[0]), expected)
    calls = ([partial(run, warps, stack[n % count]) for n in range(_CALLS)] for warps in errors)
    rounds = [tuple(us) for us in alternate(list(map(graphs.capture, calls)))]

    def timing(warps: int, us: tuple[float, ...]) -> DenseTiming:
        config: Config = {matrix.knob: warps} if warps else {}
        if errors[warps] > TIMES_DEFAULT * errors[0]:
            return DenseTiming(
                tokens, config, error=errors[warps], fault=Fault.WRONG, matrix=str(matrix)
            )
        return DenseTiming(tokens, config, us, rounds[0], errors[warps], matrix=str(matrix))

    return list(map(timing, errors, rounds))
