"""When the engine wanted to work, as its threads show it."""

import numpy as np

from stallscope.run.reader import Run
from stallscope.run.tables import ThreadState
from stallscope.signals.series import Floats, around, run_seconds
from stallscope.signals.slicer import gpu_busy_totals
from stallscope.signals.threads import Thread, read_threads
from stallscope.timeline.thread_states import frozen_rows

_HELD_STATES = ("T", "t", "D")
# A state is a sample, so the thread may have been in it for this long before and after.
_HELD_REACH_S = 0.2


def engine_demand_s(run: Run, edges: Floats) -> Floats:
    """The most of each slice that the work can have filled.

    It includes the sleep around a thread that was seen held, which the caller takes out again.
    """
    threads = [thread for thread in read_threads(run) if thread.in_engine]
    length_s = np.diff(edges)
    demand_s = np.zeros_like(length_s)
    for thread in threads:
        demand_s += thread.demand_s.per_slice(edges)
    for total in gpu_busy_totals(run).values():
        demand_s = np.maximum(demand_s, total.per_slice(edges))
    held = around(edges, _held_samples(run, threads, edges), _HELD_REACH_S) > 0
    return np.where(held, length_s, np.minimum(demand_s, length_s))


def _held_samples(run: Run, threads: list[Thread], edges: Floats) -> Floats:
    held = np.isin(run.column(ThreadState, "state"), _HELD_STATES) | frozen_rows(run)
    if threads:
        held &= np.isin(run.column(ThreadState, "pid"), [thread.pid for thread in threads])
    times_s = run_seconds(run, run.column(ThreadState, "time_ns")[held])
    return np.histogram(times_s, edges)[0].astype(float)
