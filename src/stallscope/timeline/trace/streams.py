"""A process's streams as chains, and what each operation had to wait for."""

from dataclasses import dataclass

import numpy as np

from stallscope.signals.series import Floats, Ints
from stallscope.timeline.trace.events import Codes, Operations, Process
from stallscope.timeline.trace.graph import START, Builder, Nodes, PathPart, as_float32
from stallscope.timeline.trace.host import Host
from stallscope.timeline.trace.names import Call, Family

# A device starts an operation that is ready within this time. Anything longer has another reason.
LONGEST_LATENCY_S = 50e-6
# After a shorter delay, another stream's operation that has just ended is taken for chance.
_SHORTEST_WAIT_S = 4e-6
_USUAL_LATENCY_S = 1e-6


@dataclass(frozen=True)
class Streams:
    """For each operation, the node at its end and the one that its edges go to.

    They differ for collectives, and for the first operation. It came `delay_s` after the last
    thing that it needed, of which `profiler_s` is CUPTI's. It needs `lag_s` after the one before.
    """

    node: Codes
    entry: Codes
    work_s: Floats
    delay_s: Floats
    lag_s: Floats
    profiler_s: Floats
    usual_gap_s: float
    # The operations that have a link from the host, and those links.
    launched: Codes
    launch_links: Codes


def chain_streams(builder: Builder, process: Process, host: Host, issue_s: Floats) -> Streams:
    """`issue_s` is when each call gave the device its work."""
    operations, opens = process.operations, process.operations.opens_stream
    end_s = _ends_in_order(operations)
    previous_s = np.where(opens, -np.inf, np.roll(end_s, 1))
    start_s = np.maximum(operations.start_s, previous_s)
    launch_s = np.append(issue_s, -np.inf)[operations.call]
    ready_s = np.minimum(np.maximum(previous_s, launch_s), start_s)
    waiter, awaited = _across_streams(process, start_s, end_s, ready_s)
    np.maximum.at(ready_s, waiter, end_s[awaited])
    ready_s = np.where(np.isfinite(ready_s), ready_s, start_s)
    delay_s, starved = start_s - ready_s, launch_s >= ready_s
    profiler_s = _cupti_delay_s(process, ready_s, start_s)
    state = np.full(len(operations), PathPart.KERNEL_GAPS, np.int8)
    state[delay_s - profiler_s > LONGEST_LATENCY_S] = PathPart.UNEXPLAINED
    # A copy from pageable memory is first staged by the driver.
    state[starved & operations.are(Family.HOST_COPY) & (state == PathPart.UNEXPLAINED)] = (
        PathPart.COPIES
    )
    usual_gap_s = _usual_s(
        delay_s[~starved & ~process.launched_by(Call.GRAPH_LAUNCH)], delay_s[~starved]
    )
    # A delay that was not understood stays on every edge, so that no change can remove it.
    lag_s = np.where(starved & (state == PathPart.KERNEL_GAPS), usual_gap_s, delay_s)
    lag_s = np.minimum(lag_s, delay_s + (ready_s - previous_s))
    slack_s = (start_s - previous_s - lag_s).clip(min=0)
    node, entry = _add_nodes(builder, operations, start_s, end_s, slack_s, lag_s, state)

    first = np.flatnonzero(
        (operations.call >= 0) & (opens | (np.diff(operations.call, prepend=-1) != 0))
    )
    latency_s = np.where(starved, delay_s, np.minimum(delay_s, LONGEST_LATENCY_S))[first]
    slack_s = (start_s - launch_s)[first] - latency_s
    sources = host.node_at(launch_s[first])
    links = builder.link(sources, entry[first], slack_s, latency_s, state[first])
    slack_s = ready_s[waiter] - end_s[awaited]
    builder.link(node[awaited], entry[waiter], slack_s, delay_s[waiter], state[waiter])
    builder.link(START, entry[opens & (operations.call < 0)])
    work_s = (end_s - start_s) * ~operations.are(Family.COLLECTIVE)
    lengths_s = as_float32(work_s), as_float32(delay_s), as_float32(lag_s), as_float32(profiler_s)
    return Streams(node, entry, *lengths_s, usual_gap_s, first.astype(np.int32), links)


def _add_nodes(
    builder: Builder,
    operations: Operations,
    start_s: Floats,
    end_s: Floats,
    slack_s: Floats,
    lag_s: Floats,
    lag_state: Codes,
) -> tuple[Codes, Codes]:
    """A collective's time lies on the links between its ranks, so its own edge is all slack."""
    collective = operations.are(Family.COLLECTIVE)
    split = collective.copy()
    split[np.argsort(start_s)[:1]] = True
    last = np.cumsum(split + np.int32(1), dtype=np.int32) - 1
    first, count = last - split, len(operations) + split.sum()
    nodes = Nodes(
        *(np.zeros(count, kind) for kind in (float, float, float, np.int8, float, np.int8))
    )
    nodes.time_s[first] = start_s
    nodes.time_s[last], nodes.work_s[last] = end_s, (end_s - start_s) * ~collective
    nodes.work_state[last[operations.are(Family.HOST_COPY)]] = PathPart.COPIES
    nodes.slack_s[last[collective]] = (end_s - start_s)[collective]
    nodes.slack_s[first], nodes.lag_s[first], nodes.lag_state[first] = slack_s, lag_s, lag_state
    numbers = builder.add(nodes)
    return numbers[last], numbers[first]


def _ends_in_order(operations: Operations) -> Floats:
    """Kernels of one stream may overlap. The overlap is then the earlier one's."""
    streams = np.split(operations.end_s, np.flatnonzero(operations.opens_stream)[1:])
    return np.concatenate([np.maximum.accumulate(ends_s) for ends_s in streams])


def _usual_s(*choices_s: Floats) -> float:
    delays_s = next((some for some in choices_s if len(some)), choices_s[0])
    return min(float(np.median(delays_s)), LONGEST_LATENCY_S) if len(delays_s) else _USUAL_LATENCY_S


def _cupti_delay_s(process: Process, ready_s: Floats, start_s: Floats) -> Floats:
    """Under CUPTI, a graph's kernels reach the device only as its slow launch goes on."""
    launch_end_s = np.append(process.calls.end_s, 0.0)[process.operations.call]
    held_s = (np.minimum(start_s, launch_end_s) - ready_s).clip(min=0)
    return np.asarray(held_s * process.launched_by(Call.GRAPH_LAUNCH))


def _across_streams(
    process: Process, start_s: Floats, end_s: Floats, ready_s: Floats
) -> tuple[Ints, Ints]:
    """Traces do not say which event a stream waited for, so the times and the calls must."""
    operations = process.operations
    late = np.flatnonzero(start_s - ready_s > _SHORTEST_WAIT_S)
    by_end = np.argsort(end_s, kind="stable")
    latest = by_end[(np.searchsorted(end_s[by_end], start_s[late], side="right") - 1).clip(min=0)]
    apart_s = start_s[late] - end_s[latest]
    by_time = (end_s[latest] > ready_s[late]) & (apart_s >= 0) & (apart_s < LONGEST_LATENCY_S)

    # After cudaStreamWaitEvent, a launch follows the launch before it on another stream.
    stream_waits = np.cumsum(np.append(process.call_kind, 0) == Call.STREAM_WAIT)
    order = np.argsort(operations.call, kind="stable")[np.sum(operations.call < 0) :]
    steps = np.flatnonzero(np.diff(stream_waits[operations.call[order]]))
    earlier, later = order[steps], order[steps + 1]
    by_call = end_s[earlier] <= start_s[later]

    waiter = np.concatenate([late[by_time], later[by_call]])
    awaited = np.concatenate([latest[by_time], earlier[by_call]])
    crossing = operations.stream[waiter] != operations.stream[awaited]
    return waiter[crossing], awaited[crossing]
