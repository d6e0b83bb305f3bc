"""Builds the data of a load's page: its timeline, distributions and roofline."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from stallscope.diagnosis.engine.analysis import EngineAnalysis
from stallscope.diagnosis.overview import engine
from stallscope.diagnosis.overview.delays import Delays
from stallscope.diagnosis.overview.distributions import Distribution, distributions
from stallscope.diagnosis.overview.host import host_lanes
from stallscope.diagnosis.overview.lanes import Axis, Lane
from stallscope.diagnosis.overview.moments import Moment, worst_moment
from stallscope.diagnosis.overview.requests import RequestView, choose, client_view, with_budgets
from stallscope.floors.results import Roofline
from stallscope.run.reader import Run
from stallscope.signals.chunks import Streams
from stallscope.signals.metrics import Metrics
from stallscope.signals.requests import Requests, ends_s


class TimelineView(msgspec.Struct, frozen=True):
    """What the page's timeline draws. `requests` are some of the `request_count`."""

    length_s: float
    lanes: list[Lane]
    moments: dict[str, Moment] = {}
    requests: Sequence[RequestView] = ()
    request_count: int = 0
    # The Unix time at which it begins, for an axis that is a clock.
    started_s: float | None = None


@dataclass(frozen=True)
class Overview:
    timeline: TimelineView
    distributions: list[Distribution]
    # The floor of the usual decode step, and the milliseconds that it took.
    step: tuple[Roofline, float] | None


def build_overview(
    run: Run, sent: Requests, streams: Streams, metrics: Metrics, analysed: EngineAnalysis | None
) -> Overview | None:
    load = sent.load()
    if not load.answered.any():
        return None
    ended_s = ends_s(run, load)
    # Stalls and the device's seconds count from the first request that was answered.
    axis = Axis(sent.answered_load().span_s[0], float(ended_s.max()))
    lanes, moments = [engine.gaps_lane(axis, streams, load.id)], dict[str, Moment]()
    if analysed:
        timeline, probed = analysed.seen.timeline, analysed.seen.probed
        lanes += engine.engine_lanes(axis, run, timeline, probed)
        moments = {
            found.cause: worst_moment(axis, timeline, found, analysed.stalls)
            for found in analysed.ranking.confirmed
        }
    lanes += [*engine.metrics_lanes(axis, metrics), *host_lanes(axis, run)]
    chosen = choose(load, ended_s, [moment.request for moment in moments.values()])
    shown = client_view(axis, load, ended_s, chosen)
    if analysed:
        delays = Delays(timeline, probed, analysed.ranking.confirmed)
        shown = list(with_budgets(shown, axis, timeline, delays))
    lanes = [lane for lane in lanes if lane.stack or lane.spikes or lane.curves]
    view = TimelineView(axis.length_s, lanes, moments, shown, len(load))
    step = None
    if analysed and analysed.floor:
        step = analysed.floor, 1000 * analysed.seen.timeline.step_cost.step_s
    return Overview(view, list(distributions(load, streams)), step)
