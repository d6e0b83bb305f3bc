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
from stallscope.timeline.requests import RequestTimeline, RequestTimes
from stallscope.timeline.state import HOST_LOSSES, State
from stallscope.timeline.stepcost import BatchHints, ShortPrompts, time_short_prompts
from stallscope.timeline.steps.members import NOBODY
from stallscope.timeline.steps.pauses import engine_pids, paused_s
from stallscope.timeline.steps.periods import Periods
from stallscope.timeline.steps.probed import ProbedSteps, Records, cost_steps, read_records
from stallscope.timeline.steps.request_times import time_requests
from stallscope.timeline.timeline import prompts_are_long
from stallscope.timeline.traffic import Occupancy, OtherPrompts, Traffic


@dataclass(frozen=True)
class StepSlices:
    """The slices of a timeline, and the steps that are laid over them."""

    periods: Periods
    edges: Floats
    in_engine: Level
    busy_s: Floats

    def of(self, amounts: Floats) -> Floats:
        """From an amount for each step."""
        spread = self.periods.total(amounts).per_slice(self.edges)
        return np.where(self.busy_s > 0, spread.clip(min=0), 0.0)


def probed_timeline(
    run: Run, sent: Requests, neighbours: GpuNeighbours
) -> tuple[RequestTimeline, ProbedSteps] | str:
    """A string says why the probe's steps cannot be used. The run must have some."""
    requests = sent.answered_load()
    if isinstance(records := read_records(run, requests), str):
        return records
    steps, periods = records.steps, records.periods
    paused = paused_s(run, engine_pids(run), *PauseKind)
    requests = replace(requests, first_s=np.fmin(requests.first_s, requests.last_s))
    admission, times = time_requests(
        requests, steps, records.members, periods, records.frontend, paused
    )
    requests = _as_stepped(requests, times)
    slices = _cut(periods, admission, times)
    probed, host = time_steps(run, records, slices, neighbours, time_short_prompts(sent))
    return _timeline(requests, admission, times, slices, probed, host), probed


def _as_stepped(requests: Requests, times: RequestTimes) -> Requests:
    """An answer that came whole gets the times at which the engine made its tokens."""
    whole, steps = requests.whole, times.decode_steps
    tpot_s = np.where(steps > 0, ratio(times.left_s - times.first_s, steps), np.nan)
    return replace(
        requests,
        first_s=np.where(whole, times.first_s, requests.first_s),
        tpot_s=np.where(whole, tpot_s, requests.tpot_s),
        later_tokens=np.where(whole, steps, requests.later_tokens),
    )


def time_steps(
    run: Run,
    records: Records,
    slices: StepSlices,
    neighbours: GpuNeighbours,
    short_prompts: ShortPrompts | None,
) -> tuple[ProbedSteps, Host | None]:
    """What each step cost, with the host's counters telling why it waited."""
    periods, edges, timed = records.periods, slices.edges, records.steps.device is not None
    during = (periods.end_s > edges[0]) & (periods.start_s < edges[-1])
    host = explain_host(run, edges, slices.busy_s, device_timed=timed)
    counters = {state: Total.of_slices(edges, s) for state, s in host.loss.items()} if host else {}
    accelerated = timed or bool(host and host.uses_accelerator)
    hints = BatchHints(short_prompts, run.manifest.server.output_layer_share, accelerated, True)
    return cost_steps(run, records, during, counters, neighbours, hints), host


def slice_steps(
    slices: StepSlices, probed: ProbedSteps, host: Host | None
) -> tuple[dict[State, Floats], Host | None]:
    """The seconds of each state in each slice, and the host with what it really cost."""
    seconds = {state: slices.of(amounts_s) for state, amounts_s in probed.seconds.items()}
    # The engine had a request, and was in no step.
    seconds[State.UNEXPLAINED] += (slices.busy_s - sum(seconds.values())).clip(min=0)
    if not host:
        return seconds, None
    slicer = Slicer(slices.edges, slices.busy_s)
    stalls = host.samples.attribute(slicer, seconds.pop(State.UNEXPLAINED))
    seconds |= {state: seconds.get(state, 0.0) + lost_s for state, lost_s in stalls.items()}
    gpu_busy_s = slices.of(probed.device.busy_s) if probed.device else host.gpu_busy_s
    return seconds, replace(host, loss={s: seconds[s] for s in HOST_LOSSES}, gpu_busy_s=gpu_busy_s)


def _cut(periods: Periods, admission: Admission, times: RequestTimes) -> StepSlices:
    """At every step, and wherever a request of ours enters or leaves the engine."""
    from_s, until_s = admission.arrived_s.min(), times.left_s.max() + 1e-6
    marks_s = np.concatenate([periods.start_s, periods.end_s, admission.arrived_s, times.left_s])
    edges = np.unique(np.append(marks_s, until_s).clip(from_s, until_s))
    in_engine = Level.of_intervals(admission.arrived_s, times.left_s).occupied()
    return StepSlices(periods, edges, in_engine, in_engine.integral().per_slice(edges))


def _timeline(
    requests: Requests,
    admission: Admission,
    times: RequestTimes,
    slices: StepSlices,
    probed: ProbedSteps,
    host: Host | None,
) -> RequestTimeline:
    batches, work, periods = probed.batches, probed.work, probed.periods
    seconds, host = slice_steps(slices, probed, host)
    stepping = (batches.our_streams > 0).astype(float)
    others_in_batch = float(
        ratio((batches.streams - batches.our_streams) @ stepping, stepping.sum())
    )
    decode_s = work.cost.work_s(stepping, batches.our_streams + others_in_batch)
    prefill_work_s = np.maximum(work.floor_s - decode_s, work.our_prompts_s)
    on_host = (1 - ratio(probed.losses.device_s, probed.losses.net_s)).clip(0, 1)
    traffic = _traffic(probed)
    return RequestTimeline(
        requests=requests,
        admission=admission,
        times=times,
        prefill_s=probed.prefill_s,
        long_prompt=probed.long_prompt,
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
        assumed=probed.assumed,
        traffic=traffic,
        prefill_floor_s=work.floor_s,
        mixed_steps=bool(probed.steps.settings.get(Setting.MIXED_STEPS, 1)),
        host_work_share=on_host[periods.at(slices.edges[:-1])] if probed.device else 0.0,
    )


def _traffic(probed: ProbedSteps) -> Traffic:
    steps, members, periods, during = probed.steps, probed.members, probed.periods, probed.during
    spans = members.spans
    theirs = members.owner[spans.sequence] == NOBODY
    in_load = during[spans.first] | during[spans.end - 1]
    prefilled = theirs & spans.prefill & ~members.recomputing & in_load
    amounts = spans.tokens * spans.steps * prefilled
    tokens = np.bincount(spans.sequence, amounts, len(members.rows)).astype(float)
    in_prefill = tokens > 0
    last = members.reduce(np.maximum, np.where(prefilled, spans.end - 1, 0), 0)[in_prefill]
    prompts = OtherPrompts(members.arrived_s[in_prefill], periods.end_s[last], tokens[in_prefill])
    others = members.per_step(theirs / members.choices[spans.sequence])
    running, waiting, others = (
        values[during].astype(float) for values in (steps.sequences, steps.waiting, others)
    )
    return Traffic(True, prompts, Occupancy(periods.end_s[during], running, waiting, others))
