"""Has a vLLM server follow a table for `matmul_ogs`."""

import importlib
from collections.abc import Collection, Mapping
from typing import Any

from stallscope.run.tuning import MAX_TOKENS, Config, Shape, range_at
from stallscope.tuning.dense import matrices_in
from stallscope.tuning.families.decode.knobs import own_knobs
from stallscope.tuning.families.family import MXFP4, Dispatcher, Tensor
from stallscope.tuning.families.ogs.hooks import Call, hooks
from stallscope.tuning.families.ogs.layouts import Copies
from stallscope.tuning.families.tiles import ONE_TOKEN_ROUTING, sides


def serve(dispatcher: Dispatcher, layouts: Mapping[str, Collection[int]]) -> None:
    loader: Any = importlib.import_module("vllm.model_executor.layers.fused_moe.oracle.mxfp4")
    swizzle, shape = loader._swizzle_mxfp4, dispatcher.table.target.shape
    most_tokens = max((span.max_tokens or MAX_TOKENS for span in dispatcher.table.tuned), default=0)
    accepted, copies = False, Copies(dispatcher.reloads)

    def load(values: Tensor, scales: Tensor, *arguments: Any, **named: Any) -> Any:
        def own(values: Tensor, scales: Tensor) -> Any:
            return swizzle(values, scales, *arguments, **named)

        try:
            found = (*values.shape[:-1], 2 * values.shape[-1])
            parts = [part for part in layouts if found == (shape.experts, *sides(part, shape))]
            return copies.load(own, values, scales, {n for part in parts for n in layouts[part]})
        except Exception as error:
            dispatcher.give_up(error)
        return own(values, scales)

    def choose(call: Call) -> Config:
        nonlocal accepted
        # A prefill may be bound by the host, so it pays for no check.
        if accepted and call.tokens > most_tokens:
            return {}
        if call.part == "up":
            experts, hidden, both = call.weights.shape
            found = Shape(experts, call.routing.n_expts_act, hidden, both // 2, MXFP4)
            # With LoRA, vLLM calls the kernel in another way, which was not tuned.
            accepted = "fused_activation" in call.options and dispatcher.accepts(found)
        span = range_at(dispatcher.table.table, call.tokens)
        if accepted and span and own_knobs(span.config):
            dispatcher.tell(call.tokens, False, "vLLM routes apart from the experts in this server")
        return dispatcher.tile(call.part, call.tokens) if accepted else {}

    if any(own_knobs(span.config) for span in dispatcher.table.table):
        from stallscope.tuning.families.decode.serving import take_over

        take_over(hooks().engine, dispatcher)
    if any(matrices_in(span.config) for span in dispatcher.table.table):
        from stallscope.tuning.families.decode import dense

        dense.take_over(dispatcher)
    first = range_at(dispatcher.table.table, 1)
    one_token = bool(first and first.config and first.config.get(ONE_TOKEN_ROUTING))
    hooks().follow(choose, lambda: accepted and one_token, dispatcher.give_up)
    loader._swizzle_mxfp4 = load
