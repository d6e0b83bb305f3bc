"""Batches as a server sees them, and what a layer should make of them."""

from dataclasses import dataclass

import torch

from stallscope.run.tuning import Shape
from stallscope.tuning.families.family import Layer, Tensor

# The most that a candidate may be from the reference, as a multiple of the default.
TIMES_DEFAULT = 1.5

# Of each expert's popularity, against a token's own taste. The busiest gets about twice its share.
_SKEW = 0.3
_UNCHOSEN = -8.0


@dataclass(frozen=True)
class Batch:
    x: Tensor
    logits: Tensor
    chosen: Tensor


def random_batch(shape: Shape, tokens: int) -> Batch:
    """The logits have no ties, which two routers might break in two ways."""
    taste = torch.randn(tokens, shape.experts) + _SKEW * torch.randn(shape.experts)
    chosen = taste.topk(shape.per_token).indices
    ranked = torch.linspace(2, 1, shape.per_token).expand(tokens, -1)
    logits = torch.full_like(taste, _UNCHOSEN).scatter(1, chosen, ranked)
    return Batch(torch.randn(tokens, shape.hidden).bfloat16(), logits.bfloat16(), chosen)


def reference(layer: Layer, batch: Batch) -> Tensor:
    x, gates = batch.x.float(), batch.logits.float().gather(1, batch.chosen).softmax(1)
    result = torch.zeros_like(x)
    for index in batch.chosen.unique().tolist():
        token, place = (batch.chosen == index).nonzero(as_tuple=True)
        result[token] += gates[token, place, None] * layer.expert(index, x[token])
    return result


def distance(found: Tensor, expected: Tensor) -> float:
    """Of the worst token, as a share of its result. No number counts as all of it."""
    shares = (found.float() - expected).norm(dim=1) / expected.norm(dim=1)
    return float(shares.nan_to_num(1.0).clamp(max=1.0).max())
