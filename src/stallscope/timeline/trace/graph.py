"""The dependency graph: moments, in chains and with links between the chains.

A process's host is one chain and each of its streams another. An edge needs `lag_s`, then its
target needs `work_s`; `slack_s` is how much earlier than that the edge's source came.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from stallscope.signals.series import Columns, Floats
from stallscope.timeline.trace.events import Codes
from stallscope.timeline.trace.names import LabelledEnum

# The node that all else follows.
START = 0


class PathPart(LabelledEnum):
    KERNELS = 0
    COPIES = 1
    COLLECTIVES = 2
    KERNEL_GAPS = 3
    LAUNCHING = 4
    HOST_WORK = 5
    INPUT = 6
    UNEXPLAINED = 7


@dataclass(frozen=True)
class Nodes(Columns):
    """With each node, the edge from the node before it. A chain starts with infinite slack."""

    time_s: Floats
    slack_s: Floats
    lag_s: Floats
    lag_state: Codes
    work_s: Floats
    work_state: Codes

    @classmethod
    def unchained(cls, time_s: Floats) -> Self:
        zeros, states = np.zeros(len(time_s)), np.zeros(len(time_s), np.int8)
        return cls(time_s, zeros + np.inf, zeros, states, zeros, states)


@dataclass(frozen=True)
class Links(Columns):
    source: Codes
    target: Codes
    slack_s: Floats
    lag_s: Floats
    state: Codes


@dataclass(frozen=True)
class Graph:
    nodes: Nodes
    links: Links


class Builder:
    """Adding a part gives its numbers in the whole."""

    def __init__(self) -> None:
        self._nodes, self._links = list[Nodes](), list[Links]()
        self._node_count = self._link_count = 0
        self.add(Nodes.unchained(np.zeros(1)))

    def add(self, nodes: Nodes) -> Codes:
        slack_s, lag_s, work_s = map(as_float32, (nodes.slack_s, nodes.lag_s, nodes.work_s))
        self._nodes.append(replace(nodes, slack_s=slack_s, lag_s=lag_s, work_s=work_s))
        self._node_count += len(nodes)
        return np.arange(self._node_count - len(nodes), self._node_count, dtype=np.int32)

    def link(
        self,
        source: ArrayLike,
        target: Codes,
        slack_s: ArrayLike = 0.0,
        lag_s: ArrayLike = 0.0,
        state: ArrayLike = PathPart.HOST_WORK,
    ) -> Codes:
        def each(values: ArrayLike, kind: type) -> Codes:
            return np.broadcast_to(np.asarray(values, kind), target.shape)

        ends = each(source, np.int32), each(target, np.int32)
        times_s = (np.maximum(each(values, np.float32), 0) for values in (slack_s, lag_s))
        self._links.append(Links(*ends, *times_s, each(state, np.int8)))  # type: ignore[call-arg]
        self._link_count += len(target)
        return np.arange(self._link_count - len(target), self._link_count, dtype=np.int32)

    def finish(self) -> Graph:
        # A large trace has no room for the parts beside both wholes.
        nodes, self._nodes = Nodes.concatenate(self._nodes), []
        links, self._links = Links.concatenate(self._links), []
        return Graph(nodes, links)


def as_float32(lengths_s: Floats) -> Floats:
    """Lengths, unlike moments, need only seven digits. Sum them in 64 bits."""
    return np.asarray(lengths_s, np.float32)


@dataclass(frozen=True)
class Window:
    """A process is timed from the last of its `opening` nodes to the last of its `closing` ones."""

    nodes: range
    opening: Codes
    closing: Codes
