"""The trace of a run that was read from profilers' files, with all its ranks on one clock."""

from collections.abc import Iterator

import numpy as np

from stallscope.exports.perfetto.events import Blocks, Slices, Trace
from stallscope.run.clock import NS_PER_S
from stallscope.run.probe_tables import Kernel
from stallscope.run.trace_reader import TraceRun
from stallscope.signals.series import Floats, Ints, groups
from stallscope.timeline.trace.assembly import Rank, build_model
from stallscope.timeline.trace.events import Process, read_processes
from stallscope.timeline.trace.gaps import long_gaps
from stallscope.timeline.trace.steps import Phase

# Shorter gaps are the device's own step from one kernel to the next.
_SHORTEST_GAP_S = 10e-6
_HOST_KINDS = ("python", "annotation", "operator", "overhead", "call")


def traced_trace(run: TraceRun) -> Iterator[bytes]:
    """Consumes the run's tables, to save memory."""
    processes = read_processes(run)
    # Bringing a device onto the host's clock may have moved a kernel before the first event.
    first_s = min((p.operations.start_s.min(initial=0) for p in processes), default=0.0)
    zero_ns = int(_ns(np.array(first_s)))
    trace = Trace(zero_ns)
    about = {"zero_run_ns": str(zero_ns + (processes[0].origin_ns if processes else 0))}
    return trace.json(_events(trace, run, processes), about)


def _events(trace: Trace, run: TraceRun, processes: list[Process]) -> Blocks:
    arrows = 0
    while processes:
        process = processes.pop(0)
        leaving, ending = _arrows(process, arrows)
        arrows += len(process.calls)
        yield from _host_events(trace, process, leaving)
        yield from _kernel_events(trace, run, process, ending)
    if model := build_model(run):
        for rank in model.ranks:
            yield from _step_events(trace, rank)
            yield from _idle_events(trace, rank)


def _group(process: Process) -> str:
    return f"Rank {process.rank} ({process.file.name}, process {process.pid})"


def _ns(times_s: Floats) -> Ints:
    return np.rint(times_s * NS_PER_S).astype(np.int64)


def _arrows(process: Process, before: int) -> tuple[Ints, Ints]:
    """From each call to the first kernel that it launched."""
    operations = process.operations
    order = np.argsort(operations.start_s, kind="stable")
    order = order[operations.call[order] >= 0]
    calls, first = np.unique(operations.call[order], return_index=True)
    leaving, ending = np.zeros(len(process.calls), np.int64), np.zeros(len(operations), np.int64)
    leaving[calls] = before + 1 + calls.astype(np.int64)
    ending[order[first]] = -leaving[calls]
    return leaving, ending


def _host_events(trace: Trace, process: Process, leaving: Ints) -> Blocks:
    """Outermost first, for those that begin and end together."""
    every = process.python, process.annotations, process.operators, process.overhead, process.calls
    name, thread, start_s, end_s = (
        np.concatenate([getattr(spans, column) for spans in every])
        for column in ("name", "thread", "start_s", "end_s")
    )
    kinds = np.repeat(np.array(_HOST_KINDS, object), list(map(len, every)))
    arrows = np.append(np.zeros(len(name) - len(leaving), np.int64), leaving)
    names = np.array(process.calls.names, object)[name]
    slices = Slices(kinds, names, _ns(start_s), _ns(end_s), arrows=arrows)
    for number, rows in groups(thread).items():
        yield from trace.track(
            _group(process), f"Thread {number}", slices.where(rows), nesting=True
        )


def _kernel_events(trace: Trace, run: TraceRun, process: Process, ending: Ints) -> Blocks:
    operations = process.operations
    names = np.array(operations.names, object)[operations.name]
    span_ns = _ns(operations.start_s), _ns(operations.end_s)
    slices = Slices("kernel", names, *span_ns, arrows=ending)
    for rows in groups(operations.stream).values():
        stream = run.column(Kernel, "stream")[operations.row[rows[0]]]
        track = f"GPU {operations.device[rows[0]]} stream {stream}"
        yield from trace.track(_group(process), track, slices.where(rows))


def _step_events(trace: Trace, rank: Rank) -> Blocks:
    """On the host, where one lasts until the next begins."""
    process, steps = rank.process, rank.steps
    if not steps.source:
        return
    busy = (process.operations, process.calls, process.operators)
    marks_ns = _ns(np.append(steps.start_s, max(part.end_s.max(initial=0) for part in busy)))
    names = [Phase(phase).name.lower() for phase in steps.phase]
    slices = Slices("step", names, marks_ns[:-1], marks_ns[1:], {"step": np.arange(len(steps))})
    yield from trace.track(_group(process), "Steps", slices)


def _idle_events(trace: Trace, rank: Rank) -> Blocks:
    start_s, end_s, reasons = long_gaps(rank, _SHORTEST_GAP_S)
    slices = Slices("idle", reasons, _ns(start_s), _ns(end_s))
    return trace.track(_group(rank.process), "GPU idle", slices)
