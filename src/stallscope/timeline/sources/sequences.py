"""A watched engine's timeline from the probe's steps, which are costed as those of a load are."""

from dataclasses import replace

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.run.probe_tables import BatchMember, Setting, Step
from stallscope.run.reader import Run
from stallscope.signals.gpus import GpuNeighbours
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import Intervals, Level, ratio
from stallscope.timeline.assumptions import LOOP_TURNS, SEQUENCE_AS_TOKEN, WAIT_IN_PAUSE
from stallscope.timeline.gauges.concurrency import timed_concurrency
from stallscope.timeline.gauges.frontend import frontend_waits_s
from stallscope.timeline.gauges.timeline import Basis, GaugeTimeline, LongPrefills, Queues
from stallscope.timeline.host import Host
from stallscope.timeline.sources.gauges import segment_edges
from stallscope.timeline.sources.probe import StepSlices, slice_steps, time_steps
from stallscope.timeline.state import State
from stallscope.timeline.stepcost import StepCost
from stallscope.timeline.steps.probed import ProbedSteps, Records, read_records
from stallscope.timeline.steps.request_times import blocked_steps, passing_over, preempted_intervals

# With more of the requests than this, long prompts are the traffic and not a part of it.
_MOST_LONG_SHARE = 0.75


def sequence_timeline(
    run: Run, metrics: Metrics, neighbours: GpuNeighbours
) -> tuple[GaugeTimeline, ProbedSteps] | str | None:
    """None without a step that had a batch. A string says why they cannot be used."""
    if not (len(run.tables[Step]) and len(run.tables[BatchMember])):
        return None
    if isinstance(records := read_records(run, None), str):
        return records
    edges, steps, members = segment_edges(run), records.steps, records.members
    if records.periods.start_s[0] >= edges[-1]:
        return None
    present, running = _request_intervals(records, metrics, edges[-1])
    in_engine = present.level().occupied()
    concurrency = timed_concurrency(
        running, _waiting(records, present, running), in_engine, present.end_s, edges
    )
    slices = StepSlices(records.periods, edges, in_engine, concurrency.likely_s)
    probed, host = time_steps(run, records, slices, neighbours, None)
    seconds, host = slice_steps(slices, probed, host)
    slots = steps.settings.get(Setting.SLOTS) or run.manifest.server.slots
    full, lacking = blocked_steps(steps, members)
    no_slot, no_room = (
        slices.of(records.periods.length_s * blocked)
        for blocked in (full | passing_over(steps, members), lacking)
    )
    frontend_s = frontend_waits_s(run, probed.frontend, present, edges)
    timeline = GaugeTimeline(
        basis=Basis.REQUESTS,
        edges=edges,
        busy_s=slices.busy_s,
        seconds=seconds,
        host=host,
        assumed=probed.assumed
        | {
            state: WAIT_IN_PAUSE if state is State.PAUSED else LOOP_TURNS
            for state, s in frontend_s.items()
            if s.sum() > np.sum(seconds.get(state, 0))
        },
        running=concurrency.running,
        waiting=concurrency.waiting,
        concurrency=concurrency,
        queues=Queues(no_slot > no_room, (no_room >= no_slot) & (no_room > 0), slots),
        long_prefills=_long_prefills(probed, slices, present, running),
        step_cost=_step_cost(probed, host, run.manifest.server.output_layer_share),
        frontend_s=frontend_s,
    )
    return timeline, probed


def _request_intervals(records: Records, metrics: Metrics, end_s: float) -> tuple[Intervals, Level]:
    """When each request was in the engine, and how many were running.

    The probe records no ends: the last step's requests have left, unless the gauge still has some.
    """
    members, periods = records.members, records.periods
    first = members.per_request(np.minimum, members.first_step, members.step_count).astype(int)
    last = members.per_request(np.maximum, members.last_step, 0).astype(int)
    started_s, left_s = periods.start_s[first], periods.end_s[last]
    preempted = preempted_intervals(members, periods, last, started_s, left_s)
    if (gauge := metrics.series.get(Signal.RUNNING)) and gauge.values[-1] > 0:
        left_s = np.where(last == len(periods.end_s) - 1, np.maximum(left_s, end_s + 1), left_s)
    arrived_s = np.minimum(members.per_request(np.minimum, members.arrived_s, np.inf), started_s)
    running = Level.of_intervals(
        np.sort(np.append(started_s, preempted.end_s)),
        np.sort(np.append(left_s, preempted.start_s)),
    )
    return Intervals(arrived_s, left_s), running


def _waiting(records: Records, present: Intervals, running: Level) -> Level:
    """The steps' own count also has requests that were never started."""
    counted = records.periods.level(records.steps.waiting)
    times_s = np.unique(np.concatenate([counted.times, running.times, present.start_s]))
    started = present.level().at(times_s) - running.at(times_s)
    return Level(times_s, np.maximum(started, counted.at(times_s)))


def _long_prefills(
    probed: ProbedSteps, slices: StepSlices, present: Intervals, running: Level
) -> LongPrefills:
    """Such a prefill stalls every running request whose own long prompt is not in the step."""
    members, periods, long = probed.members, probed.periods, probed.long_prompt
    own = members.spans.prefill & long[members.owner[members.spans.sequence]]
    in_prefill = members.per_step(own / members.choices[members.spans.sequence])
    stalled = (running.at(periods.start_s + periods.length_s / 2) - in_prefill).clip(min=0)
    prefill_s = probed.seconds[State.LONG_PREFILL]
    own_s = (present.end_s.clip(max=slices.edges[-1]) - present.start_s)[long].sum()
    return LongPrefills(
        tokens=float((members.spans.tokens * members.spans.steps)[own].sum()),
        stalled=ratio(slices.of(prefill_s * stalled), slices.of(prefill_s)),
        own_s=float(own_s) if long.mean() < _MOST_LONG_SHARE else 0.0,
    )


def _step_cost(
    probed: ProbedSteps, host: Host | None, output_layer_share: float | None
) -> StepCost | None:
    """None unless the cost of a larger batch was timed, or follows from a CPU's prefills."""
    cost, tokens = probed.work.cost, probed.batches.our_tokens.sum()
    if not cost.prior:
        return cost
    if not tokens or not host or host.uses_accelerator:
        return None
    # A prompt's tokens skip the output layer, which every decoding sequence goes through.
    token_s = probed.prefill_s.sum() / tokens / (1 - (output_layer_share or 0.0))
    return replace(cost.with_slope(SEQUENCE_AS_TOKEN.value * token_s), prior=SEQUENCE_AS_TOKEN)
