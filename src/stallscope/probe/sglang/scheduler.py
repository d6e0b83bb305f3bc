"""Hooks around SGLang's scheduler, which its normal and its overlap loop both call."""

from collections.abc import Container
from time import monotonic_ns
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

from stallscope.probe.collector import Hook
from stallscope.probe.steps import ARRIVAL, BATCH, REPEAT, RESULTS, ScheduledSteps
from stallscope.run.probe_tables import Setting
from stallscope.run.tables import UNKNOWN

_SAME_NAME = (
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
)
_GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")
# What SGLang makes of a `top_k` that is not set.
_TOP_K_ALL = 1 << 30


class Steps(ScheduledSteps):
    """Steps have the scheduler's own numbers, on which all ranks agree."""

    def __init__(self, scheduler: Any, context: Any) -> None:
        super().__init__()
        self._scheduler, self._context = scheduler, context
        self._present: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._retracted: list[str] = []
        self._lacks_kv = False
        self._drafts = 0

    def attach(self) -> None:
        scheduler = self._scheduler
        self._in_flight.clear()
        if not scheduler.spec_algorithm.is_none():
            self._drafts = (self._context.get_spec().speculative_num_draft_tokens or 1) - 1
        self.hook(scheduler, "_add_request_to_queue", self._wrap_queue)
        self.hook(scheduler, "process_batch_result", self._wrap_results)
        self.hook(scheduler, "get_next_batch_to_run", self._wrap_schedule)

    def present(self) -> Container[str]:
        return self._present

    def settings(self) -> dict[Setting, int]:
        scheduler, context = self._scheduler, self._context
        graphs = context.get_exec().graph
        eager = graphs.disable_decode_cuda_graph or graphs.cuda_graph_backend_decode == "disabled"
        return {
            Setting.SLOTS: scheduler.get_max_running_requests(),
            Setting.STEP_TOKENS: scheduler.chunked_prefill_size or scheduler.max_prefill_tokens,
            Setting.KV_TOKENS: scheduler.max_total_num_tokens,
            Setting.OVERLAP: context.get_schedule().launches_before_result,
            Setting.EAGER: eager,
            Setting.MIXED_STEPS: scheduler.is_mixed_chunk,
            Setting.PIPELINE_STAGES: context.get_parallel().pp_size,
        }

    def _wrap_queue(self, original: Hook) -> Hook:
        def add_request_to_queue(*args: Any, **kwargs: Any) -> Any:
            with self.guarded():
                request = args[0]
                if request.is_retracted:
                    self._retracted.append(request.rid)
                elif self._present.get(request.rid) is not request:
                    self._present[request.rid] = request
                    answers = request.sampling_params.max_new_tokens != 0
                    facts = request.rid, len(request.origin_input_ids), _sampling(request), answers
                    self.buffer.append((ARRIVAL, None, monotonic_ns(), facts))
            return original(*args, **kwargs)

        return add_request_to_queue

    # The next two run in every step, so they only note what they see, and use no `with`.

    def _wrap_schedule(self, original: Hook) -> Hook:
        scheduler, note = self._scheduler, self.buffer.append
        grammars = scheduler.grammar_manager
        decoding: list[Any] | None = None

        def get_next_batch_to_run(*args: Any, **kwargs: Any) -> Any:
            nonlocal decoding
            start_ns = monotonic_ns()
            plan = original(*args, **kwargs)
            try:
                batch = plan.batch_to_run
                # An engine with nothing to do may run empty batches, to keep up with the others.
                if batch is None or not batch.reqs:
                    decoding = None
                    return plan
                number, decodes = scheduler.forward_ct + 1, batch.forward_mode.is_decode()
                waiting = len(scheduler.waiting_queue) + len(grammars.grammar_queue)
                if decodes and batch.reqs == decoding and not (waiting or self._retracted):
                    self._lacks_kv = False
                    note((REPEAT, number, start_ns, monotonic_ns()))
                else:
                    if decoding is None:
                        # Some may have come while the probe was not recording.
                        self._present.update((request.rid, request) for request in batch.reqs)
                    decoding = list(batch.reqs) if decodes and not self._drafts else []
                    facts = *self._members(batch, decodes), *self._unscheduled(plan, waiting)
                    note((BATCH, number, start_ns, (monotonic_ns(), *facts)))
            except Exception as error:
                self.fail(error)
            return plan

        return get_next_batch_to_run

    def _wrap_results(self, original: Hook) -> Hook:
        note = self.buffer.append

        def process_batch_result(*args: Any, **kwargs: Any) -> Any:
            start_ns = monotonic_ns()
            result = original(*args, **kwargs)
            try:
                note((RESULTS, args[0].forward_iter, start_ns, monotonic_ns()))
            except Exception as error:
                self.fail(error)
            return result

        return process_batch_result

    def _members(
        self, batch: Any, decodes: bool
    ) -> tuple[dict[str, int], dict[str, range], set[str]]:
        """Each request's scheduled tokens and draft tokens, and the requests in prefill."""
        names = [request.rid for request in batch.reqs]
        if decodes:
            drafts = dict.fromkeys(names, range(self._drafts))
            return dict.fromkeys(names, 1 + self._drafts), drafts, set()
        prefilling = set(names) - {request.rid for request in batch.decoding_reqs or ()}
        return dict(zip(names, batch.extend_lens, strict=False)), {}, prefilling

    def _unscheduled(self, plan: Any, waiting: int) -> tuple[list[str], int, float, bool]:
        scheduler = self._scheduler
        retracted, self._retracted = self._retracted, []
        # Once a request did not fit the KV cache, none is admitted until one leaves the batch.
        still = self._lacks_kv and plan.running_batch.batch_is_full
        self._lacks_kv = bool(waiting and (scheduler.prefill_admission_no_token or still))
        pools = scheduler.pool_stats_observer
        usage = float(pools.get_pool_stats().get_max_pool_usage()) if waiting else UNKNOWN
        return retracted, waiting, usage, self._lacks_kv


def _sampling(request: Any) -> SimpleNamespace:
    """Named as in the `sequences` table. SGLang turns a temperature of 0 into `top_k` 1."""
    given = request.sampling_params
    logprobs = request.logprob.top_logprobs_num if request.return_logprob else None
    of_prompt = 0 <= request.logprob_start_len < len(request.origin_input_ids) - 1
    return SimpleNamespace(
        **{name: getattr(given, name, None) for name in _SAME_NAME},
        temperature=0 if given.top_k == 1 else given.temperature,
        top_k=0 if given.top_k in (1, _TOP_K_ALL) else given.top_k,
        logprobs=logprobs,
        prompt_logprobs=logprobs if of_prompt else None,
        structured_outputs=any(getattr(given, name, None) for name in _GRAMMARS),
    )
