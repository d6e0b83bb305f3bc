"""The lanes of the streams, the engine and its device."""

from collections.abc import Iterator

import numpy as np

from stallscope.diagnosis.engine.device_time import device_time
from stallscope.diagnosis.overview.lanes import Axis, Lane, Spikes, peaks, rounded
from stallscope.engines.engine import Signal
from stallscope.run.reader import Run
from stallscope.signals.chunks import Streams
from stallscope.signals.metrics import Metrics
from stallscope.signals.series import Floats, Ints, Total, groups
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import WORK
from stallscope.timeline.steps.device import utilisation
from stallscope.timeline.steps.probed import ProbedSteps
from stallscope.units import counted

_MOST_SPIKES = 12_000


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
    spikes = Spikes("gap", axis.place(starts_s[kept]), rounded(longest_s[kept] * 1000, 3), notes)
    return Lane(
        "Inter-chunk latency", "ms", spikes=[spikes] * bool(notes), note=_thinned(axis, count)
    )


def engine_lanes(
    axis: Axis, run: Run, timeline: RequestTimeline, probed: ProbedSteps | None
) -> Iterator[Lane]:
    if probed:
        yield _steps_lane(axis, probed)
    edges = axis.edges(timeline.edges, timeline.busy_s - sum(timeline.seconds[s] for s in WORK))
    seconds = {
        state.value: Total.of_slices(timeline.edges, amounts_s).per_slice(edges)
        for state, amounts_s in timeline.seconds.items()
    }
    yield Lane("Engine state", "%", top=100, stack=axis.percentages(edges, seconds))
    yield _device_lane(axis, run, timeline, probed, edges)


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
        lengths_ms = rounded(periods.length_s[steps] * 1000, 3)
        return Spikes(name, axis.place(periods.start_s[steps]), lengths_ms, list(map(note, steps)))

    every = [spikes(names[kind], shown[rows]) for kind, rows in groups(main).items()]
    return Lane("Engine steps", "ms", spikes=every, note=_thinned(axis, len(during)))


def _thinned(axis: Axis, count: int) -> str:
    each_ms = 1000 * axis.length_s / _MOST_SPIKES
    return f"of {count:,}, the longest in each {each_ms:,.1f} ms" * (count > _MOST_SPIKES)


def _device_lane(
    axis: Axis, run: Run, timeline: RequestTimeline, probed: ProbedSteps | None, edges: Floats
) -> Lane:
    counted = utilisation(run)
    curves = axis.rate("utilization.gpu", counted, 100) if counted else []
    if not (probed and (spent := device_time(timeline, probed, edges))):
        return Lane("GPU utilisation", "%", top=100, curves=curves)
    busy_s, idle_s = spent
    stack = axis.percentages(edges, busy_s | {f"idle: {why}": s for why, s in idle_s.items()})
    title = f"{'GPU' if probed.device else 'CPU'} time, busy and idle"
    return Lane(title, "%", top=100, stack=stack, curves=curves)


def metrics_lanes(axis: Axis, metrics: Metrics) -> list[Lane]:
    def lane(title: str, unit: str, factor: float, *signals: Signal) -> Lane:
        curves = [
            curve
            for signal in signals
            if (series := metrics.series.get(signal))
            for curve in axis.gauge(signal.replace("_", " "), series.time_s, factor * series.values)
        ]
        return Lane(title, unit, curves=curves)

    return [
        lane("Running and waiting requests, all clients", "", 1, Signal.RUNNING, Signal.WAITING),
        lane("KV cache usage", "%", 100, Signal.KV_USAGE),
    ]
