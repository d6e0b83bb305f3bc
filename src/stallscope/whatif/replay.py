"""Replays the recorded requests against the recorded step times, with some terms taken out."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from stallscope.run.manifest import Slo, Stage, Workload
from stallscope.signals.series import Floats, Ints, ratio, slot_free_s
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import HOST_LOSSES, STEP_OVERHEADS, State
from stallscope.timeline.stepcost import StepCost
from stallscope.whatif.jobs import Flat, Job, Limits, Pace, StepTimes
from stallscope.whatif.scenario import Scenario, Shift
from stallscope.whatif.serving import Clients, Engines, Played, play

_TINY_S = 1e-9
# With fewer, the start and the end of a closed loop would weigh too much.
_ROUNDS_OF_STREAMS = 6
# Time that goes when it is removed, and work that goes with its share of what the host took.
_STOPS = (
    *(state for state in HOST_LOSSES if state is not State.CPU_WAIT),
    *(State.OBSERVER, State.GPU_THROTTLED, State.GPU_SHARED, State.GC, State.COMPILING),
)
_AVOIDABLE_WORK = (
    *(State.OTHER_CLIENT_PREFILL, State.RECOMPUTING, State.HEAVY_SAMPLING, State.SPECULATING),
    *(State.LAUNCHING, State.HOST_SYNC, State.REMOTE_MEMORY, State.MEMORY_BUS, State.SLOW_KERNEL),
    *STEP_OVERHEADS,
)


@dataclass(frozen=True)
class Replayed:
    """Means over the requests that succeeded."""

    e2e_s: float
    ttft_s: float
    slot_wait_s: float
    # Requests in the engine when one arrives, itself included.
    present: float
    client_wait_s: float
    # By the limits on TTFT, TPOT and whole requests.
    within_slo: float


def replay(timeline: RequestTimeline, workload: Workload, scenario: Scenario) -> Replayed:
    requests = timeline.requests
    recorded = timeline.step_cost
    cost = recorded.with_slope(recorded.slope_s + scenario.slope_errors * recorded.slope_error_s)
    work_s = decode_work_s(timeline, cost) + timeline.prefill_work_s
    time_s = _time_s(timeline, scenario.removed) * scenario.slowdown
    played = []
    for number, stage in enumerate(workload.stages):
        members = np.flatnonzero(requests.stage == number)
        members = members[np.argsort(requests.sent_s[members], kind="stable")]
        if not len(members) or (scenario.shift and scenario.shift.stage != number):
            continue
        span_s = timeline.admission.arrived_s[members].min(), timeline.times.left_s[members].max()
        during = slice(*np.searchsorted(timeline.edges, span_s))
        jobs = _jobs(timeline, stage, members, scenario.removed)
        if scenario.shift:
            stage, jobs = _shifted(stage, jobs, scenario.shift)
            members = np.resize(members, len(jobs))
        capped = stage.closed_loop or State.UNSENT not in scenario.removed
        clients = Clients(stage.closed_loop, (stage.concurrency if capped else None) or len(jobs))
        engine = _engine(timeline, len(jobs), cost, scenario)
        again = _play(jobs, clients, engine, work_s[during], time_s[during])
        times_s = _times_s(again, engine.limits.slots, jobs, workload.slo)
        played.append(times_s[:, requests.ok[members]])
    e2e_s, ttft_s, *others = np.concatenate(played, axis=1).mean(axis=1).tolist()
    return Replayed(e2e_s - scenario.spared_s, ttft_s - scenario.spared_s, *others)


def _shifted(stage: Stage, jobs: list[Job], shift: Shift) -> tuple[Stage, list[Job]]:
    if shift.streams is None:
        return stage, [
            structs.replace(j, scheduled_s=j.scheduled_s / shift.rate_factor) for j in jobs
        ]
    at_once = [structs.replace(job, scheduled_s=0.0, turnaround_s=0.0) for job in jobs]
    return Stage(shift.streams), at_once * -(-_ROUNDS_OF_STREAMS * shift.streams // len(jobs))


def _times_s(played: Played, slots: int, jobs: list[Job], slo: Slo | None) -> Floats:
    """A row for each field of `Replayed`, a column for each request."""
    served = played.served
    scheduled_s, arrived_s, first_s, last_s = np.array(
        [played.scheduled_s, served.arrived_s, served.first_s, served.last_s]
    )
    slot_wait_s = np.clip(slot_free_s(first_s, last_s, slots), arrived_s, first_s) - arrived_s
    return_s, transit_s, buffered_s = np.array(
        [(job.return_s, job.transit_s - job.late_s, job.buffered_s) for job in jobs]
    ).T
    ttft_s = np.minimum(first_s + buffered_s, last_s) - scheduled_s
    client_wait_s = arrived_s - transit_s - scheduled_s
    ahead = np.searchsorted(np.sort(arrived_s), arrived_s, side="right")
    present = ahead - np.searchsorted(np.sort(last_s), arrived_s, side="right")
    e2e_s, steps = last_s + return_s - scheduled_s, np.array([job.decode_steps for job in jobs])
    judged = {"ttft": ttft_s, "e2e": e2e_s, "tpot": ratio(last_s - first_s, steps)}
    within = np.ones(len(jobs), bool)
    for name, limit_ms in slo.limits_ms.items() if slo else ():
        within &= judged.get(name, 0) <= limit_ms / 1000
    return np.array([e2e_s, ttft_s, slot_wait_s, present, client_wait_s, within])


def _play(
    jobs: list[Job], clients: Clients, engine: Engines, work_s: Floats, time_s: Floats
) -> Played:
    work_s, time_s = (
        np.cumsum(np.concatenate([[0.0], amounts_s.clip(min=0) + _TINY_S, [_TINY_S]]))
        for amounts_s in (work_s, time_s)
    )
    # Other batch sizes make for another amount of work. The first pass finds it, and the second
    # stretches the recording over it, so that each part of the run keeps its weight.
    stretch = 1.0
    for _ in range(2):
        pace = Pace((work_s * stretch).tolist(), (time_s * stretch).tolist())
        played = play(jobs, clients, replace(engine, pace=pace))
        stretch = played.served.work_s / work_s[-1] or 1.0
    return played


def decode_work_s(timeline: RequestTimeline, cost: StepCost) -> Floats:
    """What the scheduler's model charges for the decode steps that each slice really held."""
    steps, streams = timeline.progress.per_slice(timeline.edges)
    return cost.work_s(steps, streams + timeline.others_in_batch)


def _others_moved(timeline: RequestTimeline, removed: Collection[State]) -> bool:
    """Requests with long prompts go to another replica whole; other prompts are prefilled
    elsewhere."""
    return State.LONG_PREFILL in removed and timeline.others_are_long


def _time_s(timeline: RequestTimeline, removed: Collection[State]) -> Floats:
    """What each slice would have taken."""
    seconds = timeline.seconds
    nothing = np.zeros_like(timeline.busy_s)
    time_s = timeline.busy_s - sum((seconds[s] for s in _STOPS if s in removed), nothing)
    if State.CPU_WAIT in removed:
        time_s -= seconds[State.CPU_WAIT]
        if timeline.host and State.THROTTLED not in removed:
            # Without the contention a quota may bind, even one that never throttled.
            time_s = np.clip(timeline.host.quota_floor_s, time_s, timeline.busy_s)
    gone_s = sum((seconds[s] for s in _AVOIDABLE_WORK if s in removed), nothing)
    if State.WAITING in removed or _others_moved(timeline, removed):
        gone_s = gone_s + seconds[State.OTHER_CLIENT_DECODE]
    net_s = timeline.busy_s - timeline.host.lost_s if timeline.host else timeline.busy_s
    return (time_s * (1 - ratio(gone_s, net_s))).clip(min=0)


def _engine(timeline: RequestTimeline, jobs: int, cost: StepCost, scenario: Scenario) -> Engines:
    slots, others, removed = timeline.admission.slots, timeline.others_in_batch, scenario.removed
    if State.WAITING in removed:
        present = timeline.traffic.occupancy.others_at(timeline.edges[:-1])
        slots, others = None, float(ratio(present @ timeline.busy_s, timeline.busy_s.sum()))
    if _others_moved(timeline, removed):
        others = 0.0
    cap = None if State.CAPPED in removed else timeline.admission.cap
    most = min(slots.count if slots else jobs, cap or jobs, scenario.slots or jobs)
    base = Flat(cost.base_s + cost.slope_s * others)
    return Engines(
        Limits(most, mixed_steps=timeline.mixed_steps),
        StepTimes(base, base, cost.slope_s, prefill_floor_s=timeline.prefill_floor_s),
    )


def _jobs(
    timeline: RequestTimeline, stage: Stage, members: Ints, removed: Collection[State]
) -> list[Job]:
    requests, admission, times = timeline.requests, timeline.admission, timeline.times
    scheduled_s = requests.scheduled_s[members]
    may_send_s = slot_free_s(scheduled_s, requests.last_s[members], stage.concurrency)
    turnaround_s = np.where(np.isfinite(may_send_s), scheduled_s - may_send_s, 0).clip(min=0)
    spared = [np.array(ways) for kind, ways in times.frontend_s.items() if kind in removed]
    spared_in_s, spared_out_s = np.sum([np.zeros((2, len(requests))), *spared], axis=0)
    arrived_s = (admission.arrived_s - spared_in_s)[members]
    transit_s = (arrived_s - np.maximum(scheduled_s, may_send_s)).clip(min=0)
    late_s = (requests.sent_s[members] - np.maximum(scheduled_s, may_send_s)).clip(0, transit_s)
    free_client = State.UNSENT in removed
    behind_others = State.WAITING not in removed and not _others_moved(timeline, removed)
    behind_others &= not (State.HEAVY_SAMPLING in removed and timeline.others_are_choices)
    had_slot_s = admission.own_slot_s if behind_others else admission.slot_s
    if admission.slots and State.WAITING not in removed:
        # In the replay a preempted request keeps its slot, and the wait for that is played.
        free_s = slot_free_s(times.first_s, times.left_s, admission.slots.count)
        had_slot_s = np.clip(free_s, had_slot_s, np.maximum(times.kv_ready_s, had_slot_s))
    # The scheduler itself waits for the step under way, and takes one more for the prefill.
    steps = timeline.progress.steps
    steps_before_first = steps.between(had_slot_s, times.first_s)
    preempted_steps = times.preempted.per_request(steps, len(requests))
    if State.PREEMPTED in removed:
        steps_before_first -= steps.between(
            np.maximum(admission.slot_s, had_slot_s), times.kv_ready_s
        )
        preempted_steps *= 0
    if State.SMALL_CHUNKS in removed:
        steps_before_first -= steps.between(admission.started_s, times.first_s)
    all_steps = times.decode_steps + preempted_steps
    columns = (
        scheduled_s,
        turnaround_s,
        transit_s - late_s * free_client,
        (timeline.prefill_s - timeline.cacheable_s * (State.PREFIX_MISS in removed))[members],
        np.rint(all_steps)[members].astype(int),
        (steps_before_first[members] - 0.9).clip(min=0).astype(int),
        timeline.long_prompt[members] & (State.LONG_PREFILL in removed),
        _batched_together(timeline, members),
        # A request that is preempted for some of its steps is in the batch for a share of them.
        (times.sequences * (1 - ratio(preempted_steps, all_steps)))[members],
        (requests.last_s - times.left_s - spared_out_s)[members],
        late_s * (not free_client),
        (np.zeros(len(requests)) + timeline.buffered_s * (State.BUFFERED not in removed))[members],
    )
    return [Job(*values) for values in zip(*(column.tolist() for column in columns), strict=True)]


def _batched_together(timeline: RequestTimeline, members: Ints) -> Ints:
    """First tokens that are much closer to each other than a prefill is long came from one step."""
    first_s = timeline.times.first_s[members]
    prefill_s = np.min(first_s - timeline.admission.started_s[members])
    first_s = np.sort(first_s)
    step = np.cumsum(np.diff(first_s, prepend=first_s[0]) > prefill_s / 4)
    following = np.searchsorted(first_s, timeline.admission.arrived_s[members])
    return np.bincount(step)[step[following]]
