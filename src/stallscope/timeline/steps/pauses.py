"""Garbage collections, compilations and the probe's own pauses, as running totals."""

from collections.abc import Collection

import numpy as np

from stallscope.run.probe_tables import Execution, LoopTick, Pause, Step
from stallscope.run.reader import Run
from stallscope.signals.series import Level, Total, run_seconds


def engine_pids(run: Run) -> set[int]:
    return set(np.union1d(run.column(Step, "pid"), run.column(Execution, "pid")).tolist())


def frontend_pids(run: Run) -> set[int]:
    return set(np.unique(run.column(LoopTick, "pid")).tolist())


def read_pauses(run: Run, pids: Collection[int], *kinds: str) -> list[Pause]:
    return [
        p for p in run.rows(Pause) if p.pid in pids and p.kind in kinds and p.end_ns > p.start_ns
    ]


def paused_s(run: Run, pauses: list[Pause]) -> Total:
    """Time in which any of them was under way: they nest, and ranks pause together."""
    starts_s = run_seconds(run, [pause.start_ns for pause in pauses])
    ends_s = run_seconds(run, [pause.end_ns for pause in pauses])
    return Level.of_intervals(starts_s, ends_s).occupied().integral()
