"""What the analysis made of the engine's time: its states, and its stalls."""

from collections.abc import Mapping, Sequence

import numpy as np

from stallscope.diagnosis.engine.stalls import Stall
from stallscope.diagnosis.watch.results import Incident
from stallscope.exports.perfetto.engine import ENGINE
from stallscope.exports.perfetto.events import Blocks, Slices, Trace
from stallscope.exports.request_phases import run_ns, state_column
from stallscope.run.clock import NS_PER_S
from stallscope.run.reader import Run
from stallscope.signals.series import Floats, Total
from stallscope.timeline.gauges.timeline import GaugeTimeline
from stallscope.timeline.requests import RequestTimeline
from stallscope.timeline.state import WORK, State

_BIN_S = 0.1
_MAX_BINS = 20_000
_MIN_SHARE = 0.002
_WORKING = "working"


def timeline_events(trace: Trace, run: Run, timeline: RequestTimeline) -> Blocks:
    seconds: dict[str, Floats] = {str(state): s for state, s in timeline.seconds.items()}
    on_host_s = {work: timeline.seconds[work] * timeline.host_work_share for work in WORK}
    seconds |= {work: seconds[work] - part_s for work, part_s in on_host_s.items()}
    seconds[State.HOST_WORK.value] = np.sum(list(on_host_s.values()), axis=0)
    return _state_events(trace, run, timeline.edges, seconds)


def stretch_events(trace: Trace, run: Run, stretch: GaugeTimeline) -> Blocks:
    seconds = {_WORKING: stretch.work_s} | {str(s): stretch.seconds[s] for s in stretch.losses}
    return _state_events(trace, run, stretch.edges, seconds)


def stall_events(trace: Trace, origin_ns: int, stalls: Sequence[Stall | Incident]) -> Blocks:
    """Their times count from `origin_ns`."""
    facts = [
        (stall.seconds, stall.culprit)
        if isinstance(stall, Stall)
        else (stall.duration_s, stall.evidence)
        for stall in stalls
    ]
    start_s = np.array([stall.start_s for stall in stalls])
    span_s = np.array([start_s, start_s + [seconds for seconds, _ in facts]])
    start_ns, end_ns = origin_ns + np.rint(span_s * NS_PER_S).astype(np.int64)
    details = {"why": np.array([why for _, why in facts], object)}
    names = [stall.cause for stall in stalls]
    return trace.track(ENGINE, "Stalls", Slices("stall", names, start_ns, end_ns, details))


def _state_events(trace: Trace, run: Run, edges: Floats, seconds: Mapping[str, Floats]) -> Blocks:
    """A slice is named for the state that took most of it. The counters show the others too."""
    busy_s = sum(amounts_s.sum() for amounts_s in seconds.values())
    seconds = {state: s for state, s in seconds.items() if s.any()}
    if not seconds:
        return
    yield from trace.track(ENGINE, "Mostly", _dominant_states(run, edges, seconds))
    count = int(np.clip(np.ptp(edges) / _BIN_S, 1, _MAX_BINS))
    bins = np.linspace(edges[0], edges[-1], count + 1)
    for state, amounts_s in seconds.items():
        if amounts_s.sum() >= _MIN_SHARE * busy_s:
            percent = 100 * Total.of_slices(edges, amounts_s).per_slice(bins) / np.diff(bins)
            yield from trace.counter(ENGINE, state, "%", run_ns(run, bins), np.append(percent, 0))


def _dominant_states(run: Run, edges: Floats, seconds: Mapping[str, Floats]) -> Slices:
    amounts_s = np.array(list(seconds.values()))
    idle_s = np.diff(edges) - amounts_s.sum(axis=0)
    main = np.vstack([idle_s, amounts_s]).argmax(axis=0) - 1
    firsts = np.flatnonzero(np.diff(main, prepend=-2))
    marks_ns = run_ns(run, np.append(edges[firsts], edges[-1]))
    spent_ms = (1000 * np.add.reduceat(amounts_s, firsts, axis=1)).round(3)
    details = {
        state_column(state): np.where(ms > 0, ms, np.nan)
        for state, ms in zip(seconds, spent_ms, strict=True)
    }
    names = np.array(list(seconds), object)[main[firsts]]
    slices = Slices("state", names, marks_ns[:-1], marks_ns[1:], details)
    return slices.where(np.flatnonzero((main[firsts] >= 0) & (np.diff(marks_ns) > 0)))
