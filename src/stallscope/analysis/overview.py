"""A run thinned to what one chart can show. Times are seconds since the load began."""

from collections.abc import Iterable

import msgspec
import numpy as np

from stallscope.analysis.budget import Phase
from stallscope.analysis.chunks import Gaps, Streams
from stallscope.analysis.metrics import Metrics
from stallscope.analysis.requests import Requests
from stallscope.analysis.series import Floats, Level, Total, ratio
from stallscope.analysis.timeline import Timeline
from stallscope.engines.engine import Signal

_MAX_REQUESTS = 300
_MAX_BINS = 600
_SHORTEST_BIN_S = 0.1


class Span(msgspec.Struct, frozen=True):
    request: int
    phase: Phase
    start_s: float
    end_s: float


class Overview(msgspec.Struct, frozen=True):
    """Every series has one value for each of `times_s`; `activity` and `host` are percentages."""

    spans: list[Span]
    times_s: list[float]
    longest_gap_ms: list[float | None]
    activity: dict[str, list[float]]
    engine: dict[str, list[float]]
    host: dict[str, list[float]]


def build_overview(
    sent: Requests, streams: Streams, metrics: Metrics, timeline: Timeline | None
) -> Overview | None:
    requests = sent.answered_load()
    if not len(requests):
        return None
    origin_s, end_s = requests.span_s
    bins = np.linspace(
        origin_s, end_s, int(np.clip((end_s - origin_s) / _SHORTEST_BIN_S, 1, _MAX_BINS)) + 1
    )
    middles_s = (bins[:-1] + bins[1:]) / 2

    def percent(edges: Floats, series: dict[str, Floats]) -> dict[str, list[float]]:
        return {
            name: _rounded(
                100 * ratio(Total.of_slices(edges, seconds).per_slice(bins), np.diff(bins))
            )
            for name, seconds in series.items()
            if seconds.sum() > 1e-6
        }

    return Overview(
        spans=_spans(requests, timeline, origin_s),
        times_s=_rounded(middles_s - origin_s),
        longest_gap_ms=_longest_gaps_ms(streams.gaps(requests.id), bins),
        activity=percent(timeline.edges, {a.value: s for a, s in timeline.seconds.items()})
        if timeline
        else {},
        engine={
            signal.value: _rounded(Level(series.time_s, series.values).at(middles_s))
            for signal in (Signal.RUNNING, Signal.WAITING)
            if (series := metrics.series.get(signal))
        },
        host=percent(timeline.edges, _host_seconds(timeline)) if timeline else {},
    )


def _host_seconds(timeline: Timeline) -> dict[str, Floats]:
    if not (host := timeline.host):
        return {}
    gpu = {} if host.gpu_busy_s is None else {"GPU busy": host.gpu_busy_s}
    return {"engine on a CPU": host.run_s, "engine in the run queue": host.wait_s, **gpu}


def _spans(requests: Requests, timeline: Timeline | None, origin_s: float) -> list[Span]:
    """Of an even sample of the requests and of the slowest."""
    arrived_s = timeline.admission.through_s if timeline else requests.sent_s
    started_s = timeline.admission.started_s if timeline else requests.sent_s
    marks_s = [
        requests.scheduled_s,
        requests.sent_s,
        arrived_s,
        started_s,
        np.maximum(requests.first_s, started_s),
        requests.last_s,
    ]
    slowest = np.argsort(requests.last_s - requests.scheduled_s)[-_MAX_REQUESTS // 3 :]
    sample = np.linspace(0, len(requests) - 1, _MAX_REQUESTS - len(slowest)).astype(int)
    return [
        Span(
            int(requests.id[index]),
            phase,
            *_rounded(np.array([start_s[index], end_s[index]]) - origin_s),
        )
        for index in np.union1d(slowest, sample)
        for phase, start_s, end_s in zip(Phase, marks_s, marks_s[1:], strict=False)
        if end_s[index] > start_s[index]
    ]


def _longest_gaps_ms(blocks: Iterable[Gaps], bins: Floats) -> list[float | None]:
    longest_s = np.full(len(bins) - 1, -1.0)
    for gaps in blocks:
        ends_in = (np.searchsorted(bins, gaps.end_s) - 1).clip(0, len(longest_s) - 1)
        np.maximum.at(longest_s, ends_in, gaps.end_s - gaps.start_s)
    return [None if gap_ms < 0 else gap_ms for gap_ms in _rounded(longest_s * 1000)]


def _rounded(values: Floats) -> list[float]:
    return [float(value) for value in values.round(4)]
