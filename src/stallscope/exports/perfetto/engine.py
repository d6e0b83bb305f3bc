"""What the probe recorded in the engine: steps, each rank's side of them, pauses and kernels."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from stallscope.exports.perfetto.events import Blocks, Column, Slices, Trace
from stallscope.exports.request_phases import run_ns
from stallscope.run.probe_tables import Execution, Kernel, KernelWindow, Pause, Step
from stallscope.run.reader import Run
from stallscope.run.tables import Row
from stallscope.signals.series import Ints, groups
from stallscope.timeline.steps.members import NOBODY
from stallscope.timeline.steps.probed import ProbedSteps

ENGINE, GPU = "Engine", "GPU"

_STEP_DETAILS = ("step", "sequences", "prefill_tokens", "decode_tokens", "waiting")
# Each part lasts until the next mark.
_ON_HOST = {
    "start_ns": "prepare inputs",
    "forward_ns": "launch model",
    "launched_ns": "",
    "sample_ns": "launch sampling",
    "end_ns": "",
}
_ON_DEVICE = {"device_forward_ns": "model", "device_launched_ns": "sampling", "device_end_ns": ""}


def engine_events(trace: Trace, run: Run) -> Blocks:
    prefill, decode = (run.column(Step, f"{work}_tokens") > 0 for work in ("prefill", "decode"))
    names = np.array(["empty", "prefill", "decode", "prefill + decode"])[prefill + 2 * decode]
    yield from trace.track(ENGINE, "Steps", slices_of(run, Step, "step", names, *_STEP_DETAILS))
    for rank, rows in groups(run.column(Execution, "rank")).items():
        yield from _rank_events(trace, run, rank, rows)
    kinds = run.column(Pause, "kind")
    yield from trace.track(ENGINE, "Pauses", slices_of(run, Pause, "pause", kinds, "name", "pid"))
    windows = slices_of(run, KernelWindow, "window", "kernels recorded", "trigger")
    yield from trace.track(GPU, "Kernel windows", windows)
    kernels = slices_of(run, Kernel, "kernel", run.column(Kernel, "name"), "correlation")
    for track, rows in _streams(run):
        yield from trace.track(GPU, track, kernels.where(rows))


def other_sequence_events(trace: Trace, run: Run, probed: ProbedSteps) -> Blocks:
    """The sequences that were in the engine and no part of the load."""
    members = probed.members
    theirs = np.flatnonzero(members.owner == NOBODY)
    rows = [members.rows[place] for place in theirs]
    times_s = members.arrived_s[theirs], probed.periods.end_s[members.last_step[theirs]]
    details = {
        "prompt_tokens": np.array([row.prompt_tokens for row in rows]),
        "options": np.array([row.options for row in rows], object),
    }
    names, (start_ns, end_ns) = [row.name for row in rows], (run_ns(run, s) for s in times_s)
    slices = Slices("sequence", names, start_ns, end_ns, details)
    return trace.track("Other requests", "In the engine", slices)


def slices_of(run: Run, table: type[Row], kind: str, name: Column | str, *details: str) -> Slices:
    """One for each row of a table with a `start_ns` and an `end_ns`."""
    span_ns = run.column(table, "start_ns"), run.column(table, "end_ns")
    return Slices(kind, name, *span_ns, {key: run.column(table, key) for key in details})


def _rank_events(trace: Trace, run: Run, rank: int, rows: Ints) -> Blocks:
    whole = slices_of(run, Execution, "execution", "execute", "step", "graph").where(rows)
    yield from _with_parts(trace, ENGINE, f"Rank {rank}", whole, _marks(run, _ON_HOST, rows))
    timed = rows[run.column(Execution, "device_end_ns")[rows] >= 0]
    marks_ns = _marks(run, _ON_DEVICE, timed)
    step = {"step": run.column(Execution, "step")[timed]}
    whole = Slices("device", "step", marks_ns[0][1], marks_ns[-1][1], step)
    yield from _with_parts(trace, GPU, f"Steps of rank {rank}", whole, marks_ns)


def _marks(run: Run, parts: dict[str, str], rows: Ints) -> list[tuple[str, Ints]]:
    """A mark that was not reached falls on the one before it."""
    times_ns = np.array([run.column(Execution, mark)[rows] for mark in parts])
    ordered_ns = np.maximum.accumulate(np.minimum(times_ns, times_ns[-1]))
    return list(zip(parts.values(), ordered_ns, strict=True))


def _with_parts(
    trace: Trace, group: str, track: str, whole: Slices, marks_ns: list[tuple[str, Ints]]
) -> Blocks:
    tids = trace.lanes(group, track, whole)
    yield from trace.draw(group, tids, whole)
    for (name, start_ns), (_, end_ns) in pairwise(marks_ns):
        rows = np.flatnonzero((end_ns > start_ns) & bool(name))
        yield from trace.draw(group, tids[rows], Slices("part", name, start_ns, end_ns).where(rows))


def _streams(run: Run) -> Iterator[tuple[str, Ints]]:
    for pid, of_process in groups(run.column(Kernel, "pid")).items():
        for stream, rows in groups(run.column(Kernel, "stream")[of_process]).items():
            device = run.column(Kernel, "device")[of_process[rows[0]]]
            yield f"GPU {device} stream {stream} of process {pid}", of_process[rows]
