"""What requests waited for: a slot, room in the KV cache, or something that is not logged."""

from dataclasses import dataclass

import numpy as np

from stallscope.run.served import Benchmark, Deployment
from stallscope.signals.series import ratio
from stallscope.timeline.assumptions import FREE_TOKENS_ON_CPU, FREE_TOKENS_ON_GPU
from stallscope.timeline.budget import Phase
from stallscope.timeline.logged.ledger import Ledger
from stallscope.timeline.logged.stalls import Stalls
from stallscope.timeline.logged.work import Work, before, runs_of
from stallscope.timeline.state import State

_AT_THE_LIMIT = 0.9
# An engine may reserve room for tokens still to come, and so admit no more from this usage on:
# if it has slots free, and if that is not known.
_RESERVED, _NEARLY_FULL = 0.5, 0.8
_LASTING = 3
# So many that wait for a first token are a queue, even if it is prefills that they wait for.
_CROWD = 16


@dataclass(frozen=True)
class Queue:
    """`running` is how many ran while some waited. One that is not `lasting` may be a burst."""

    running: float = 0
    kv_usage: float = 0
    behind_prefills: bool = False
    lasting: bool = True


def book_reported(work: Work, ledger: Ledger, deployment: Deployment, stalls: Stalls) -> Queue:
    own, slots = work.columns, deployment.slots
    running, kv, queued = own["running"], own["kv_usage"], own["waiting"] > 0
    ledger.add(Phase.QUEUE, State.UNEXPLAINED, own["deferred"] * work.seconds)
    if not queued.any():
        return Queue()
    limit = slots or running.max()
    at_limit = running >= (limit - 1 if limit > 10 else limit) * (1 if slots else _AT_THE_LIMIT)
    prefilling = work.step_prompts >= FREE_TOKENS_ON_GPU.value
    prefilling |= stalls.prefilling | ((work.prompts > 0) & (work.tokens == 0))
    # One more request of the running size would not fit.
    no_room = (running > 0) & (kv * (running + 1) >= running) & (kv >= _RESERVED)
    with_slots = ~at_limit & ~prefilling & (running <= before(running))
    reserved = with_slots & (
        stalls.full.any() or kv.max() >= (_RESERVED if slots else _NEARLY_FULL)
    )
    by_slots = at_limit & (stalls.preempted == 0) & bool(slots)
    for_room = ((stalls.full | no_room) & ~by_slots) | reserved
    at_rest = (running == 0) & (work.tokens + work.prompts == 0)
    unexplained = ((with_slots & bool(slots)) | at_rest) & ~for_room
    for run in runs_of(queued):
        for flags in (for_room, unexplained):
            flags[run] |= np.average(flags[run], weights=work.queue_s[run] + 1e-9) >= 0.5
    ledger.book(Phase.QUEUE, State.PREEMPTED, work.queue_s * for_room)
    ledger.book(Phase.QUEUE, State.UNEXPLAINED, work.queue_s * unexplained)
    return Queue(
        running=float(np.median(running[queued])),
        kv_usage=float(np.median(kv[queued])),
        behind_prefills=bool((prefilling & ~at_limit)[queued].mean() >= 0.5),
        lasting=bool(queued.sum() >= _LASTING or (slots and at_limit[queued].all())),
    )


def book_benchmarked(result: Benchmark, work: Work, ledger: Ledger) -> Queue:
    """The time to the first token is a queue as far as no prefill can have taken it."""
    count, step_s = max(result.requests, 1), float(work.token_s[0])
    decoding = float(ratio(count * result.decode_s, result.duration_s))
    unanswered = float(ratio(count * result.ttft_s, result.duration_s))
    # One engine prefills one batch at a time, and no token of it costs more than a step.
    own_s = min(result.duration_s / count, result.prompt_tokens * step_s)
    waited_s = max(result.ttft_s - own_s, 0)
    share = float(ratio(waited_s, result.ttft_s + result.decode_s))
    each_step = float(ratio(count * result.prompt_tokens * step_s, result.duration_s))
    behind_prefills = each_step >= FREE_TOKENS_ON_GPU.value / 4 or decoding < 0.8
    # Prompts that come together also wait for each other's prefill, with any number of slots.
    burst_s = result.prompt_tokens * step_s / FREE_TOKENS_ON_CPU.value * (decoding + unanswered) / 2
    if behind_prefills:
        is_queue = share >= 0.5 and unanswered >= _CROWD and step_s >= 1e-3
    else:
        is_queue = unanswered >= 1 and waited_s > min(burst_s, result.decode_s / 2)
    if is_queue:
        ledger.add(
            Phase.QUEUE, State.WAITING, ledger.take(Phase.PREFILL, np.array([count * waited_s]))
        )
    return Queue(running=max(decoding, 1), behind_prefills=behind_prefills)
