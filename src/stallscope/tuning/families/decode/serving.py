"""Puts the kernel in the place of vLLM's layer, for the batches that a table gives it."""

import functools
import inspect
from typing import Any

from stallscope.errors import InputError
from stallscope.run.tuning import Shape, range_at
from stallscope.tuning.configs import spelled
from stallscope.tuning.families.decode.kernel import NAME, kernel_for, weights_of
from stallscope.tuning.families.decode.knobs import MOST_TOKENS, own_knobs
from stallscope.tuning.families.family import MXFP4, Dispatcher, Tensor

# Any other argument must have its default, since the kernel would ignore it.
_READ = ("hidden_states", "w1", "w2", "gating_output", "topk", "quant_config", "global_num_experts")


def take_over(engine: Any, dispatcher: Dispatcher) -> None:
    forward, shape = engine.triton_kernel_moe_forward, dispatcher.table.target.shape
    signature, ranges = inspect.signature(forward), dispatcher.table.table
    usual = {name: one.default for name, one in signature.parameters.items()}
    usual["renormalize"] = True
    # Now, before vLLM sizes its cache or captures a graph.
    for knobs in filter(None, (own_knobs(span.config) for span in ranges)):
        kernel_for(shape, **knobs)

    def decode(given: dict[str, Any]) -> Tensor | None:
        x, up, down, logits, per_token, quantisation = (given[name] for name in _READ[:-1])
        span = range_at(ranges, len(x))
        if not (knobs := own_knobs(span.config if span else None)):
            return None
        experts, hidden, both = up.shape
        if not dispatcher.accepts(Shape(experts, per_token, hidden, both // 2, MXFP4)):
            return None
        if others := [n for n, value in given.items() if n not in _READ and value is not usual[n]]:
            raise InputError(f"{NAME} cannot follow this server's {others[0]}")
        weights = weights_of(up, down, quantisation)
        result = kernel_for(shape, **knobs)(x, logits, weights, _padding(len(x)))
        dispatcher.tell(len(x), True, f"{NAME} ran with {spelled(knobs)}")
        return result

    @functools.wraps(forward)
    def decode_or_forward(*arguments: Any, **named: Any) -> Tensor:
        try:
            # To bind the arguments takes time that a prefill would feel.
            if len(arguments[0] if arguments else named[_READ[0]]) <= MOST_TOKENS:
                result = decode(signature.bind(*arguments, **named).arguments)
                if result is not None:
                    return result
        except Exception as error:
            dispatcher.give_up(error)
        return forward(*arguments, **named)

    engine.triton_kernel_moe_forward = decode_or_forward


def _padding(tokens: int) -> Tensor | None:
    """The rows that only fill up a graph's batch. vLLM 0.26 does not offer them."""
    from vllm.model_executor.layers.fused_moe.router import base_router

    mask_of = getattr(base_router, "get_moe_padding_mask", None)
    return mask_of(tokens) if mask_of else None
