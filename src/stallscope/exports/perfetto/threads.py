"""The server's threads: how much each ran and waited, and with `--deep` what it did."""

import numpy as np

from stallscope.exports.perfetto.counters import rates
from stallscope.exports.perfetto.engine import slices_of
from stallscope.exports.perfetto.events import Blocks, Trace
from stallscope.run.clock import NS_PER_S
from stallscope.run.deep_tables import CudaCall, OffCpu, Stack
from stallscope.run.reader import Run
from stallscope.run.tables import Process, ThreadState, ThreadTime
from stallscope.signals.series import groups

_GROUP = "Threads"
_BUSIEST = 32
_MIN_SHARE = 0.01


def thread_events(trace: Trace, run: Run) -> Blocks:
    names = _names(run)
    calls = slices_of(run, CudaCall, "call", run.column(CudaCall, "name"))
    for tid, rows in groups(run.column(CudaCall, "tid")).items():
        track = f"{names.get(tid, tid)}: CUDA calls"
        yield from trace.track(_GROUP, track, calls.where(rows), nesting=True)
    why = np.where(run.column(OffCpu, "preempted"), "preempted", "blocked")
    off_cpu = slices_of(run, OffCpu, "off-cpu", why, "next_name", "blocked_in")
    for tid, rows in groups(run.column(OffCpu, "tid")).items():
        yield from trace.track(_GROUP, f"{names.get(tid, tid)}: off the CPU", off_cpu.where(rows))
    stacks = slices_of(run, Stack, "stack", "stack", "pid", "library", "frames")
    yield from trace.track(_GROUP, "Stacks at stalls", stacks)
    yield from _usage_events(trace, run, names)


def _usage_events(trace: Trace, run: Run, names: dict[int, str]) -> Blocks:
    time_ns, ran_ns, waited_ns = (
        run.column(ThreadTime, name) for name in ("time_ns", "run_ns", "wait_ns")
    )
    threads = groups(run.column(ThreadTime, "tid"))
    used_ns = {tid: np.ptp(ran_ns[rows] + waited_ns[rows]) for tid, rows in threads.items()}
    for tid in sorted(threads, key=lambda tid: -used_ns[tid])[:_BUSIEST]:
        rows = threads[tid]
        for doing, total_ns in (("running", ran_ns), ("waiting for a CPU", waited_ns)):
            if np.ptp(total_ns[rows]) > _MIN_SHARE * np.ptp(time_ns[rows]):
                name = f"{names.get(tid, tid)}: {doing}"
                percent = rates(time_ns[rows], total_ns[rows]) * 100 / NS_PER_S
                yield from trace.counter(_GROUP, name, "%", time_ns[rows], percent)


def _names(run: Run) -> dict[int, str]:
    roles = {process.pid: process.role for process in run.rows(Process)}
    rows = zip(*(run.column(ThreadState, n).tolist() for n in ("pid", "tid", "name")), strict=True)
    return {tid: f"{roles.get(pid, 'server')} {name} {tid}" for pid, tid, name in rows}
