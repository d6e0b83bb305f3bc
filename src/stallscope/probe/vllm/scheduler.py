"""Every step as vLLM's scheduler sees it: who is in it, with how many tokens, and who waits."""

import itertools
import re
from collections.abc import Iterator
from time import monotonic_ns
from typing import Any

from stallscope.probe.part import Hook, Part
from stallscope.probe.seating import Seating
from stallscope.probe.vllm import variants
from stallscope.run.probe_tables import (
    EngineSetting,
    Preemption,
    ProbeRow,
    Sequence,
    Setting,
    Step,
)
from stallscope.run.tables import UNKNOWN

# Set on a step's batch, which travels to the workers.
STEP_ATTRIBUTE = "stallscope_step"

# A note is its kind, its step, a time, and the rest.
_ARRIVAL, _BATCH, _REPEAT, _RESULTS = range(4)

_MAX_NAME = 160
_ON_ITS_WAY_NS = 120 * 10**9
# With n above 1, each choice is a request of its own, with its index before the id.
_CHOICE_PREFIX = re.compile(r"\d+_")
_DEFAULTS = {
    "logprobs": None,
    "prompt_logprobs": None,
    "temperature": 0,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
}
# These hold users' text or tokens, so only their presence is noted.
_SWITCHES = ("structured_outputs", "logit_bias", "bad_words", "allowed_token_ids")


class Steps(Part):
    name = "engine steps"

    def __init__(self, core: Any) -> None:
        super().__init__()
        self._core = core
        self._numbers, self._sequence_numbers = itertools.count(), itertools.count()
        self._live: dict[str, Sequence] = {}
        self._seated: set[str] = set()
        self._under_way: dict[int, tuple[Any, ...]] = {}
        self._seating = Seating(self.pid)

    def attach(self) -> None:
        self._under_way.clear()
        # In the thread that receives requests. The scheduler hears of one only between two steps.
        self.hook(self._core, "preprocess_add_request", self._wrap_receive)
        self.hook(self._core.scheduler, "update_from_output", self._wrap_update)
        self.hook(self._core.scheduler, "schedule", self._wrap_schedule)

    def drain(self) -> Iterator[ProbeRow]:
        # Looked up first: a request that is gone now is in no step that is not yet in the buffer.
        # One that was never seated may still be on its way to the scheduler.
        present, forgotten_ns = self._core.scheduler.requests, monotonic_ns() - _ON_ITS_WAY_NS
        gone = [
            name
            for name, row in self._live.items()
            if name not in present and (name in self._seated or row.arrived_ns < forgotten_ns)
        ]
        rows = self._read_notes()
        for name in gone:
            del self._live[name]
            self._seated.discard(name)
        yield from rows
        yield from self._seating.close()

    def standing(self) -> Iterator[ProbeRow]:
        yield from self._live.values()
        config = self._core.vllm_config
        cache = config.cache_config
        kv_tokens = getattr(cache, variants.KV_TOKENS, None)
        settings = {
            Setting.SLOTS: config.scheduler_config.max_num_seqs,
            Setting.STEP_TOKENS: config.scheduler_config.max_num_batched_tokens,
            Setting.KV_TOKENS: kv_tokens or cache.num_gpu_blocks * cache.block_size,
            Setting.OVERLAP: bool(config.scheduler_config.async_scheduling),
            Setting.EAGER: config.model_config.enforce_eager,
            Setting.PIPELINE_STAGES: config.parallel_config.pipeline_parallel_size,
        }
        yield from (EngineSetting(self.pid, name, int(value)) for name, value in settings.items())

    def _wrap_receive(self, original: Hook) -> Hook:
        def preprocess_add_request(*args: Any, **kwargs: Any) -> Any:
            time_ns = monotonic_ns()
            result = original(*args, **kwargs)
            with self.guarded():
                request = result[0]
                facts = request.request_id, request.num_prompt_tokens, request.sampling_params
                self.buffer.append((_ARRIVAL, None, time_ns, facts))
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
                tokens, waiting = batch.num_scheduled_tokens, scheduler.get_request_counts()[1]
                # Most steps repeat the last. Keeping their batches would cost cache misses.
                if tokens == decoding and not (waiting or batch.preempted_req_ids):
                    batch.stallscope_step = number = next(numbers)
                    note((_REPEAT, number, start_ns, monotonic_ns()))
                elif tokens or batch.preempted_req_ids:
                    batch.stallscope_step = number = next(numbers)
                    new = {request.req_id for request in batch.scheduled_new_reqs}
                    plain = tokens and not new and batch.total_num_scheduled_tokens == len(tokens)
                    decoding = tokens if plain else None
                    usage = scheduler.kv_cache_manager.usage if waiting else UNKNOWN
                    members = tokens, batch.scheduled_spec_decode_tokens, new
                    others = batch.preempted_req_ids, waiting, usage
                    note((_BATCH, number, start_ns, (monotonic_ns(), *members, *others)))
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
                note((_RESULTS, getattr(args[0], STEP_ATTRIBUTE, None), start_ns, monotonic_ns()))
            except Exception as error:
                self.fail(error)
            return outputs

        return update_from_output

    def _read_notes(self) -> list[ProbeRow]:
        rows: list[ProbeRow] = []
        under_way, pid = self._under_way, self.pid
        for kind, step, time_ns, rest in self.take():
            if kind is _REPEAT:
                if count := self._seating.repeat(step):
                    under_way[step] = time_ns, rest, (count, 0, count, 0, UNKNOWN)
            elif kind is _RESULTS:
                if begun := under_way.pop(step, None):
                    rows.append(Step(pid, step, begun[0], begun[1], time_ns, rest, *begun[2]))
            elif kind is _BATCH:
                self._read_batch(rows, step, time_ns, *rest)
            else:
                self._read_arrival(rows, time_ns, *rest)
        return rows

    def _read_arrival(
        self, rows: list[ProbeRow], time_ns: int, name: str, prompt_tokens: int, sampling: Any
    ) -> None:
        choice = _CHOICE_PREFIX.match(name)
        shown = name[choice.end() if choice else 0 :][:_MAX_NAME].encode(errors="replace").decode()
        number, options = next(self._sequence_numbers), describe_options(sampling)
        self._live[name] = Sequence(self.pid, number, shown, time_ns, prompt_tokens, options)
        rows.append(self._live[name])

    def _read_batch(
        self,
        rows: list[ProbeRow],
        step: int,
        start_ns: int,
        scheduled_ns: int,
        tokens: dict[str, int],
        drafts: dict[str, list[int]],
        new: set[str],
        preempted: set[str] | None,
        waiting: int,
        kv_usage: float,
    ) -> None:
        def number_of(name: str) -> int:
            if name not in self._live:
                self._read_arrival(rows, UNKNOWN, name, UNKNOWN, None)
            self._seated.add(name)
            return self._live[name].sequence

        prefill, decode = self._seating.seat(step, tokens, drafts, new, number_of)
        rows += [Preemption(self.pid, number_of(name), step) for name in preempted or ()]
        self._under_way[step] = (
            start_ns,
            scheduled_ns,
            (len(tokens), prefill, decode, waiting, kv_usage),
        )


def describe_options(sampling: Any) -> str:
    values = {name: getattr(sampling, name, None) for name in _DEFAULTS}
    numbers = [
        f"{name}={value:g}"
        for name, value in values.items()
        if value not in (None, _DEFAULTS[name])
    ]
    return " ".join(numbers + [name for name in _SWITCHES if getattr(sampling, name, None)])
