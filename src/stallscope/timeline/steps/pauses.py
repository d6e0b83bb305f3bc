"""Garbage collections, compilations and the probe's own pauses, as running totals."""

from collections.abc import Collection

import numpy as np

from stallscope.run.probe_tables import Execution, LoopTick, Pause, Step
from stallscope.run.reader import Run
from stallscope.signals.series import Flags, Intervals, Total


def engine_pids(run: Run) -> set[int]:
    return set(np.union1d(run.column(Step, "pid"), run.column(Execution, "pid")).tolist())


def frontend_pids(run: Run) -> set[int]:
    return set(np.unique(run.column(LoopTick, "pid")).tolist())


def pause_rows(run: Run, pids: Collection[int], *kinds: str) -> Flags:
    own = np.isin(run.column(Pause, "pid"), list(pids)) & (
        Intervals.of_rows(run, Pause).length_s > 0
    )
    return own & np.isin(run.column(Pause, "kind"), list(map(str, kinds)))


def paused_s(run: Run, pids: Collection[int], *kinds: str) -> Total:
    """Time in which any of them was under way: they nest, and ranks pause together."""
    return Intervals.of_rows(run, Pause).where(pause_rows(run, pids, *kinds)).covered()
