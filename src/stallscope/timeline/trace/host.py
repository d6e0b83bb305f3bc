"""A process's host as one chain of moments, and what it did between each two.

Threads share the chain, as the GIL lets only one of them run at a time.
"""

import re
from dataclasses import dataclass

import numpy as np

from stallscope.signals.series import Flags, Floats, Intervals, Ints, Total
from stallscope.timeline.assumptions import PROFILER_SLOWDOWN, PROFILER_WITH_STACKS
from stallscope.timeline.trace.events import Codes, Process, Spans
from stallscope.timeline.trace.graph import Builder, Nodes, PathPart, as_float32
from stallscope.timeline.trace.names import Call
from stallscope.timeline.trace.steps import Steps

_LOADING = re.compile(
    r"(?i)^enumerate\(DataLoader\)"
    r"|^\W*(data[ _]?load\w*|(load|get|next|fetch)[ _]?(data|batch))\W*$"
)
_LOADING_FRAME = re.compile(r"dataloader\.py\(\d+\): __next__$")
_PROFILER_OVERHEAD = re.compile("Buffer Request|Buffer Flush|Instrumentation")
# A longer stretch without a new operator or call is the program's own work, not dispatch.
_LONGEST_DISPATCH_S = 150e-6
# How many times as long PyTorch's profiler makes dispatch, and the most that it adds for an event.
_PLAIN, _WITH_STACKS = (PROFILER_SLOWDOWN.value, 10e-6), (PROFILER_WITH_STACKS.value, 50e-6)
# Without CUPTI, NVIDIA's driver launches a graph in about this long.
_GRAPH_LAUNCH_S = 20e-6


@dataclass(frozen=True)
class Host:
    """Each array has a value for the stretch that ends at a moment of `time_s`.

    `profiler_s` is the estimated part of `dispatch_s` that the profiler added.
    """

    node: Codes
    time_s: Floats
    dispatch_s: Floats
    profiler_s: Floats
    other_s: Floats
    loading: Flags
    idle: Flags
    loaders: tuple[Spans, Spans]

    def place(self, times_s: Floats) -> Ints:
        return np.searchsorted(self.time_s, times_s)

    def node_at(self, times_s: Floats) -> Codes:
        return self.node[self.place(times_s)]


def chain_host(
    builder: Builder, process: Process, steps: Steps, moments_s: Floats, waiting: Intervals
) -> Host:
    """`moments_s` are those that links will need. While `waiting` the host needs no time."""
    loaders = process.annotations.named(_LOADING), process.python.named(_LOADING_FRAME)
    loads = Intervals.concatenate(loaders)
    spans = process.calls, process.operators, process.annotations, process.python
    last_s = [some.end_s.max(keepdims=True) for some in spans if len(some)]
    bounded = Intervals.concatenate([waiting, loads, steps.idle])
    every = [moments_s, steps.start_s, bounded.start_s, bounded.end_s, *last_s]
    time_s = np.unique(np.concatenate(every))
    length_s = np.diff(time_s, prepend=time_s[0])
    # The host was not idle before a moment at which it did something.
    acted_s = np.sort(np.concatenate([moments_s, steps.start_s, waiting.start_s]))
    since_s = acted_s[(np.searchsorted(acted_s, waiting.end_s) - 1).clip(min=0)]
    free = Intervals(since_s.clip(waiting.start_s, waiting.end_s), waiting.end_s).contains(time_s)
    idle = steps.idle.contains(time_s) & ~free
    loading = loads.contains(time_s) & ~free & ~idle
    launching = ~(free | loading | idle) & bool(len(process.operations))
    dispatch_s, profiler_s = (part * launching for part in _dispatch_s(process, time_s))
    other_s = (length_s * ~free - dispatch_s).clip(min=0)
    slack_s = np.append(np.inf, (length_s * free)[1:])
    state = np.where(loading, PathPart.INPUT, PathPart.HOST_WORK).astype(np.int8)
    launch_state = np.full(len(time_s), PathPart.LAUNCHING, np.int8)
    node = builder.add(Nodes(time_s, slack_s, other_s, state, dispatch_s, launch_state))
    lengths_s = as_float32(dispatch_s), as_float32(profiler_s), as_float32(other_s)
    return Host(node, time_s, *lengths_s, loading, idle, loaders)


def _dispatch_s(process: Process, time_s: Floats) -> tuple[Floats, Floats]:
    def each(total: Total) -> Floats:
        return np.diff(total.at(time_s), prepend=total.at(time_s[:1]))

    calls, file = process.calls, process.file
    factor, most_s = _WITH_STACKS if file.with_stacks else _PLAIN
    begun_s = np.sort(np.concatenate([calls.start_s, process.operators.start_s]), kind="stable")
    stretch_s = np.minimum(np.diff(begun_s), _LONGEST_DISPATCH_S * factor / _PLAIN[0])
    busy_s = each(Total.of_slices(begun_s, stretch_s))
    events = np.diff(np.searchsorted(begun_s, time_s), prepend=0)

    graphs = calls.where(process.call_kind == Call.GRAPH_LAUNCH)
    own = process.overhead.named(_PROFILER_OVERHEAD)
    slowed = graphs.named(re.compile("^cu"))
    excess_from_s = np.minimum(slowed.start_s + _GRAPH_LAUNCH_S, slowed.end_s)
    excess_s = each(Intervals.concatenate([Intervals(excess_from_s, slowed.end_s), own]).covered())
    counted_s = np.minimum(graphs.start_s + _LONGEST_DISPATCH_S, graphs.end_s)
    busy_s += each(Intervals(counted_s, graphs.end_s).covered())
    busy_s = np.minimum(np.maximum(busy_s, excess_s), np.diff(time_s, prepend=time_s[0]))
    share = 1 - 1 / factor if file.format == "pytorch" else 0.0
    added_s = np.minimum((busy_s - excess_s) * share, events * most_s).clip(min=0)
    return busy_s, np.minimum(excess_s + added_s, busy_s)
