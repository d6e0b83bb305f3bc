"""Changes to the host's side and between ranks, as savings on the graph."""

import numpy as np

from stallscope.signals.series import Flags, Floats, Intervals, Ints, next_time_s
from stallscope.timeline.trace.assembly import Model, Rank
from stallscope.timeline.trace.comm_ops import Pattern
from stallscope.timeline.trace.names import Call
from stallscope.timeline.trace.steps import Phase, find_layers, step_operations
from stallscope.whatif.graph.replay import Change

# Inside a graph, one kernel follows another this closely.
_GAP_IN_GRAPH_S = 0.2e-6
# A copy to the host that is sent on this soon cannot be done without.
_SENT_WITHIN_S = 0.5e-3
# A sync is mid-pass if so many kernels come before it, and so many and this share after.
_BEFORE, _AFTER, _AFTER_SHARE = 2, 10, 0.2


def without_profiler(rank: Rank) -> Change:
    """Also takes out the time in which an engine had no request."""
    host, streams = rank.host, rank.streams
    held = np.flatnonzero(streams.profiler_s)
    first = streams.profiler_s[streams.launched] > 0
    return Change(
        work=((host.node, host.profiler_s),),
        lag=(
            (host.node[host.idle], host.other_s[host.idle]),
            (streams.entry[held], streams.profiler_s[held]),
        ),
        links=((streams.launch_links[first], streams.profiler_s[streams.launched[first]]),),
    )


def avoidable_waits(rank: Rank) -> Flags:
    waits, comm_ops = rank.waits, rank.comm_ops
    sending = (comm_ops.operation < 0) & (comm_ops.pattern != Pattern.RECEIVE)
    needed = next_time_s(comm_ops.start_s[sending], waits.end_s) - waits.end_s < _SENT_WITHIN_S
    return np.asarray((rank.wait_links >= 0) & waits.synchronises & ~needed)


def without_waits(rank: Rank, chosen: Flags) -> Change:
    return Change(links=((rank.wait_links[chosen], np.inf),))


def forward_passes(rank: Rank) -> Intervals:
    """From the first to the last launch that a CUDA graph could hold, in each step that has none.

    An engine builds its inputs and samples outside its graph, and launches prefills one by one.
    """
    process, steps, spans_s = rank.process, rank.steps, []
    operations, calls, replayed = process.operations, process.calls, replayed_steps(rank)
    skipped = replayed | (steps.phase == Phase.PREFILL) & (steps.phase == Phase.DECODE).any()
    for step, inside in enumerate([] if skipped.all() else step_operations(process, steps)):
        inside = inside[operations.call[inside] >= 0]
        if skipped[step] or len(inside) < _AFTER:
            continue
        if steps.batches and (layers := find_layers(operations.name[inside])):
            inside = inside[layers.first : layers.last + 1]
        launches = operations.call[inside]
        spans_s.append((calls.start_s[launches.min()], calls.end_s[launches.max()]))
    return Intervals(*np.reshape(spans_s, (-1, 2)).T)


def replayed_steps(rank: Rank) -> Flags:
    """The steps that launch most of their kernels as one graph."""
    process, steps = rank.process, rank.steps
    in_graph, step = process.launched_by(Call.GRAPH_LAUNCH), steps.of_operation + 1
    work_s = [np.bincount(step, rank.streams.work_s * w, len(steps) + 1)[1:] for w in (in_graph, 1)]
    graphs_s = process.calls.start_s[process.call_kind == Call.GRAPH_LAUNCH]
    graphs = np.bincount(steps.at(graphs_s) + 1, minlength=len(steps) + 1)[1:]
    return np.asarray((work_s[0] > work_s[1] / 2) & ((graphs < _AFTER) | (steps.source is None)))


def waits_inside(rank: Rank, spans: Intervals) -> Flags:
    """The waits in the middle of a forward pass, which no CUDA graph can capture."""
    starts_s, ends_s = spans.start_s, spans.end_s
    process, waits = rank.process, rank.waits
    if not len(starts_s) or rank.steps.source is None:
        return np.zeros(len(waits.call), bool)
    kernels = process.operations.call[process.operations.is_kernel]
    launched_s = np.sort(process.calls.start_s[kernels[kernels >= 0]])
    span = (np.searchsorted(starts_s, waits.end_s) - 1).clip(min=0)
    first, here, last = np.searchsorted(launched_s, [starts_s[span], waits.end_s, ends_s[span]])
    enough_after = last - here >= np.maximum(_AFTER, _AFTER_SHARE * (last - first))
    return np.asarray(avoidable_waits(rank) & (here - first >= _BEFORE) & enough_after)


def captured(rank: Rank) -> Change:
    """A wait in the middle stays, with the host's work around it, between two graphs."""
    host, streams, process, spans = rank.host, rank.streams, rank.process, forward_passes(rank)
    inside, held = spans.contains(host.time_s), waits_inside(rank, spans)
    inside[host.place(rank.waits.start_s[held])] = False
    inside[(host.place(rank.waits.end_s[held]) + 1).clip(max=len(inside) - 1)] = False
    issued = host.place(process.calls.start_s[process.operations.call[streams.launched]])
    launched = streams.launched[inside[issued.clip(max=len(inside) - 1)]]
    closer_s = (streams.usual_gap_s - _GAP_IN_GRAPH_S) * np.ones(len(launched))
    return Change(
        work=((host.node[inside], host.dispatch_s[inside]),),
        lag=((streams.entry[launched], np.minimum(closer_s, streams.lag_s[launched]).clip(min=0)),),
    )


def without_host(rank: Rank, steps: Flags, *, own_work: bool) -> Change:
    """No dispatch in those steps; with `own_work`, none of the host's other work either."""
    host = rank.host
    inside = np.append(steps, False)[rank.steps.at(np.nextafter(host.time_s, -np.inf))]
    other = inside & ~host.loading & own_work
    return Change(
        work=((host.node[inside], host.dispatch_s[inside]),),
        lag=((host.node[other], host.other_s[other]),),
    )


def prefetched(rank: Rank) -> Change:
    return Change(lag=((rank.host.node[rank.host.loading], rank.host.other_s[rank.host.loading]),))


def prepared_first(rank: Rank) -> Change:
    host, inside = rank.host, rank.preparations.contains(rank.host.time_s)
    nodes = host.node[inside]
    return Change(work=((nodes, host.dispatch_s[inside]),), lag=((nodes, host.other_s[inside]),))


def on_time(model: Model, late: int) -> Change:
    """The others as they would run if they did not wait for that rank."""
    links = model.arrival_links[(model.collectives.process == late) & (model.arrival_links >= 0)]
    return Change(links=((links, np.inf),), left_out=(late,) * bool(len(links)))


def moved_in(model: Model, chosen: Ints, seconds: Floats) -> Change:
    saved_s = np.zeros(len(model.collectives.process))
    saved_s[chosen] = (model.collectives.moving_s[chosen] - seconds).clip(min=0)
    shorter = saved_s[model.moved] > 0
    return Change(links=((model.moving_links[shorter], saved_s[model.moved[shorter]]),))


def shortened(rank: Rank, chosen: Flags | Ints, seconds: Floats | float) -> Change:
    """Those operations take `seconds` each, unless they took less."""
    streams = rank.streams
    return Change(work=((streams.node[chosen], (streams.work_s[chosen] - seconds).clip(min=0)),))


def faster(rank: Rank, chosen: Flags, factor: float) -> Change:
    return shortened(rank, chosen, rank.streams.work_s[chosen] / factor)


def without_copies(rank: Rank, chosen: Flags) -> Change:
    """With the time in which the driver staged them, before they started and after they ended."""
    streams, waits = rank.streams, rank.waits
    first = chosen[streams.launched]
    staged_s = (streams.delay_s[streams.launched[first]] - streams.usual_gap_s).clip(min=0)
    blocking = waits.is_copy & np.append(chosen, False)[waits.awaited]
    return_s = (waits.end_s - waits.ready_s)[blocking]
    links = (
        (streams.launch_links[first], staged_s),
        (rank.wait_links[blocking], return_s),
        (rank.return_links[blocking], return_s),
    )
    lag = ((streams.entry[chosen], streams.lag_s[chosen]),)
    return shortened(rank, chosen, 0.0) + Change(lag=lag, links=links)
