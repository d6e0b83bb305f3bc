"""Joins Nsight Compute's counters to the kernels of a trace."""

import numpy as np

from stallscope.run.trace_reader import TraceRun
from stallscope.run.trace_tables import KernelCounters
from stallscope.signals.series import Floats, Ints, groups
from stallscope.timeline.trace.events import Operations
from stallscope.timeline.trace.names import short_name

# A launch that took over this many times as long, or as short, had other inputs.
_ALIKE = 2.0


def peak_shares(run: TraceRun) -> Floats:
    """For each profiled launch, its share of the DRAM or compute peak. 0 if not measured."""
    shares = [run.column(KernelCounters, name) for name in ("dram_share", "compute_share")]
    return np.asarray(np.max(shares, axis=0).clip(min=0))


def match_counters(run: TraceRun, operations: Operations) -> tuple[Ints, Ints]:
    """Operations, each with the profiled launch of its function that took most nearly as long."""
    codes, names = run.names(KernelCounters, "name")
    counted_s = run.column(KernelCounters, "duration_ns") / 1e9
    usable = np.flatnonzero((counted_s > 0) & (peak_shares(run) > 0))
    usable = usable[np.argsort(counted_s[usable])]
    row = np.full(len(operations) * bool(len(usable)), -1)
    # The two tools spell namespaces and templates differently.
    traced = np.array([short_name(name) for name in operations.names])
    counted = np.array([short_name(name) for name in names])
    for function, places in groups(counted[codes[usable]]).items():
        rows = usable[places]
        chosen = np.flatnonzero(np.isin(operations.name, np.flatnonzero(traced == function)))
        length_s = operations.length_s[chosen]
        middles_s = np.sqrt(counted_s[rows[1:]] * counted_s[rows[:-1]])
        nearest = rows[np.searchsorted(middles_s, length_s)]
        alike = (length_s < _ALIKE * counted_s[nearest]) & (counted_s[nearest] < _ALIKE * length_s)
        row[chosen[alike]] = nearest[alike]
    return np.flatnonzero(row >= 0), row[row >= 0]
