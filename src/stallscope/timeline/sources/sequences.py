"""A watched engine's timeline from the probe's steps, which are costed as those of a load are."""

import numpy as np

from stallscope.engines.engine import Signal
from stallscope.run.clock import NS_PER_S
from stallscope.run.probe_tables import LoopTick, Setting, Step
from stallscope.run.reader import Run
from stallscope.signals.gpus import GpuNeighbours
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import Floats, Intervals, Level, ratio, run_seconds
from stallscope.timeline.assumptions import LOOP_TURNS
from stallscope.timeline.gauges.concurrency import timed_concurrency
from stallscope.timeline.gauges.timeline import Basis, GaugeTimeline, LongPrefills, Queues
from stallscope.timeline.sources.gauges import segment_edges
from stallscope.timeline.sources.probe import StepSlices, slice_steps, time_steps
from stallscope.timeline.state import State
from stallscope.timeline.steps.frontend import Frontend
from stallscope.timeline.steps.probed import ProbedSteps, Records, read_records
from stallscope.timeline.steps.request_times import blocked_steps, preempted_intervals

# With more of the requests than this, long prompts are the traffic and not a part of it.
_MOST_LONG_SHARE = 0.75
# A request reaches the engine this soon after the event loop is free again.
_HANDOVER_S = 0.005


def sequence_timeline(
    run: Run, metrics: Metrics, neighbours: GpuNeighbours
) -> tuple[GaugeTimeline, ProbedSteps] | None:
    """None without steps that can be used."""
    if not len(run.tables[Step]) or isinstance(records := read_records(run, None), str):
        return None
    edges, steps, members = segment_edges(run), records.steps, records.members
    present, running = _request_intervals(records, metrics, edges[-1])
    in_engine = present.level().occupied()
    concurrency = timed_concurrency(
        running, _waiting(records, present, running), in_engine, present.end_s, edges
    )
    slices = StepSlices(records.periods, edges, in_engine, concurrency.likely_s)
    probed, host = time_steps(run, records, slices, neighbours, None)
    seconds, host = slice_steps(slices, probed, host)
    slots = steps.settings.get(Setting.SLOTS) or run.manifest.server.slots
    no_slot, no_room = (
        slices.of(records.periods.length_s * blocked) for blocked in blocked_steps(steps, members)
    )
    timeline = GaugeTimeline(
        basis=Basis.REQUESTS,
        edges=edges,
        busy_s=slices.busy_s,
        seconds=seconds,
        host=host,
        assumed=probed.assumed | {State.FRONTEND: LOOP_TURNS},
        running=concurrency.running,
        waiting=concurrency.waiting,
        concurrency=concurrency,
        queues=Queues(no_slot > no_room, (no_room >= no_slot) & (no_room > 0), slots),
        long_prefills=_long_prefills(probed, slices, present, running),
        frontend_s=_in_frontend_s(run, probed.frontend, present, edges),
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
    own = members.seats.prefill & long[members.owner[members.seats.sequence]]
    in_prefill = members.per_step(own / members.choices[members.seats.sequence])
    stalled = (running.at(periods.start_s + periods.length_s / 2) - in_prefill).clip(min=0)
    prefill_s = probed.seconds[State.LONG_PREFILL]
    own_s = (present.end_s.clip(max=slices.edges[-1]) - present.start_s)[long].sum()
    return LongPrefills(
        tokens=float((members.seats.tokens * members.seats.steps)[own].sum()),
        stalled=ratio(slices.of(prefill_s * stalled), slices.of(prefill_s)),
        own_s=float(own_s) if long.mean() < _MOST_LONG_SHARE else 0.0,
    )


def _in_frontend_s(
    run: Run, frontend: Frontend, present: Intervals, edges: Floats
) -> dict[State, Floats]:
    """No client's times are known, so the wait is how late the event loop was at that moment."""
    ticks_s = run_seconds(run, run.column(LoopTick, "time_ns"))
    if not len(ticks_s):
        return {}
    late_s = LOOP_TURNS.value * run.column(LoopTick, "late_ns").clip(min=0) / NS_PER_S
    late = Intervals(ticks_s - late_s, ticks_s + _HANDOVER_S).level().occupied()
    # The spell of lateness that each moment falls into.
    changes_s = late.times[np.diff(late.levels, prepend=0) != 0]

    def spell_s(at_s: Floats, side: int) -> Floats:
        place = np.searchsorted(changes_s, at_s, side="right") - 1
        return np.where(place % 2 == 0, changes_s[(place + side) % len(changes_s)], at_s)

    arrived_s, left_s = present.start_s, present.end_s
    longest_s = late_s.max()
    passages = (
        Intervals(np.maximum(spell_s(arrived_s, 0), arrived_s - longest_s), arrived_s),
        Intervals(left_s, np.minimum(spell_s(left_s, 1), left_s + longest_s)),
    )
    lost: dict[State, Floats] = {}
    for passage in passages:
        for state, held_s in frontend.holdups(passage.start_s, passage.end_s).items():
            sliced_s = passage.level(ratio(held_s, passage.length_s)).integral().per_slice(edges)
            lost[state] = lost.get(state, 0.0) + sliced_s
    return lost
