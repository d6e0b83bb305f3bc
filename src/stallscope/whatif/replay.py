"""Replays the recorded requests against the recorded step times, with some terms taken out."""

from dataclasses import dataclass, replace
from enum import Flag, auto

import numpy as np
from msgspec import structs

from stallscope.run.manifest import Slo, Stage, Workload
from stallscope.signals.series import Floats, Ints, place_free_s, ratio
from stallscope.timeline.stepcost import StepCost
from stallscope.timeline.timeline import Activity, Holdup, Timeline
from stallscope.whatif.scheduler import Job, Pace, Scheduler, Setup

_TINY_S = 1e-9
# With fewer, the start and the end of a closed loop would weigh too much.
_ROUNDS_OF_STREAMS = 6


class Fix(Flag):
    NOTHING = 0
    NO_QUOTA = auto()
    NO_NEIGHBOURS = auto()
    NO_LONG_PROMPTS = auto()
    ENOUGH_SLOTS = auto()
    # Everything that slowed the engine and has no cause to its name.
    NO_OTHER_LOSS = auto()
    ENOUGH_KV = auto()
    NO_HEAVY_SAMPLING = auto()
    NO_GC = auto()
    NO_COMPILING = auto()
    GRAPHS = auto()
    NO_SYNC = auto()
    FREE_FRONTEND = auto()
    FULL_CLOCK = auto()
    GPU_ALONE = auto()
    FEWER_THREADS = auto()
    NO_PAUSES = auto()
    RESIDENT = auto()
    NO_DISK = auto()
    LOCAL_MEMORY = auto()
    FREE_BUS = auto()
    FREE_CLIENT = auto()
    NO_BUFFER = auto()
    NO_CAP = auto()
    CACHED_PREFIXES = auto()
    NO_SPECULATION = auto()
    GOOD_KERNELS = auto()


# Time that goes, and work that goes with its share of what the host took.
_LOSSES_FIXED = {
    Activity.THROTTLED: Fix.NO_QUOTA,
    Activity.OWN_THREADS: Fix.NO_OTHER_LOSS,
    Activity.OVERSUBSCRIBED: Fix.FEWER_THREADS,
    Activity.PAUSED: Fix.NO_PAUSES,
    Activity.PAGING: Fix.RESIDENT,
    Activity.STORAGE: Fix.NO_DISK,
    Activity.STOLEN: Fix.NO_OTHER_LOSS,
    Activity.UNEXPLAINED: Fix.NO_OTHER_LOSS,
    Activity.OBSERVER: Fix.NO_OTHER_LOSS,
    Activity.GPU_THROTTLED: Fix.FULL_CLOCK,
    Activity.GPU_SHARED: Fix.GPU_ALONE,
    Activity.GC: Fix.NO_GC,
    Activity.COMPILING: Fix.NO_COMPILING,
}
_WORK_FIXED = {
    Activity.OTHERS_PREFILL: Fix.NO_LONG_PROMPTS,
    Activity.RECOMPUTING: Fix.ENOUGH_KV,
    Activity.HEAVY_SAMPLING: Fix.NO_HEAVY_SAMPLING,
    Activity.LAUNCHING: Fix.GRAPHS,
    Activity.HOST_SYNC: Fix.NO_SYNC,
    Activity.SPECULATING: Fix.NO_SPECULATION,
    Activity.REMOTE_MEMORY: Fix.LOCAL_MEMORY,
    Activity.MEMORY_BUS: Fix.FREE_BUS,
    Activity.SLOW_KERNEL: Fix.GOOD_KERNELS,
}
_FIXES = {Activity.CPU_WAIT: Fix.NO_NEIGHBOURS} | _LOSSES_FIXED | _WORK_FIXED
_HOLDUPS_FIXED = {
    Holdup.BUSY: Fix.FREE_FRONTEND,
    Holdup.HEAVY_SAMPLING: Fix.NO_HEAVY_SAMPLING,
    Holdup.GC: Fix.NO_GC,
    Holdup.PAUSED: Fix.NO_PAUSES,
    Holdup.LONG_PROMPT: Fix.NO_LONG_PROMPTS,
}


@dataclass(frozen=True)
class Shift:
    """One stage alone, with another part of a router's load: so many streams, or a faster rate."""

    stage: int
    streams: int | None = None
    rate_factor: float = 1.0


@dataclass(frozen=True)
class WhatIf:
    """`slowdown` and `slope_errors` move the model within its uncertainty.

    `slots` is how many count as enough, if not all that could be used.
    """

    fix: Fix
    slowdown: float = 1.0
    slope_errors: float = 0.0
    slots: int | None = None
    shift: Shift | None = None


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


def fix_for(activity: Activity) -> Fix:
    return _FIXES[activity]


def activities_fixed(fix: Fix) -> list[Activity]:
    every = _FIXES | {Activity.LONG_PREFILL: Fix.NO_LONG_PROMPTS}
    return [activity for activity, own in every.items() if own in fix]


def replay(timeline: Timeline, workload: Workload, what_if: WhatIf) -> Replayed:
    requests = timeline.requests
    recorded = timeline.step_cost
    cost = recorded.with_slope(recorded.slope_s + what_if.slope_errors * recorded.slope_error_s)
    work_s = decode_work_s(timeline, cost) + timeline.prefill_work_s
    time_s = _time_s(timeline, what_if.fix) * what_if.slowdown
    times = []
    for number, stage in enumerate(workload.stages):
        members = np.flatnonzero(requests.stage == number)
        members = members[np.argsort(requests.sent_s[members], kind="stable")]
        if not len(members) or (what_if.shift and what_if.shift.stage != number):
            continue
        span_s = timeline.admission.arrived_s[members].min(), timeline.stay.left_s[members].max()
        during = slice(*np.searchsorted(timeline.edges, span_s))
        jobs = _jobs(timeline, stage, members, what_if.fix)
        if what_if.shift:
            stage, jobs = _shifted(stage, jobs, what_if.shift)
            members = np.resize(members, len(jobs))
        setup = _setup(timeline, stage, len(jobs), cost, what_if.fix)
        setup = replace(setup, slots=min(setup.slots, what_if.slots or setup.slots))
        scheduler = _play(jobs, setup, work_s[during], time_s[during])
        times.append(_times_s(scheduler, setup, jobs, workload.slo)[:, requests.ok[members]])
    return Replayed(*np.concatenate(times, axis=1).mean(axis=1).tolist())


def _shifted(stage: Stage, jobs: list[Job], shift: Shift) -> tuple[Stage, list[Job]]:
    if shift.streams is None:
        return stage, [
            structs.replace(j, scheduled_s=j.scheduled_s / shift.rate_factor) for j in jobs
        ]
    at_once = [structs.replace(job, scheduled_s=0.0, turnaround_s=0.0) for job in jobs]
    return Stage(shift.streams), at_once * -(-_ROUNDS_OF_STREAMS * shift.streams // len(jobs))


def _times_s(scheduler: Scheduler, setup: Setup, jobs: list[Job], slo: Slo | None) -> Floats:
    """A row for each field of `Replayed`, a column for each request."""
    scheduled_s, arrived_s, first_s, last_s = np.array(
        list(map(structs.astuple, scheduler.served))
    ).T
    slot_wait_s = (
        np.clip(place_free_s(first_s, last_s, setup.slots), arrived_s, first_s) - arrived_s
    )
    return_s, on_the_way_s, buffered_s = np.array(
        [(job.return_s, job.transit_s - job.late_s, job.buffered_s) for job in jobs]
    ).T
    ttft_s = np.minimum(first_s + buffered_s, last_s) - scheduled_s
    client_wait_s = arrived_s - on_the_way_s - scheduled_s
    ahead = np.searchsorted(np.sort(arrived_s), arrived_s, side="right")
    present = ahead - np.searchsorted(np.sort(last_s), arrived_s, side="right")
    e2e_s, steps = last_s + return_s - scheduled_s, np.array([job.decode_steps for job in jobs])
    judged = {"ttft": ttft_s, "e2e": e2e_s, "tpot": ratio(last_s - first_s, steps)}
    within = np.ones(len(jobs), bool)
    for name, limit_ms in slo.limits_ms.items() if slo else ():
        within &= judged.get(name, 0) <= limit_ms / 1000
    return np.array([e2e_s, ttft_s, slot_wait_s, present, client_wait_s, within])


def _play(jobs: list[Job], setup: Setup, work_s: Floats, time_s: Floats) -> Scheduler:
    work_s, time_s = (
        np.cumsum(np.concatenate([[0.0], amounts_s.clip(min=0) + _TINY_S, [_TINY_S]]))
        for amounts_s in (work_s, time_s)
    )
    # Other batch sizes make for another amount of work. The first pass finds it, and the second
    # stretches the recording over it, so that each part of the run keeps its weight.
    stretch = 1.0
    for _ in range(2):
        scheduler = Scheduler(
            jobs, setup, Pace((work_s * stretch).tolist(), (time_s * stretch).tolist())
        )
        scheduler.play()
        stretch = scheduler.work_s / work_s[-1] or 1.0
    return scheduler


def decode_work_s(timeline: Timeline, cost: StepCost) -> Floats:
    """What the scheduler's model charges for the decode steps that each slice really held."""
    steps = timeline.progress.steps.per_slice(timeline.edges)
    streams = ratio(timeline.progress.tokens.per_slice(timeline.edges), steps)
    return cost.work_s(steps, streams + timeline.others_in_batch)


def _others_leave(timeline: Timeline, fix: Fix) -> bool:
    """Requests with long prompts go to another replica whole; other prompts are read elsewhere."""
    return Fix.NO_LONG_PROMPTS in fix and timeline.others_are_long


def _time_s(timeline: Timeline, fix: Fix) -> Floats:
    """What each slice would have taken."""
    seconds = timeline.seconds
    nothing = np.zeros_like(timeline.busy_s)
    time_s = timeline.busy_s - sum(
        (seconds[a] for a, f in _LOSSES_FIXED.items() if f in fix), nothing
    )
    if Fix.NO_NEIGHBOURS in fix:
        time_s -= seconds[Activity.CPU_WAIT]
        if timeline.host and Fix.NO_QUOTA not in fix:
            # A quota takes back what the neighbours leave, even one that never throttled.
            time_s = np.clip(timeline.host.quota_floor_s, time_s, timeline.busy_s)
    gone_s = sum((seconds[a] for a, f in _WORK_FIXED.items() if f in fix), nothing)
    if Fix.ENOUGH_SLOTS in fix or _others_leave(timeline, fix):
        gone_s = gone_s + seconds[Activity.OTHERS_DECODE]
    net_s = timeline.busy_s - timeline.host.lost_s if timeline.host else timeline.busy_s
    return (time_s * (1 - ratio(gone_s, net_s))).clip(min=0)


def _setup(timeline: Timeline, stage: Stage, jobs: int, cost: StepCost, fix: Fix) -> Setup:
    slots, others = timeline.admission.slots, timeline.others_in_batch
    if Fix.ENOUGH_SLOTS in fix:
        present = timeline.traffic.occupancy.others_at(timeline.edges[:-1])
        slots, others = None, float(ratio(present @ timeline.busy_s, timeline.busy_s.sum()))
    if _others_leave(timeline, fix):
        others = 0.0
    cap = None if Fix.NO_CAP in fix else timeline.admission.cap
    capped_in_client = stage.closed_loop or Fix.FREE_CLIENT not in fix
    return Setup(
        closed_loop=stage.closed_loop,
        in_flight=(stage.concurrency if capped_in_client else None) or jobs,
        slots=min(slots.count if slots else jobs, cap or jobs),
        base_s=cost.base_s + cost.slope_s * others,
        slope_s=cost.slope_s,
        prefill_floor_s=timeline.prefill_floor_s,
        mixed_steps=timeline.mixed_steps,
    )


def _jobs(timeline: Timeline, stage: Stage, members: Ints, fix: Fix) -> list[Job]:
    requests, admission, stay = timeline.requests, timeline.admission, timeline.stay
    scheduled_s = requests.scheduled_s[members]
    room_s = place_free_s(scheduled_s, requests.last_s[members], stage.concurrency)
    turnaround_s = np.where(np.isfinite(room_s), scheduled_s - room_s, 0).clip(min=0)
    spared = [np.array(ways) for kind, ways in stay.holdups.items() if _HOLDUPS_FIXED[kind] in fix]
    spared_in_s, spared_out_s = np.sum([np.zeros((2, len(requests))), *spared], axis=0)
    arrived_s = (admission.arrived_s - spared_in_s)[members]
    transit_s = (arrived_s - np.maximum(scheduled_s, room_s)).clip(min=0)
    late_s = (requests.sent_s[members] - np.maximum(scheduled_s, room_s)).clip(0, transit_s)
    free_client = Fix.FREE_CLIENT in fix
    behind_others = Fix.ENOUGH_SLOTS not in fix and not _others_leave(timeline, fix)
    had_slot_s = admission.own_slot_s if behind_others else admission.slot_s
    if admission.slots and Fix.ENOUGH_SLOTS not in fix:
        # In the replay a preempted request keeps its slot, and the wait for that is played.
        free_s = place_free_s(stay.first_s, stay.left_s, admission.slots.count)
        had_slot_s = np.clip(free_s, had_slot_s, np.maximum(stay.room_s, had_slot_s))
    # The scheduler itself waits for the step under way, and takes one more for the prefill.
    steps = timeline.progress.steps
    steps_before_first = steps.between(had_slot_s, stay.first_s)
    sat_out = stay.preempted.per_request(steps, len(requests))
    if Fix.ENOUGH_KV in fix:
        steps_before_first -= steps.between(np.maximum(admission.slot_s, had_slot_s), stay.room_s)
        sat_out *= 0
    columns = (
        scheduled_s,
        turnaround_s,
        transit_s - late_s * free_client,
        (timeline.prefill_s - timeline.reread_s * (Fix.CACHED_PREFIXES in fix))[members],
        np.rint(stay.decode_steps + sat_out)[members].astype(int),
        (steps_before_first[members] - 0.9).clip(min=0).astype(int),
        timeline.long_prompt[members] & (Fix.NO_LONG_PROMPTS in fix),
        _taken_together(timeline, members),
        # A request that sits out some of its steps is in the batch for a share of them.
        (stay.sequences * (1 - ratio(sat_out, stay.decode_steps + sat_out)))[members],
        (requests.last_s - stay.left_s - spared_out_s)[members],
        late_s * (not free_client),
        (np.zeros(len(requests)) + timeline.buffered_s * (Fix.NO_BUFFER not in fix))[members],
    )
    return [Job(*values) for values in zip(*(column.tolist() for column in columns), strict=True)]


def _taken_together(timeline: Timeline, members: Ints) -> Ints:
    """First tokens that are much closer to each other than a prefill is long came from one step."""
    first_s = timeline.stay.first_s[members]
    prefill_s = np.min(first_s - timeline.admission.started_s[members])
    first_s = np.sort(first_s)
    step = np.cumsum(np.diff(first_s, prepend=first_s[0]) > prefill_s / 4)
    following = np.searchsorted(first_s, timeline.admission.arrived_s[members])
    return np.bincount(step)[step[following]]
