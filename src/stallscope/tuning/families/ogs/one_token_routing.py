"""Routes a single token in one kernel.

Triton takes four to choose the experts and sort the rows by them. One token's rows need no sort.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton_kernels.routing import ExptData, GatherIndx, RoutingData, ScatterIndx
from triton_kernels.topk_details._topk_forward import streaming_topk

from stallscope.tuning.families.family import Tensor

_HEIGHTS = (16, 32, 64, 128, 256)
_LANES = 32


def can_route(logits: Tensor, per_token: int) -> bool:
    tokens, experts = logits.shape
    return bool(tokens == 1 and experts >= _LANES and (experts * per_token).bit_count() == 1)


def route_one(logits: Tensor, per_token: int) -> tuple[Any, Any, Any]:
    """As `triton_kernels.routing.routing`, with the softmax over the chosen experts."""
    experts = logits.shape[1]
    gates = logits.new_empty(per_token)
    counts, starts, blocks, order = logits.new_empty((4, 2 * experts), dtype=torch.int32)
    _route_one_token[(1,)](
        logits, gates, counts, starts, blocks, order, experts, per_token, _LANES, num_warps=1
    )
    counts, starts = counts[:experts], starts[: experts + 1]
    blocks, order = blocks[:per_token], order[:per_token]
    # An expert's one row fills one block of any height.
    layout = ExptData(
        counts, starts, dict.fromkeys(_HEIGHTS, starts), dict.fromkeys(_HEIGHTS, blocks)
    )
    routing = RoutingData(gates, counts, experts, per_token, layout)
    return routing, GatherIndx(order, order), ScatterIndx(order, order)


@triton.jit  # type: ignore[untyped-decorator]
def _route_one_token(  # type: ignore[no-untyped-def]
    logits,
    gates,
    counts,
    starts,
    blocks,
    order,
    experts: tl.constexpr,
    per_token: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    token, place = tl.arange(0, 1), tl.arange(0, per_token)[None, :]
    # Triton's own choice, so that ties fall the same way. It lists the experts in rising order.
    values, chosen = streaming_topk(
        logits, 0, experts, token, token[:, None] == 0, experts, per_token, lanes
    )
    chosen, expert = chosen.to(tl.int32), tl.arange(0, 2 * experts)
    tl.store(gates + place, tl.softmax(values.to(tl.float32), dim=1, keep_dims=True))
    tl.store(blocks + place, chosen)
    tl.store(order + place, place)
    tl.store(counts + expert, tl.sum((chosen == expert[:, None]).to(tl.int32), 1))
    tl.store(starts + expert, tl.sum((chosen < expert[:, None]).to(tl.int32), 1))
