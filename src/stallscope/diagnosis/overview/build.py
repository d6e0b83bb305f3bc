"""Builds the data of a load's page: its timeline, distributions and roofline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from stallscope.diagnosis.overview import engine, replicas
from stallscope.diagnosis.overview.delays import Delays
from stallscope.diagnosis.overview.distributions import Distribution, distributions
from stallscope.diagnosis.overview.engine import ShownEngine
from stallscope.diagnosis.overview.host import host_lanes
from stallscope.diagnosis.overview.lanes import Axis, Lane
from stallscope.diagnosis.overview.moments import Moment, worst_moment
from stallscope.diagnosis.overview.requests import choose, client_view, with_budgets
from stallscope.diagnosis.overview.view import TimelineView
from stallscope.floors.results import Roofline
from stallscope.run.reader import Run
from stallscope.signals.chunks import Streams
from stallscope.signals.requests import Requests, ends_s


@dataclass(frozen=True)
class Overview:
    timeline: TimelineView
    distributions: Sequence[Distribution] = ()
    # The floor of the usual decode step, and the milliseconds that it took.
    step: tuple[Roofline, float] | None = None


class Bins(Protocol):
    """What the engines did, where that is not known request by request."""

    def lanes(self, axis: Axis) -> list[Lane]: ...

    def moments(self, axis: Axis) -> Iterator[tuple[str, Moment]]: ...


def build_overview(
    run: Run, sent: Requests, streams: Streams, engines: Sequence[ShownEngine], bins: Bins | None
) -> Overview | None:
    """The first of the `engines` is drawn in detail."""
    load = sent.load()
    if not load.answered.any():
        return None
    ended_s = ends_s(run, load)
    # Stalls and the device's seconds count from the first request that was answered.
    axis = Axis(sent.answered_load().span_s[0], float(ended_s.max()))
    moments = dict(_moments(axis, engines)) | dict(bins.moments(axis) if bins else ())
    chosen = choose(load, ended_s, [moment.request for moment in moments.values()])
    bands, band = replicas.bands(load.id, engines)
    shown = client_view(axis, load, ended_s, chosen, band)
    for one in engines:
        if one.analysed:
            seen = one.analysed.seen
            delays = Delays(seen.timeline, seen.probed, one.found)
            shown = list(with_budgets(shown, axis, seen.timeline, delays))
    every = engine.gaps_lane(axis, streams, load.id), *_engine_lanes(axis, engines, bins)
    view = TimelineView(
        axis.length_s, [lane for lane in every if lane.is_drawn], moments, shown, len(load), bands
    )
    step = None
    if (analysed := engines[0].analysed) and analysed.floor:
        step = analysed.floor, 1000 * analysed.seen.timeline.step_cost.step_s
    return Overview(view, list(distributions(load, streams)), step)


def _moments(axis: Axis, engines: Sequence[ShownEngine]) -> Iterator[tuple[str, Moment]]:
    """Each on the engine where its cause cost most."""
    every = [(found, one.analysed) for one in engines if one.analysed for found in one.found]
    lost_s = np.array([found.lost_s for found, _ in every])
    for found, analysed in {every[i][0].cause: every[i] for i in lost_s.argsort()}.values():
        yield found.cause, worst_moment(axis, analysed.seen.timeline, found, analysed.stalls)


def _engine_lanes(axis: Axis, engines: Sequence[ShownEngine], bins: Bins | None) -> list[Lane]:
    def own(one: ShownEngine) -> list[Lane]:
        return [engine.kv_lane(axis, one)] if bins else engine.occupancy_lanes(axis, one)

    first, counted = engines[0], bins.lanes(axis) if bins else []
    if len(engines) > 1 and not first.name:
        # To the client, the steps of several engines look like those of one.
        return [*counted, *replicas.lanes(engines, own)]
    details = [*engine.step_lanes(axis, first), *host_lanes(axis, first.run)]
    if first.name:
        return [*replicas.lanes(engines, own), *replicas.of_one(first.name, details)]
    return [*counted, *own(first), *details]
