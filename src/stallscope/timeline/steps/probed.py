"""Puts the probe's records together into what every step cost."""

from dataclasses import dataclass

import numpy as np

from stallscope.run.probe_tables import Setting, Step
from stallscope.run.reader import Run
from stallscope.signals.gpus import GpuNeighbours
from stallscope.signals.requests import Requests
from stallscope.signals.series import Flags, Floats, Total, ratio
from stallscope.timeline.assumptions import (
    BANDWIDTH_BOUND,
    HOST_WITH_GRAPH,
    SAMPLING_OPTIONS,
    WARM_CACHES,
    Assumption,
)
from stallscope.timeline.state import HOST_LOSSES, State
from stallscope.timeline.stepcost import BatchHints
from stallscope.timeline.steps.batches import Batches, describe_batches
from stallscope.timeline.steps.device import DeviceWork, measure_device_work
from stallscope.timeline.steps.frontend import Frontend, read_frontend
from stallscope.timeline.steps.losses import Losses, losses_with_device, losses_without_device
from stallscope.timeline.steps.members import NOBODY, Members, read_members
from stallscope.timeline.steps.periods import Periods, cut_periods
from stallscope.timeline.steps.request_times import covers_all_requests
from stallscope.timeline.steps.slowdown import Slowdown, find_slowdown
from stallscope.timeline.steps.steps import Steps, read_steps
from stallscope.timeline.steps.syncs import find_waits
from stallscope.timeline.steps.work import Work, split_work
from stallscope.timeline.timeline import LONG_PROMPT_STEPS, LONG_PROMPT_TOKENS, every_state


@dataclass(frozen=True)
class Records:
    """The probe's tables, read and joined."""

    steps: Steps
    members: Members
    periods: Periods
    frontend: Frontend


@dataclass(frozen=True)
class ProbedSteps(Records):
    """`seconds` adds up to the period of each step. `during` marks the steps of the load.

    `prefill_s` and `long_prompt` go with the load's requests.
    """

    during: Flags
    batches: Batches
    device: DeviceWork | None
    slowdown: Slowdown
    waits_s: dict[str, Floats]
    losses: Losses
    work: Work
    seconds: dict[State, Floats]
    prefill_s: Floats
    long_prompt: Flags

    @property
    def assumed(self) -> dict[State, Assumption]:
        assumed = {} if self.work.heavy_compared else {State.HEAVY_SAMPLING: SAMPLING_OPTIONS}
        if self.device:
            assumed |= dict.fromkeys(HOST_LOSSES, WARM_CACHES)
            assumed |= {State.LAUNCHING: HOST_WITH_GRAPH, State.GPU_THROTTLED: BANDWIDTH_BOUND}
        return assumed


def read_records(run: Run, requests: Requests | None) -> Records | str:
    """A string says why the probe's steps cannot be used. The run must have some."""
    if len(np.unique(run.column(Step, "pid"))) > 1:
        return "some are of a second engine, and only one can be analysed"
    steps = read_steps(run)
    if steps.settings.get(Setting.PIPELINE_STAGES, 1) > 1:
        return "each passes through a pipeline, which cannot be analysed"
    members = read_members(run, steps, requests)
    if (members.owner == NOBODY).all():
        return "none has a request of ours; a proxy or --header may have replaced the request id"
    if requests and not covers_all_requests(members, requests):
        return "some that the load took are missing"
    return Records(steps, members, cut_periods(steps, members), read_frontend(run, members))


def cost_steps(
    run: Run,
    records: Records,
    during: Flags,
    counters: dict[State, Total],
    neighbours: GpuNeighbours,
    hints: BatchHints,
) -> ProbedSteps:
    """`counters` has what the host's sampled counters say was taken from the engine."""
    steps, members, periods = records.steps, records.members, records.periods
    batches = describe_batches(members)
    if steps.launches and steps.device:
        shared, decoding = neighbours.busy_near(periods.end_s), batches.decoding
        device = measure_device_work(run, steps, periods, batches.with_heavy, shared)
        slowdown = find_slowdown(run, neighbours, steps, periods, device, shared, decoding)
        waits_s = find_waits(run, steps.launches, steps.device)
        waited_s = np.sum(list(waits_s.values()), axis=0)
        losses = losses_with_device(
            run, steps, periods, device, slowdown, counters, waited_s, decoding
        )
    else:
        device, slowdown, waits_s = None, Slowdown(*np.zeros((2, len(steps)))), {}
        losses = losses_without_device(run, periods, counters)
    work = split_work(steps, batches, losses, during, hints)
    prefill_s, long_prompt, long_share = _our_prompts(members, batches, work)
    seconds = every_state(work.seconds)
    seconds |= {state: seconds[state] + lost_s for state, lost_s in losses.lost_s.items()}
    seconds[State.LONG_PREFILL] = seconds[State.PREFILL] * long_share
    seconds[State.PREFILL] = seconds[State.PREFILL] * (1 - long_share)
    return ProbedSteps(
        **vars(records),
        during=during,
        batches=batches,
        device=device,
        slowdown=slowdown,
        waits_s=waits_s,
        losses=losses,
        work=work,
        seconds=seconds,
        prefill_s=prefill_s,
        long_prompt=long_prompt,
    )


def _our_prompts(members: Members, batches: Batches, work: Work) -> tuple[Floats, Flags, Floats]:
    """What each prompt cost, whether it is long, and the long ones' share of ours in each step."""
    spans, owner = members.spans, members.owner[members.spans.sequence]
    choices = members.per_request(np.maximum, members.choices, 1)
    ours = spans.prefill & ~members.recomputing & (owner != NOBODY)
    token_s = np.append(0, np.cumsum(ratio(work.our_prompts_s, batches.our_tokens)))
    cost_s = spans.tokens * (token_s[spans.end] - token_s[spans.first])
    prefill_s = np.bincount(owner[ours], cost_s[ours], len(choices)).astype(float)
    tokens = np.bincount(owner[ours], (spans.tokens * spans.steps)[ours], len(choices))
    slow = prefill_s >= LONG_PROMPT_STEPS * work.cost.step_s
    long = slow & (tokens / choices >= LONG_PROMPT_TOKENS)
    long_tokens = members.per_step(spans.tokens * (ours & long[owner]))
    return prefill_s, long, ratio(long_tokens, batches.our_tokens)
