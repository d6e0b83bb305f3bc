"""Puts hosts, streams, waits and collectives together into one graph."""

from dataclasses import dataclass

import numpy as np

from stallscope.run.probe_tables import Kernel
from stallscope.run.trace_reader import TraceRun
from stallscope.run.trace_tables import HostSpan
from stallscope.signals.series import Floats, Intervals, Ints
from stallscope.timeline.trace.collectives import MatchedCollectives, match_collectives
from stallscope.timeline.trace.comm_ops import CommOps, find_comm_ops
from stallscope.timeline.trace.events import Codes, Process, read_processes
from stallscope.timeline.trace.graph import START, Builder, Graph, Nodes, PathPart, Window
from stallscope.timeline.trace.host import Host, chain_host
from stallscope.timeline.trace.pipeline import Preparations, find_preparations
from stallscope.timeline.trace.steps import Steps, find_steps
from stallscope.timeline.trace.streams import Streams, chain_streams
from stallscope.timeline.trace.waits import Waits, blocked_since, find_waits, launch_times_s

# A call that returns this long after what it waited for was waiting for something else.
_LONGEST_RETURN_S = 200e-6
# The first step has the profiler's start in it. It is left out if that leaves enough.
_FEWEST_STEPS = 3
_FIRST_STEP_SHARE = 0.4


@dataclass(frozen=True)
class Rank:
    """One process in the graph.

    The end of each wait has a link from the awaited operation, or -1, and one from its own start.
    """

    process: Process
    steps: Steps
    first_step: int
    issue_s: Floats
    host: Host
    streams: Streams
    waits: Waits
    wait_links: Codes
    return_links: Codes
    comm_ops: CommOps
    preparations: Preparations
    window: Window


@dataclass(frozen=True)
class Model:
    """`arrival_links` lead from each rank's operation to its collective, or are -1.

    `moving_links` carry the transfer time of the operations at `moved`.
    """

    graph: Graph
    ranks: list[Rank]
    collectives: MatchedCollectives
    arrival_links: Codes
    moving_links: Codes
    moved: Ints

    def comm_column(self, column: str) -> Ints:
        return np.concatenate([getattr(rank.comm_ops, column) for rank in self.ranks])


def build_model(run: TraceRun) -> Model | None:
    """A process without work, such as an API server beside its workers, is left out.

    The run cannot be used for a second model.
    """
    found = [(process, find_comm_ops(run, process)) for process in read_processes(run)]
    # The processes now hold all this, and a large trace has no room for it twice.
    run.forget(HostSpan, *run.tables[HostSpan].column_names)
    run.forget(Kernel, "pid", "device", "stream", "correlation")
    working = [(p, comm_ops) for p, comm_ops in found if len(p.operations) or len(comm_ops)]
    if not (chosen := working or [pair for pair in found if len(pair[0].operators)]):
        return None
    builder = Builder()
    ranks = [_add_rank(builder, *pair) for pair in sorted(chosen, key=lambda pair: pair[0].rank)]
    collectives = match_collectives([rank.comm_ops for rank in ranks])
    links = _link_collectives(builder, ranks, collectives)
    return Model(builder.finish(), ranks, collectives, *links)


def _add_rank(builder: Builder, process: Process, comm_ops: CommOps) -> Rank:
    steps, waits = find_steps(process), find_waits(process)
    issue_s = launch_times_s(process, waits)
    on_host = comm_ops.operation < 0
    arrived_s, left_s = comm_ops.start_s[on_host], comm_ops.end_s[on_host]
    blocked_s = blocked_since(process, comm_ops.thread[on_host], arrived_s, left_s)
    waiting = Intervals.concatenate([waits, Intervals(blocked_s, left_s)])
    preparations = find_preparations(process, steps, comm_ops, issue_s)
    moments_s = np.concatenate([issue_s[~np.isnan(issue_s)], arrived_s, *preparations.moments_s])
    host = chain_host(builder, process, steps, moments_s, waiting)
    builder.link(START, host.node[:1])
    streams = chain_streams(builder, process, host, issue_s)
    wait_links = _link_waits(builder, process, host, streams, waits)
    preparations.link(builder, host)
    first_step, window = _window(process, steps, host, streams)
    return Rank(
        process,
        steps,
        first_step,
        issue_s,
        host,
        streams,
        waits,
        *wait_links,
        comm_ops,
        preparations,
        window,
    )


def _link_waits(
    builder: Builder, process: Process, host: Host, streams: Streams, waits: Waits
) -> tuple[Codes, Codes]:
    return_s, end = waits.end_s - waits.ready_s, host.node_at(waits.end_s)
    slow = np.where(waits.is_copy, PathPart.COPIES, PathPart.UNEXPLAINED)
    state = np.where(return_s > _LONGEST_RETURN_S, slow, PathPart.LAUNCHING)
    own = builder.link(
        host.node_at(waits.start_s), end, waits.ready_s - waits.start_s, return_s, state
    )
    known, links = waits.awaited >= 0, np.full(len(end), -1, np.int32)
    awaited = waits.awaited[known]
    slack_s = waits.ready_s[known] - process.operations.end_s[awaited]
    links[known] = builder.link(
        streams.node[awaited], end[known], slack_s, return_s[known], state[known]
    )
    return links, own


def _window(process: Process, steps: Steps, host: Host, streams: Streams) -> tuple[int, Window]:
    operations, step = process.operations, steps.of_operation
    nodes = range(host.node[0], streams.node.max(initial=host.node[-1]) + 1)
    if not len(operations):
        skipped = int(len(steps) >= _FEWEST_STEPS)
        return skipped, Window(nodes, host.node_at(steps.start_s[[skipped]]), host.node[-1:])
    closing = streams.node[np.roll(operations.opens_stream, -1)]
    early = step <= 0
    small = operations.length_s[early].sum() < _FIRST_STEP_SHARE * operations.length_s.sum()
    if len(steps) >= _FEWEST_STEPS and early.any() and small:
        last = early & (np.roll(operations.opens_stream, -1) | ~np.roll(early, -1))
        return 1, Window(nodes, streams.node[last], closing)
    # A first operation that starts late was behind work from before the trace.
    first = operations.start_s.argmin()
    immediate = operations.call[first] >= 0 and streams.delay_s[first] < _LONGEST_RETURN_S
    from_host = immediate and steps.source
    opening = host.node_at(steps.start_s[:1]) if from_host else streams.entry[[first]]
    return 0, Window(nodes, opening, closing)


def _link_collectives(
    builder: Builder, ranks: list[Rank], collectives: MatchedCollectives
) -> tuple[Codes, Codes, Ints]:
    arrived = np.concatenate([_nodes(r, r.comm_ops.start_s, r.streams.entry) for r in ranks])
    left = np.concatenate([_nodes(r, r.comm_ops.end_s, r.streams.node) for r in ranks])
    waiting_s, moving_s, start_s = collectives.waiting_s, collectives.moving_s, collectives.start_s
    matched, every = np.flatnonzero(collectives.id >= 0), np.arange(len(arrived))
    first, hub = np.unique(collectives.id[matched], return_inverse=True)
    hubs = builder.add(Nodes.unchained((start_s + waiting_s)[first]))[hub]
    arrivals = np.full(len(arrived), -1, np.int32)
    arrivals[matched] = builder.link(arrived[matched], hubs, waiting_s[matched])
    paired = np.flatnonzero(
        (collectives.peer >= 0) & (start_s[collectives.peer] < collectives.end_s)
    )
    peer = collectives.peer[paired]
    moved = np.concatenate([every, matched, paired])
    sources = np.concatenate([arrived, hubs, arrived[peer]])
    slack_s = [waiting_s, np.zeros(len(matched)), (start_s + waiting_s)[paired] - start_s[peer]]
    moving = builder.link(
        sources, left[moved], np.concatenate(slack_s), moving_s[moved], PathPart.COLLECTIVES
    )
    return arrivals, moving, moved


def _nodes(rank: Rank, times_s: Floats, of_operation: Codes) -> Codes:
    operation = rank.comm_ops.operation
    nodes = np.append(of_operation, 0)[operation]
    nodes[operation < 0] = rank.host.node_at(times_s[operation < 0])
    return nodes
