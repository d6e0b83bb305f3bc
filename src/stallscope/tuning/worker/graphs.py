"""Times work on the GPU as a server runs it, in a CUDA graph."""

import itertools
import statistics
from collections.abc import Callable, Sequence

import torch

_COPY_BYTES = 2**29
_ROUNDS = 16


class Graphs:
    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        counter = torch.zeros(1)
        # PyTorch cannot use a pool again once its last graph is gone.
        self._keeper = self.capture([lambda: counter.add_(1)])

    def capture(self, calls: Sequence[Callable[[], object]]) -> "Graph":
        """Without `torch.cuda.graph`, which collects garbage and empties the cache each time."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool)
            for call in calls:
                call()
            graph.capture_end()
        return Graph(graph, len(calls))

    def bytes_per_s(self) -> float:
        source, result = torch.rand(2, _COPY_BYTES // 4)
        graph = self.capture([lambda: torch.neg(source, out=result)])
        return 2 * _COPY_BYTES / graph.us(5) * 1e6


class Graph:
    def __init__(self, graph: torch.cuda.CUDAGraph, calls: int) -> None:
        self._graph, self._calls = graph, calls

    def us(self, replays: int) -> float:
        """For one call. An untimed replay goes first, so that the GPU never waits for a launch."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        for event in events:
            self._graph.replay()
            event.record()
        events[-1].synchronize()
        took_ms = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
        return 1000 * float(statistics.median(took_ms)) / self._calls


def alternate(graphs: Sequence[Graph]) -> list[list[float]]:
    """The rounds of each, in microseconds."""
    rounds: list[list[float]] = [[] for _ in graphs]
    for number in range(_ROUNDS):
        for graph, times in list(zip(graphs, rounds, strict=True))[:: (-1) ** number]:
            times.append(graph.us(3))
    return rounds
