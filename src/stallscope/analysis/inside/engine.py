"""Puts the probe's records together: what every step cost, and the timeline that they make."""

from dataclasses import dataclass, replace

import numpy as np

from stallscope.analysis.gpus import GpuNeighbours
from stallscope.analysis.host import HostLoss, explain_host
from stallscope.analysis.inside import losses as accounting
from stallscope.analysis.inside.batches import Batches, describe_batches
from stallscope.analysis.inside.device import DeviceWork, measure_device_work
from stallscope.analysis.inside.frontend import Frontend, read_frontend
from stallscope.analysis.inside.journeys import are_all_seated, follow_requests
from stallscope.analysis.inside.losses import HOST_LOSSES, Losses
from stallscope.analysis.inside.members import NOBODY, Members, read_members
from stallscope.analysis.inside.pauses import engine_pids, paused_s, read_pauses
from stallscope.analysis.inside.periods import Periods, cut_periods
from stallscope.analysis.inside.sharing import Slowdown, find_slowdown, shared_steps
from stallscope.analysis.inside.steps import Steps, read_steps
from stallscope.analysis.inside.syncs import find_waits
from stallscope.analysis.inside.work import Work, split_work
from stallscope.analysis.progress import Progress
from stallscope.analysis.requests import Requests, prompt_sizes
from stallscope.analysis.series import Flags, Floats, Level, Total, ratio
from stallscope.analysis.stepcost import BatchHints
from stallscope.analysis.timeline import (
    LONG_PROMPT_STEPS,
    LONG_PROMPT_TOKENS,
    Activity,
    Timeline,
    every_activity,
    prompts_are_long,
)
from stallscope.analysis.traffic import Occupancy, OtherPrompts, Traffic
from stallscope.run.probe_tables import PauseKind, Setting, Step
from stallscope.run.reader import Run
from stallscope.run.tables import Purpose


@dataclass(frozen=True)
class Inside:
    """`seconds` adds up to the period of each step. `during` marks the steps of the load."""

    steps: Steps
    members: Members
    periods: Periods
    during: Flags
    batches: Batches
    device: DeviceWork | None
    slowdown: Slowdown
    waits_s: dict[str, Floats]
    losses: Losses
    work: Work
    seconds: dict[Activity, Floats]
    frontend: Frontend


def look_inside(
    run: Run, sent: Requests, neighbours: GpuNeighbours
) -> tuple[Timeline, Inside] | str:
    """A string says why the probe's steps cannot be used. The run must have some."""
    requests = sent.where(sent.sent_for(Purpose.LOAD) & sent.answered)
    if len(np.unique(run.column(Step, "pid"))) > 1:
        return "some are of a second engine, and only one can be analysed"
    steps = read_steps(run)
    if steps.settings.get(Setting.PIPELINE_STAGES, 1) > 1:
        return "each passes through a pipeline, which cannot be analysed"
    members = read_members(run, steps, requests)
    if (members.owner == NOBODY).all():
        return "none has a request of ours; a proxy or --header may have replaced the request id"
    if not are_all_seated(members, requests):
        return "some that the load took are missing"
    periods, batches = cut_periods(steps, members), describe_batches(members)
    frontend = read_frontend(run, members)
    paused = paused_s(run, read_pauses(run, engine_pids(run), *PauseKind))
    admission, stay = follow_requests(requests, steps, members, periods, frontend, paused)
    from_s, until_s = admission.arrived_s.min(), stay.left_s.max() + 1e-6
    marks_s = [periods.begin_s, periods.end_s, admission.arrived_s, stay.left_s]
    edges = np.unique(np.append(np.concatenate(marks_s), until_s).clip(from_s, until_s))
    in_engine = Level.of_intervals(admission.arrived_s, stay.left_s).occupied()
    busy_s = in_engine.integral().per_slice(edges)
    during = (periods.end_s > from_s) & (periods.begin_s < until_s)

    host = explain_host(run, edges, busy_s, device_timed=steps.device is not None)
    counters = accounting.as_totals(edges, host.loss) if host else {}
    device, slowdown, waits_s, losses = _account(run, steps, periods, batches, neighbours, counters)
    accelerated = bool(device or (host and host.uses_accelerator))
    hints = BatchHints(sent, run.manifest.server.output_layer_share, accelerated, alone=True)
    work = split_work(steps, batches, losses, during, hints)
    prefill_s, long_prompt, long_share = _our_prompts(requests, members, batches, work)
    seconds = every_activity(work.seconds)
    seconds |= {activity: seconds[activity] + lost_s for activity, lost_s in losses.lost_s.items()}
    seconds[Activity.LONG_PREFILL] = seconds[Activity.PREFILL] * long_share
    seconds[Activity.PREFILL] = seconds[Activity.PREFILL] * (1 - long_share)

    def sliced(amounts: Floats) -> Floats:
        return np.where(busy_s > 0, periods.total(amounts).per_slice(edges).clip(min=0), 0.0)

    in_slices = {activity: sliced(amounts_s) for activity, amounts_s in seconds.items()}
    # The engine had a request of ours, and was in no step.
    in_slices[Activity.UNEXPLAINED] += (busy_s - sum(in_slices.values())).clip(min=0)
    if host:
        loss = HostLoss(*(in_slices[activity] for activity in HOST_LOSSES))
        gpu_busy_s = sliced(device.busy_s) if device else host.gpu_busy_s
        host = replace(host, loss=loss, gpu_busy_s=gpu_busy_s)
    stepping = batches.our_streams > 0
    others = (batches.streams - batches.our_streams)[stepping]
    others_in_batch = float(others.mean()) if len(others) else 0.0
    decode_s = work.cost.work_s(stepping.astype(float), batches.our_streams + others_in_batch)
    prefill_work_s = np.maximum(work.floor_s - decode_s, work.our_prompts_s) * (
        batches.our_tokens > 0
    )
    traffic = _traffic(steps, members, periods, batches, during)
    timeline = Timeline(
        requests=requests,
        admission=admission,
        stay=stay,
        prefill_s=prefill_s,
        long_prompt=long_prompt,
        edges=edges,
        busy_s=busy_s,
        seconds=in_slices,
        progress=Progress(
            in_engine, periods.total(stepping.astype(float)), periods.total(batches.our_streams)
        ),
        step_cost=work.cost,
        prefill_work_s=sliced(prefill_work_s),
        others_in_batch=others_in_batch,
        others_are_long=prompts_are_long(traffic.prompts.tokens, prompt_sizes(requests)),
        host=host,
        traffic=traffic,
        prefill_floor_s=work.floor_s,
        host_work_share=(1 - ratio(losses.device_s, losses.net_s)).clip(0, 1)[
            periods.at(edges[:-1])
        ]
        * (device is not None),
    )
    inside = Inside(
        steps,
        members,
        periods,
        during,
        batches,
        device,
        slowdown,
        waits_s,
        losses,
        work,
        seconds,
        frontend,
    )
    return timeline, inside


def _account(
    run: Run,
    steps: Steps,
    periods: Periods,
    batches: Batches,
    neighbours: GpuNeighbours,
    counters: dict[Activity, Total],
) -> tuple[DeviceWork | None, Slowdown, dict[str, Floats], Losses]:
    launches, marks = steps.launches, steps.device
    if not (launches and marks):
        unslowed = Slowdown(*np.zeros((2, len(steps))))
        return None, unslowed, {}, accounting.losses_without_device(run, periods, counters)
    heavy, shared = batches.heavy != NOBODY, shared_steps(neighbours, periods)
    device = measure_device_work(run, steps, periods, heavy, shared)
    slowdown = find_slowdown(run, neighbours, periods, device, batches.decoding)
    waits_s = find_waits(run, launches, marks)
    waited_s = np.sum(list(waits_s.values()), axis=0)
    losses = accounting.losses_with_device(
        run, steps, periods, device, slowdown, counters, waited_s, batches.decoding
    )
    return device, slowdown, waits_s, losses


def _our_prompts(
    requests: Requests, members: Members, batches: Batches, work: Work
) -> tuple[Floats, Flags, Floats]:
    """What each prompt cost, whether it is long, and the long ones' share of ours in each step."""
    seats, owner = members.seats, members.owner[members.seats.sequence]
    ours = seats.prefill & ~members.recomputing & (owner != NOBODY)
    token_s = np.append(0, np.cumsum(ratio(work.our_prompts_s, batches.our_tokens)))
    cost_s = seats.tokens * (token_s[seats.end] - token_s[seats.first])
    prefill_s = np.bincount(owner[ours], cost_s[ours], len(requests)).astype(float)
    tokens = np.bincount(
        owner[ours], (seats.tokens * (seats.end - seats.first))[ours], len(requests)
    )
    slow = prefill_s >= LONG_PROMPT_STEPS * work.cost.step_s
    long = slow & (tokens / requests.choices >= LONG_PROMPT_TOKENS)
    return (
        prefill_s,
        long,
        ratio(members.per_step(seats.tokens * (ours & long[owner])), batches.our_tokens),
    )


def _traffic(
    steps: Steps, members: Members, periods: Periods, batches: Batches, during: Flags
) -> Traffic:
    seats = members.seats
    theirs = members.owner[seats.sequence] == NOBODY
    read = (
        theirs
        & seats.prefill
        & ~members.recomputing
        & (during[seats.first] | during[seats.end - 1])
    )
    amounts = seats.tokens * (seats.end - seats.first) * read
    tokens = np.bincount(seats.sequence, amounts, len(members.rows)).astype(float)
    readers = tokens > 0
    last = members.reduce(np.maximum, np.where(read, seats.end - 1, 0), 0)[readers]
    prompts = OtherPrompts(members.arrived_s[readers], periods.end_s[last], tokens[readers])
    others = members.per_step(theirs / members.choices[seats.sequence])
    counts = (values[during].astype(float) for values in (steps.sequences, steps.waiting, others))
    return Traffic(True, prompts, Occupancy(periods.end_s[during], *counts))
