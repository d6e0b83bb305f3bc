"""Replays the graph with a change, and finds its critical path.

A change only takes time out. A node then comes earlier by the least, over its edges, of what the
source gained plus the edge's slack and saving. That is a shortest path, in which no clock appears.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from stallscope.analysis.series import Flags, Floats, Ints
from stallscope.analysis.trace.events import Codes
from stallscope.analysis.trace.graph import START, Graph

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
class Window:
    """A process is timed from the last of its `opening` nodes to the last of its `closing` ones."""

    nodes: range
    opening: Codes
    closing: Codes


@dataclass(frozen=True)
class Path:
    """The critical path inside the windows: the nodes on it, and the time spent before each."""

    node: Codes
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
        self._junctions = np.flatnonzero(marked)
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
        weights_s, along_s = self._weights(change)
        gained_s, before = self._search(weights_s)
        closing = self._windows[process].closing
        last = closing[np.argmax(self._times_s(gained_s, closing))]
        edges = self._edges_to(self._place[last], before, weights_s)
        link = edges[edges >= len(self._chained)] - len(self._chained)
        chained = np.flatnonzero(self._on_chains(edges[edges < len(self._chained)]))
        node = np.concatenate([chained, links.target[link]])
        lag_s = np.concatenate(
            [
                nodes.lag_s[chained] - _dense(change.lag, len(nodes))[chained],
                links.lag_s[link] - _dense(change.links, len(links))[link],
            ]
        ).clip(min=0)
        work_s = (nodes.work_s[node] - _dense(change.work, len(nodes))[node]).clip(min=0)
        since_junction_s = along_s[node] - along_s[self._junctions[self._place[node]]]
        room_s = self._times_s(gained_s, node) - since_junction_s - self._opened_s(gained_s, node)
        work_s = np.minimum(work_s, room_s).clip(min=0)
        state = np.concatenate([nodes.lag_state[chained], links.state[link]])
        return Path(node, np.minimum(lag_s, room_s - work_s).clip(min=0), state, work_s)

    def _weights(self, change: Change) -> tuple[Floats, Floats]:
        """Those of the edges between junctions, and the running sum of those along the chains."""
        nodes, links = self._graph.nodes, self._graph.links
        along_s = _dense(change.work, len(nodes))
        linked_s = links.slack_s + _dense(change.links, len(links)) + along_s[links.target]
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

    def _opened_s(self, gained_s: Floats, nodes: Codes) -> Floats:
        opened_s = [self._times_s(gained_s, window.opening).max() for window in self._windows]
        stops = [window.nodes.stop for window in self._windows]
        return np.asarray(np.append(opened_s, np.inf)[np.searchsorted(stops, nodes, "right")])

    def _edges_to(self, junction: int, before: Codes, weights_s: Floats) -> Ints:
        walk, earlier = [], before.data
        while junction > START:
            walk.append(junction)
            junction = earlier[junction]
        passed = np.zeros(len(before), bool)
        passed[walk] = True
        edges = np.flatnonzero(passed[self._target] & (before[self._target] == self._source))
        # Two junctions may be joined by several edges.
        edges = edges[np.argsort(weights_s[edges], kind="stable")]
        return edges[np.unique(self._target[edges], return_index=True)[1]]

    def _on_chains(self, edges: Ints) -> Flags:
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
