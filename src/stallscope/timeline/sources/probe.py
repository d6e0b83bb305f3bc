"""Lays the costed steps out as the timeline that the budget and the replay work on."""

from dataclasses import dataclass, replace

import numpy as np

from stallscope.run.probe_tables import PauseKind, Setting
from stallscope.run.reader import Run
from stallscope.signals.gpus import GpuNeighbours
from stallscope.signals.requests import Requests, prompt_sizes
from stallscope.signals.series import Floats, Level, Total, ratio
from stallscope.signals.slicer import Slicer
from stallscope.timeline.admission import Admission
from stallscope.timeline.host import Host, explain_host
from stallscope.timeline.progress import Progress
from stallscope.timeline.state import HOST_LOSSES
from stallscope.timeline.stepcost import BatchHints
from stallscope.timeline.steps.members import NOBODY
from stallscope.timeline.steps.pauses import engine_pids, paused_s, read_pauses
from stallscope.timeline.steps.periods import Periods
from stallscope.timeline.steps.probed import Inside, cost_steps, read_records
from stallscope.timeline.steps.request_times import follow_requests
from stallscope.timeline.timeline import (
    Activity,
    Stay,
    Timeline,
    prompts_are_long,
)
from stallscope.timeline.traffic import Occupancy, OtherPrompts, Traffic


@dataclass(frozen=True)
class _Slices:
    """Cut at every step, and wherever a request of ours enters or leaves the engine."""

    periods: Periods
    edges: Floats
    in_engine: Level
    busy_s: Floats

    def of(self, amounts: Floats) -> Floats:
        """From an amount for each step."""
        spread = self.periods.total(amounts).per_slice(self.edges)
        return np.where(self.busy_s > 0, spread.clip(min=0), 0.0)


def look_inside(
    run: Run, sent: Requests, neighbours: GpuNeighbours
) -> tuple[Timeline, Inside] | str:
    """A string says why the probe's steps cannot be used. The run must have some."""
    requests = sent.answered_load()
    if isinstance(records := read_records(run, requests), str):
        return records
    steps, periods = records.steps, records.periods
    paused = paused_s(run, read_pauses(run, engine_pids(run), *PauseKind))
    admission, stay = follow_requests(
        requests, steps, records.members, periods, records.frontend, paused
    )
    slices = _cut(periods, admission, stay)
    during = (periods.end_s > slices.edges[0]) & (periods.begin_s < slices.edges[-1])
    host = explain_host(run, slices.edges, slices.busy_s, device_timed=steps.device is not None)
    counters = {a: Total.of_slices(slices.edges, s) for a, s in host.loss.items()} if host else {}
    accelerated = bool(steps.device or (host and host.uses_accelerator))
    hints = BatchHints(sent, run.manifest.server.output_layer_share, accelerated, alone=True)
    inside = cost_steps(run, records, requests, during, counters, neighbours, hints)
    return _timeline(requests, admission, stay, slices, inside, host), inside


def _cut(periods: Periods, admission: Admission, stay: Stay) -> _Slices:
    from_s, until_s = admission.arrived_s.min(), stay.left_s.max() + 1e-6
    marks_s = np.concatenate([periods.begin_s, periods.end_s, admission.arrived_s, stay.left_s])
    edges = np.unique(np.append(marks_s, until_s).clip(from_s, until_s))
    in_engine = Level.of_intervals(admission.arrived_s, stay.left_s).occupied()
    return _Slices(periods, edges, in_engine, in_engine.integral().per_slice(edges))


def _timeline(
    requests: Requests,
    admission: Admission,
    stay: Stay,
    slices: _Slices,
    inside: Inside,
    host: Host | None,
) -> Timeline:
    batches, work, periods = inside.batches, inside.work, inside.periods
    seconds = {activity: slices.of(amounts_s) for activity, amounts_s in inside.seconds.items()}
    # The engine had a request of ours, and was in no step.
    seconds[Activity.UNEXPLAINED] += (slices.busy_s - sum(seconds.values())).clip(min=0)
    if host:
        stalls = host.sightings.name(
            Slicer(slices.edges, slices.busy_s), seconds.pop(Activity.UNEXPLAINED)
        )
        seconds |= {kind: seconds.get(kind, 0.0) + lost_s for kind, lost_s in stalls.items()}
        loss = {activity: seconds[activity] for activity in HOST_LOSSES}
        gpu_busy_s = slices.of(inside.device.busy_s) if inside.device else host.gpu_busy_s
        host = replace(host, loss=loss, gpu_busy_s=gpu_busy_s)
    stepping = (batches.our_streams > 0).astype(float)
    others_in_batch = float(
        ratio((batches.streams - batches.our_streams) @ stepping, stepping.sum())
    )
    decode_s = work.cost.work_s(stepping, batches.our_streams + others_in_batch)
    prefill_work_s = np.maximum(work.floor_s - decode_s, work.our_prompts_s)
    on_host = (1 - ratio(inside.losses.device_s, inside.losses.net_s)).clip(0, 1)
    traffic = _traffic(inside)
    return Timeline(
        requests=requests,
        admission=admission,
        stay=stay,
        prefill_s=inside.prefill_s,
        long_prompt=inside.long_prompt,
        edges=slices.edges,
        busy_s=slices.busy_s,
        seconds=seconds,
        progress=Progress(
            slices.in_engine, periods.total(stepping), periods.total(batches.our_streams)
        ),
        step_cost=work.cost,
        prefill_work_s=slices.of(prefill_work_s * (batches.our_tokens > 0)),
        others_in_batch=others_in_batch,
        others_are_long=prompts_are_long(traffic.prompts.tokens, prompt_sizes(requests)),
        host=host,
        traffic=traffic,
        prefill_floor_s=work.floor_s,
        mixed_steps=bool(inside.steps.settings.get(Setting.MIXED_STEPS, 1)),
        host_work_share=on_host[periods.at(slices.edges[:-1])] if inside.device else 0.0,
    )


def _traffic(inside: Inside) -> Traffic:
    steps, members, periods, during = inside.steps, inside.members, inside.periods, inside.during
    seats = members.seats
    theirs = members.owner[seats.sequence] == NOBODY
    read = (
        theirs
        & seats.prefill
        & ~members.recomputing
        & (during[seats.first] | during[seats.end - 1])
    )
    amounts = seats.tokens * seats.steps * read
    tokens = np.bincount(seats.sequence, amounts, len(members.rows)).astype(float)
    readers = tokens > 0
    last = members.reduce(np.maximum, np.where(read, seats.end - 1, 0), 0)[readers]
    prompts = OtherPrompts(members.arrived_s[readers], periods.end_s[last], tokens[readers])
    others = members.per_step(theirs / members.choices[seats.sequence])
    running, waiting, others = (
        values[during].astype(float) for values in (steps.sequences, steps.waiting, others)
    )
    return Traffic(True, prompts, Occupancy(periods.end_s[during], running, waiting, others))
