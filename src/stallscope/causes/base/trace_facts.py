"""What several causes say of a trace in the same way."""

import numpy as np

from stallscope.signals.series import Flags
from stallscope.timeline.assumptions import PROFILER_SLOWDOWN, PROFILER_WITH_STACKS, Assumption
from stallscope.timeline.trace.assembly import Rank
from stallscope.timeline.trace.floors import Basis
from stallscope.units import duration
from stallscope.whatif.graph.analysis import TraceAnalysis

FLOOR_SOURCES = {
    Basis.COUNTERS: "by Nsight Compute's counters",
    Basis.SHAPES: "estimated from its shapes",
    Basis.MODEL: "estimated from the model, with even routing",
    Basis.GRID: "estimated from its grid",
}


def per_step(trace: TraceAnalysis, amount: float) -> str:
    """Of seconds that one rank spent in the whole trace."""
    steps = trace.ranks[0].steps
    return duration(amount / len(steps)) + (" a step" if steps.source else "")


def how_often(trace: TraceAnalysis, count: float) -> str:
    steps = trace.ranks[0].steps
    times = count / len(steps)
    said = f"{times:,.0f} times" if times > 9 else f"{times:.2g} times"
    said = "once" if 0.95 <= times < 1.05 else said
    return said + (" a step" if steps.source else "")


def longest_name(rank: Rank, chosen: Flags) -> tuple[Flags, str]:
    operations = rank.process.operations
    code = np.argmax(np.bincount(operations.name[chosen], operations.length_s[chosen] + 1e-12))
    return chosen & (operations.name == code), operations.names[code]


def profiler_cost(rank: Rank) -> Assumption:
    return PROFILER_WITH_STACKS if rank.process.file.with_stacks else PROFILER_SLOWDOWN
