"""The lanes of the streams, the engine and its device."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stallscope.causes.base.candidate import Candidate
from stallscope.diagnosis.engine.analysis import EngineAnalysis
from stallscope.diagnosis.engine.device_time import device_time
from stallscope.diagnosis.overview.lanes import Axis, Curve, Lane, Spikes, Stack, peaks, rounded
from stallscope.engines.engine import Signal
from stallscope.run.probe_tables import Step
from stallscope.run.reader import Run
from stallscope.signals.chunks import Streams
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import Floats, Intervals, Ints, Total, groups, ratio, row_times_s
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import WORK
from stallscope.timeline.steps.device import utilisation
from stallscope.timeline.steps.probed import ProbedSteps
from stallscope.units import counted

_MOST_SPIKES = 12_000
_REQUESTS = "Running and waiting requests"


@dataclass(frozen=True)
class ShownEngine:
    """Only one of several has a `name`, and the `request_ids` that it is known to have served.

    `found` are the result's findings that cost time on it.
    """

    run: Run
    metrics: Metrics
    analysed: EngineAnalysis | None = None
    found: Sequence[Candidate] = ()
    name: str = ""
    request_ids: Ints = field(default_factory=lambda: np.zeros(0, np.int64))


def gaps_lane(axis: Axis, streams: Streams, ids: Ints) -> Lane:
    longest_s, starts_s, owners = np.zeros((3, _MOST_SPIKES))
    count = 0
    for gaps in streams.gaps(ids):
        bins, lengths_s = axis.bins(gaps.end_s, _MOST_SPIKES), gaps.length_s
        best = peaks(bins, lengths_s)
        best, count = best[lengths_s[best] > longest_s[bins[best]]], count + len(bins)
        longest_s[bins[best]], starts_s[bins[best]] = lengths_s[best], gaps.start_s[best]
        owners[bins[best]] = gaps.request[best]
    kept = longest_s > 0
    notes = [f"request {owner:.0f}" for owner in owners[kept]]
    spikes = axis.spikes("gap", Intervals(starts_s, starts_s + longest_s).where(kept), notes)
    return Lane(
        "Inter-chunk latency", "ms", spikes=[spikes] * bool(notes), note=_thinned(axis, count)
    )


def occupancy_lanes(axis: Axis, shown: ShownEngine) -> list[Lane]:
    """What it held, and what it did."""
    timeline = shown.analysed.seen.timeline if shown.analysed else None
    lanes = [_requests_lane(axis, shown.metrics, timeline), kv_lane(axis, shown, timeline)]
    if not timeline:
        return lanes
    edges = _state_edges(axis, timeline)
    seconds = {
        state.value: Total.of_slices(timeline.edges, amounts_s).per_slice(edges)
        for state, amounts_s in timeline.seconds.items()
    }
    return [*lanes, Lane("Engine state", "%", top=100, stack=axis.percentages(edges, seconds))]


def step_lanes(axis: Axis, shown: ShownEngine) -> list[Lane]:
    if not shown.analysed:
        return []
    timeline, probed = shown.analysed.seen.timeline, shown.analysed.seen.probed
    device = _device_lane(axis, shown.run, timeline, probed, _state_edges(axis, timeline))
    return [_steps_lane(axis, probed), device] if probed else [device]


def _state_edges(axis: Axis, timeline: RequestTimeline) -> Floats:
    return axis.edges(timeline.edges, timeline.busy_s - sum(timeline.seconds[s] for s in WORK))


def _steps_lane(axis: Axis, probed: ProbedSteps) -> Lane:
    periods, batches, names = probed.periods, probed.batches, [a.value for a in probed.seconds]
    shown = during = np.flatnonzero(probed.during)
    if len(during) > _MOST_SPIKES:
        bins = axis.bins(periods.end_s[during], _MOST_SPIKES)
        shown = during[peaks(bins, periods.length_s[during])]
    main = np.argmax([seconds[shown] for seconds in probed.seconds.values()], axis=0)

    def note(step: int) -> str:
        text = (
            f"step {probed.steps.number[step]}: {counted(probed.steps.sequences[step], 'sequence')}"
        )
        tokens = batches.prompt_tokens[step]
        return text + f", {tokens:,.0f} prompt tokens" * bool(tokens)

    def spikes(name: str, steps: Ints) -> Spikes:
        return axis.spikes(name, periods.where(steps), list(map(note, steps)))

    every = [spikes(names[kind], shown[rows]) for kind, rows in groups(main).items()]
    return Lane("Engine steps", "ms", spikes=every, note=_thinned(axis, len(during)))


def _thinned(axis: Axis, count: int) -> str:
    each_ms = 1000 * axis.length_s / _MOST_SPIKES
    return f"of {count:,}, the longest in each {each_ms:,.1f} ms" * (count > _MOST_SPIKES)


def _device_lane(
    axis: Axis, run: Run, timeline: RequestTimeline, probed: ProbedSteps | None, edges: Floats
) -> Lane:
    gpu_s = utilisation(run)
    curves = axis.rate("utilization.gpu", gpu_s, 100) if gpu_s else []
    if not (probed and (spent := device_time(timeline, probed, edges))):
        return Lane("GPU utilisation", "%", top=100, curves=curves)
    busy_s, idle_s = spent
    stack = axis.percentages(edges, busy_s | {f"idle: {why}": s for why, s in idle_s.items()})
    title = f"{'GPU' if probed.device else 'CPU'} time, busy and idle"
    return Lane(title, "%", top=100, stack=stack, curves=curves)


def _requests_lane(axis: Axis, metrics: Metrics, timeline: RequestTimeline | None) -> Lane:
    """Scrapes miss most waits, so they are drawn only for what the requests' own times lack."""
    gauges: list[Curve] = []
    if not (timeline and timeline.traffic.alone):
        for signal in (Signal.RUNNING, Signal.WAITING):
            if (series := metrics.series.get(signal)) and metrics.peak(Signal.RUNNING):
                gauges += axis.samples(f"{signal}, all clients", series.time_s, series.values)
    if not timeline:
        return Lane(_REQUESTS, "", curves=gauges)
    admission, times = timeline.admission, timeline.times
    started = Intervals(admission.started_s, times.left_s).level().integral()
    queued = Intervals(admission.past_cap_s, admission.started_s).level().integral()
    preempted = times.preempted.level().integral()
    exact = np.unique(np.concatenate([started.times, queued.times, preempted.times]))
    edges = axis.edges(exact, queued.per_slice(exact) + preempted.per_slice(exact))
    seconds = {
        "running": (started.per_slice(edges) - preempted.per_slice(edges)).clip(min=0),
        "preempted": preempted.per_slice(edges),
        "waiting": queued.per_slice(edges),
    }
    layers = {n: rounded(ratio(s, np.diff(edges)), 2) for n, s in seconds.items() if s.any()}
    note = "the areas are of this load" * bool(gauges)
    return Lane(_REQUESTS, "", stack=Stack(axis.place(edges), layers), curves=gauges, note=note)


def kv_lane(axis: Axis, shown: ShownEngine, timeline: RequestTimeline | None = None) -> Lane:
    """The scrapes, and what the probe read in each step that left a request waiting."""
    run, scraped = shown.run, shown.metrics.series.get(Signal.KV_USAGE)
    read = (run.column(Step, "waiting") > 0) & (run.column(Step, "kv_usage") > 0)
    times_s, usage = (
        row_times_s(run, Step, "scheduled_ns")[read],
        run.column(Step, "kv_usage")[read],
    )
    if scraped and scraped.values.any():
        kept = np.ones(len(scraped.values), bool)
        if timeline:
            # A running request holds blocks, so a zero then is from a gauge that was not refreshed.
            running = Intervals(timeline.admission.started_s, timeline.times.left_s)
            kept = (scraped.values > 0) | ~running.contains(scraped.time_s)
        times_s = np.append(times_s, scraped.time_s[kept])
        usage = np.append(usage, scraped.values[kept])
    return Lane("KV cache usage", "%", curves=axis.samples("used", times_s, 100 * usage))
