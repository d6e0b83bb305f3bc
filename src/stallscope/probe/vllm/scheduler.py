"""Hooks around vLLM's scheduler."""

import itertools
import re
from collections.abc import Container
from time import monotonic_ns
from typing import Any

from stallscope.probe.collector import Hook
from stallscope.probe.steps import ARRIVAL, BATCH, REPEAT, RESULTS, ScheduledSteps
from stallscope.probe.vllm import variants
from stallscope.run.probe_tables import Setting
from stallscope.run.tables import UNKNOWN

# Set on a step's batch, which travels to the workers.
STEP_ATTRIBUTE = "stallscope_step"

# With n above 1, each choice is a request of its own, with its index before the id.
_CHOICE_PREFIX = re.compile(r"^\d+_")


class Steps(ScheduledSteps):
    def __init__(self, core: Any) -> None:
        super().__init__()
        self._core = core
        self._numbers = itertools.count()

    def attach(self) -> None:
        self._in_flight.clear()
        # In the thread that receives requests. The scheduler sees them only between two steps.
        self.hook(self._core, "preprocess_add_request", self._wrap_receive)
        self.hook(self._core.scheduler, "update_from_output", self._wrap_update)
        self.hook(self._core.scheduler, "schedule", self._wrap_schedule)

    def present(self) -> Container[str]:
        requests: Container[str] = self._core.scheduler.requests
        return requests

    def request_of(self, name: str) -> str:
        return _CHOICE_PREFIX.sub("", name)

    def settings(self) -> dict[Setting, int]:
        config = self._core.vllm_config
        cache = config.cache_config
        kv_tokens = getattr(cache, variants.KV_TOKENS, None)
        return {
            Setting.SLOTS: config.scheduler_config.max_num_seqs,
            Setting.STEP_TOKENS: config.scheduler_config.max_num_batched_tokens,
            Setting.KV_TOKENS: kv_tokens or cache.num_gpu_blocks * cache.block_size,
            Setting.OVERLAP: bool(config.scheduler_config.async_scheduling),
            Setting.EAGER: config.model_config.enforce_eager,
            Setting.PIPELINE_STAGES: config.parallel_config.pipeline_parallel_size,
        }

    def _wrap_receive(self, original: Hook) -> Hook:
        def preprocess_add_request(*args: Any, **kwargs: Any) -> Any:
            time_ns = monotonic_ns()
            result = original(*args, **kwargs)
            with self.guarded():
                request = result[0]
                facts = request.request_id, request.num_prompt_tokens, request.sampling_params
                self.buffer.append((ARRIVAL, None, time_ns, facts))
            return result

        return preprocess_add_request

    # The next two run in every step, so they only note what they see, and use no `with`.

    def _wrap_schedule(self, original: Hook) -> Hook:
        scheduler, note, numbers = self._core.scheduler, self.buffer.append, self._numbers
        decoding: dict[str, int] | None = None

        def schedule(*args: Any, **kwargs: Any) -> Any:
            nonlocal decoding
            start_ns = monotonic_ns()
            batch = original(*args, **kwargs)
            try:
                tokens = batch.num_scheduled_tokens
                has_all = len(tokens) == len(scheduler.requests)
                waiting = 0 if has_all else scheduler.get_request_counts()[1]
                # Most steps repeat the last. Keeping their batches would cost cache misses.
                if tokens == decoding and not (waiting or batch.preempted_req_ids):
                    batch.stallscope_step = number = next(numbers)
                    note((REPEAT, number, start_ns, monotonic_ns()))
                elif tokens or batch.preempted_req_ids:
                    batch.stallscope_step = number = next(numbers)
                    new = {request.req_id for request in batch.scheduled_new_reqs}
                    plain = tokens and not new and batch.total_num_scheduled_tokens == len(tokens)
                    decoding = tokens if plain else None
                    usage = scheduler.kv_cache_manager.usage if waiting else UNKNOWN
                    members = tokens, batch.scheduled_spec_decode_tokens, new
                    others = batch.preempted_req_ids, waiting, usage
                    note((BATCH, number, start_ns, (monotonic_ns(), *members, *others)))
                else:
                    decoding = None
            except Exception as error:
                self.fail(error)
            return batch

        return schedule

    def _wrap_update(self, original: Hook) -> Hook:
        note = self.buffer.append

        def update_from_output(*args: Any, **kwargs: Any) -> Any:
            start_ns = monotonic_ns()
            outputs = original(*args, **kwargs)
            try:
                note((RESULTS, getattr(args[0], STEP_ATTRIBUTE, None), start_ns, monotonic_ns()))
            except Exception as error:
                self.fail(error)
            return outputs

        return update_from_output
