"""Replays the graph with a change, and finds its critical path.

A change only takes time out. A node then comes earlier by the least, over its edges, of what the
source gained plus the edge's slack and saving. That is a shortest path, in which no clock appears.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from stallscope.signals.series import Flags, Floats
from stallscope.timeline.trace.events import Codes
from stallscope.timeline.trace.graph import START, Graph, Window

# Places, and the seconds saved at each. An infinite saving cuts a link.
Saving = tuple[Codes, Floats | float]


@dataclass(frozen=True)
class Change:
    """Where two savings meet, the larger counts. The processes `left_out` are not timed."""

    work: tuple[Saving, ...] = ()
    lag: tuple[Saving, ...] = ()
    links: tuple[Saving, ...] = ()
    left_out: tuple[int, ...] = ()

    def __add__(self, other: "Change") -> "Change":
        return Change(
            self.work + other.work,
            self.lag + other.lag,
            self.links + other.links,
            self.left_out + other.left_out,
        )

    def __bool__(self) -> bool:
        return any(len(places) for places, _ in (*self.work, *self.lag, *self.links))


@dataclass(frozen=True)
class Path:
    """For each node, the time that the critical path spent before it, inside the windows."""

    lag_s: Floats
    lag_state: Codes
    work_s: Floats


class Replayer:
    """Only the junctions take part in the search: along a chain, gains just add up."""

    def __init__(self, graph: Graph, windows: list[Window]) -> None:
        self._graph, self._windows = graph, windows
        nodes, links = graph.nodes, graph.links
        self._heads = np.isinf(nodes.slack_s)
        marked = self._heads.copy()
        for some in (links.source, links.target, *(n for w in windows for n in _ends(w))):
            marked[some] = True
        self._junctions = np.flatnonzero(marked).astype(np.int32)
        self._place = np.cumsum(marked, dtype=np.int32) - 1
        self._chained = np.flatnonzero(~self._heads[self._junctions]).astype(np.int32)
        self._source = np.concatenate([self._chained - 1, self._place[links.source]])
        self._target = np.concatenate([self._chained, self._place[links.target]])
        self._order = np.argsort(self._source, kind="stable").astype(np.int32)
        counts = np.bincount(self._source, minlength=len(self._junctions))
        self._rows = np.append(0, np.cumsum(counts)).astype(np.int32)

    def traced_s(self) -> float:
        return self._duration_s(np.zeros(len(self._junctions)), ())

    def duration_s(self, change: Change) -> float:
        gained_s, _ = self._search(self._weights(change)[0])
        return self._duration_s(gained_s, change.left_out)

    def critical_path(self, change: Change, process: int) -> Path:
        nodes, links = self._graph.nodes, self._graph.links
        elapsed_s, link = self._trace_back(change, self._windows[process])
        work_s, lag_s = _left(nodes.work_s, change.work), _left(nodes.lag_s, change.lag)
        lag_s[links.target[link]] = _left(links.lag_s, change.links)[link]
        lag_state = nodes.lag_state.copy()
        lag_state[links.target[link]] = links.state[link]
        np.minimum(work_s, elapsed_s, out=work_s)
        return Path(np.minimum(lag_s, elapsed_s - work_s), lag_state, work_s)

    def _trace_back(self, change: Change, timed: Window) -> tuple[Floats, Codes]:
        """For each node on the path, how far into its window it is. And the links on the path."""
        weights_s, gained_s = self._weights(change)
        at_junctions_s, before = self._search(weights_s)
        last = timed.closing[np.argmax(self._times_s(at_junctions_s, timed.closing))]
        edges, chained = self._edges_to(self._place[last], before, weights_s), len(self._chained)
        link = edges[edges >= chained] - chained
        on_path = self._on_chains(edges[edges < chained])
        on_path[self._graph.links.target[link]] = True
        gained_s += (at_junctions_s - gained_s[self._junctions])[self._place]
        elapsed_s = np.subtract(self._graph.nodes.time_s, gained_s, out=gained_s)
        opened_s, closed_s = elapsed_s[timed.opening].max(), elapsed_s[last]
        for window in self._windows:
            own_s = elapsed_s[window.opening].max()
            same_clock = abs(own_s - opened_s) < (closed_s - opened_s) / 4
            elapsed_s[window.nodes.start : window.nodes.stop] -= opened_s if same_clock else own_s
        elapsed_s[~on_path] = 0
        return elapsed_s.clip(min=0).astype(np.float32), link

    def _weights(self, change: Change) -> tuple[Floats, Floats]:
        """Those of the edges between junctions, and the running sum of those along the chains."""
        nodes, links = self._graph.nodes, self._graph.links
        along_s = _dense(change.work, len(nodes))
        linked_s = _dense(change.links, len(links))
        linked_s += links.slack_s + along_s[links.target]
        along_s += _dense(change.lag, len(nodes))
        along_s += nodes.slack_s
        along_s[self._heads] = 0
        np.cumsum(along_s, out=along_s)
        chained_s = np.diff(along_s[self._junctions])[self._chained - 1]
        return np.concatenate([chained_s, linked_s]), along_s

    def _search(self, weights_s: Floats) -> tuple[Floats, Codes]:
        columns, size = self._target[self._order], len(self._junctions)
        matrix = csr_array((weights_s[self._order], columns, self._rows), shape=(size, size))
        gained_s, before = dijkstra(matrix, indices=[START], return_predecessors=True)
        return gained_s[0], before[0]

    def _times_s(self, gained_s: Floats, nodes: Codes) -> Floats:
        return np.asarray(self._graph.nodes.time_s[nodes] - gained_s[self._place[nodes]])

    def _duration_s(self, gained_s: Floats, left_out: tuple[int, ...]) -> float:
        timed = [w for number, w in enumerate(self._windows) if number not in left_out]
        ends_s = [[self._times_s(gained_s, nodes).max() for nodes in _ends(w)] for w in timed]
        return float(np.diff(ends_s).mean())

    def _edges_to(self, junction: int, before: Codes, weights_s: Floats) -> Codes:
        passed, earlier = bytearray(len(before)), before.data
        while junction > START:
            passed[junction], junction = True, earlier[junction]
        taken = np.frombuffer(passed, bool)[self._target] & (before[self._target] == self._source)
        edges = np.flatnonzero(taken).astype(np.int32)
        # Two junctions may be joined by several edges. The last one written is the lightest.
        edges = edges[np.argsort(weights_s[edges])[::-1]]
        into = np.full(len(before), -1, np.int32)
        into[self._target[edges]] = edges
        return into[into >= 0]

    def _on_chains(self, edges: Codes) -> Flags:
        taken = np.zeros(len(self._junctions) + 1, bool)
        taken[self._chained[edges]] = True
        return np.append(False, taken[self._place[:-1] + 1])


def _ends(window: Window) -> tuple[Codes, Codes]:
    return window.opening, window.closing


def _dense(savings: tuple[Saving, ...], size: int) -> Floats:
    saved_s = np.zeros(size)
    for places, seconds in savings:
        saved_s[places] = np.maximum(saved_s[places], seconds)
    return saved_s


def _left(needed_s: Floats, savings: tuple[Saving, ...]) -> Floats:
    left_s = needed_s.copy()
    for places, seconds in savings:
        left_s[places] = np.minimum(left_s[places], needed_s[places] - seconds).clip(min=0)
    return left_s
