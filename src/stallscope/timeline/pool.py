"""A thread pool with more busy threads than CPUs, and what that oversubscription wastes."""

from dataclasses import dataclass

import numpy as np

from stallscope.run.clock import NS_PER_S
from stallscope.run.reader import Run
from stallscope.signals.series import Floats, ratio
from stallscope.signals.slicer import Slicer
from stallscope.signals.threads import Thread
from stallscope.timeline.assumptions import SPINNING, SWITCH_COST
from stallscope.timeline.thread_states import thread_total

_MOST_SWITCH_S = 20e-6
_MOST_WASTE = 0.95
# A thread of the pool is runnable for at least this share of what the main one does.
_MEMBER_SHARE = 0.25
_ALWAYS_READY = 0.9
# The scheduler's own time slices make fewer switches than this, for each second of CPU time.
_SLICES_PER_S = 1500


@dataclass(frozen=True)
class OversubscribedPool:
    """`run_s` is its time on each CPU. A pool that `spins` never gives up a CPU by itself."""

    threads: int
    run_s: Floats
    switches_per_s: float
    system_share: float
    spins: bool
    wasted_share: Floats | float


def find_oversubscribed_pool(
    run: Run, slicer: Slicer, main: Thread, workers: list[Thread], cpus: set[int]
) -> OversubscribedPool | None:
    def demand_s(thread: Thread) -> float:
        return float(slicer(thread.demand_s).sum())

    least_s = _MEMBER_SHARE * demand_s(main)
    pool = [thread for thread in workers if thread.pid == main.pid and demand_s(thread) >= least_s]
    if not cpus or len(pool) <= len(cpus):
        return None

    def counted(*columns: str) -> Floats:
        return slicer(thread_total(run, {thread.tid for thread in pool}, *columns))

    run_s = np.sum([slicer(thread.run_s) for thread in pool], axis=0)
    switched, busy_s = counted("voluntary_switches", "involuntary_switches"), slicer.busy_s.sum()
    system_s = np.minimum(counted("system_ns") / NS_PER_S, switched * _MOST_SWITCH_S)
    switches, system_share = switched.sum(), float(ratio(system_s.sum(), run_s.sum()))
    spins = bool(
        min(map(demand_s, pool)) >= _ALWAYS_READY * busy_s
        and 0 < switches < _SLICES_PER_S * run_s.sum()
    )
    spun = 1 - SPINNING.value * len(cpus) / len(pool)
    # An engine may use the pool for its prefills only.
    wasted = spun if spins else slicer.share(system_s, run_s, SWITCH_COST.value)
    return OversubscribedPool(
        threads=len(pool),
        run_s=run_s / len(cpus),
        switches_per_s=float(ratio(switches, busy_s)),
        system_share=system_share,
        spins=spins,
        wasted_share=np.minimum(wasted, _MOST_WASTE),
    )
