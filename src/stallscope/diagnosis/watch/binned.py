"""The lanes of engines that are known only in a watch's bins, and not request by request."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stallscope.causes.base.registry import CAUSES
from stallscope.diagnosis.overview.lanes import MOST_ROWS, Axis, Lane, Stack, rounded, side_by_side
from stallscope.diagnosis.overview.moments import Moment, densest
from stallscope.diagnosis.results import Diagnosis
from stallscope.diagnosis.watch.history import History
from stallscope.diagnosis.watch.segment import RUNNING, WAITING, WATCHED
from stallscope.signals.series import Floats, ratio
from stallscope.timeline.state import QUEUES, State

_WORK = (State.COMPUTING, State.ASLEEP)
_LEAST_SHARE = 0.005


@dataclass(frozen=True)
class Binned:
    """The bins of that result, which begin at `from_s`."""

    result: Diagnosis
    history: History
    from_s: float = 0.0

    def lanes(self, axis: Axis) -> list[Lane]:
        states = sorted(self.history.series.items(), key=lambda state: state[0] not in _WORK)
        shares = {
            name: rounded(100 * share, 1)
            for name, seconds in states
            if name not in (WATCHED, RUNNING, WAITING)
            if (share := self._means(seconds)).max(initial=0) >= _LEAST_SHARE
        }
        return [
            self.requests_lane(axis),
            Lane("Engine state", "%", top=100, stack=Stack(self._edges_s(axis), shares)),
            *self.replica_lanes(axis),
        ]

    def requests_lane(self, axis: Axis) -> Lane:
        return Lane("Running and waiting requests", "", stack=self._held(axis, self.history.series))

    def replica_lanes(self, axis: Axis) -> list[Lane]:
        """Of many, those with a cause, and then those that held most."""
        held, replicas = self.history.replicas, self.result.replicas
        blamed = {one.name for one in replicas if one.causes}
        order = sorted(held, key=lambda n: (n not in blamed, -sum(map(sum, held[n].values()))))
        own = {
            name: [Lane("Requests on each replica", "", stack=self._held(axis, held[name]))]
            for name in sorted(order[:MOST_ROWS])
        }
        return side_by_side(own, max(len(held), len(replicas)), "replica")

    def moments(self, axis: Axis) -> Iterator[tuple[str, Moment]]:
        """Where each cause's states, or its queue, were densest."""
        series, edges_s = self.history.series, self._edges_s(axis)
        for cause in (finding.cause for finding in self.result.findings):
            names = {WAITING if state in QUEUES else state for state in CAUSES[cause].states}
            if own := [self._means(series[name]) for name in sorted(names.intersection(series))]:
                first, end = densest(np.sum(own, axis=0) * np.diff(edges_s))
                yield cause, Moment(edges_s[first], edges_s[end])

    def _held(self, axis: Axis, series: dict[str, list[float]]) -> Stack:
        kinds = (kind for kind in (RUNNING, WAITING) if kind in series)
        return Stack(self._edges_s(axis), {k: rounded(self._means(series[k]), 2) for k in kinds})

    def _edges_s(self, axis: Axis) -> list[float]:
        count = len(self.history.series.get(WATCHED, ()))
        edges = self.from_s + self.history.bin_s * np.arange(count + 1.0)
        return axis.place(edges.clip(axis.from_s, axis.until_s))

    def _means(self, seconds: list[float]) -> Floats:
        watched_s = self.history.series.get(WATCHED, [])
        return ratio([*seconds, *[0.0] * len(watched_s)][: len(watched_s)], watched_s)
