"""The sampled Python stacks of a run, as time of its mean request."""

from collections import defaultdict

import numpy as np

from stallscope.diagnosis.load.analysis import Analysis
from stallscope.run.probe_tables import StackFrame, StackSample
from stallscope.signals.series import Intervals, groups
from stallscope.timeline.costs.code import stack_from

# Milliseconds by stack, which has a kind of process first and the innermost function last.
Stacks = dict[tuple[str, ...], float]

# An event loop with nothing to do is here for as long as the engine takes.
_IDLE = ("(asyncio.runners)", "(selectors)", "(uvloop)")


def stacks_of(analysis: Analysis) -> Stacks:
    """A sample counts once for each request that was open. Processes of one kind are averaged."""
    if not (analysis.seen and (samples := analysis.seen.account.samples)):
        return {}
    run, requests = analysis.run, analysis.seen.account.before.requests
    open_s = Intervals(requests.sent_s, requests.last_s).where(requests.ok).level().integral()
    each_ms = 1000 * samples.of(open_s) / max(requests.ok.sum(), 1)
    frames = {(row.pid, row.frame): row for row in run.rows(StackFrame)}
    numbers, stacks = run.column(StackSample, "frame"), defaultdict[tuple[str, ...], float](float)
    kinds = np.char.add(
        np.where(samples.in_engine, "engine", "front end"), np.where(samples.in_pool, " pool", "")
    )
    for kind, rows in groups(kinds).items():
        processes = len(np.unique(samples.pid[rows]))
        for places in groups(samples.stack[rows]).values():
            own = rows[places]
            stack = stack_from(frames, samples.pid[own[0]], numbers[own[0]])
            called = [f"{frame.function} ({frame.module})" for frame in stack]
            stacks[str(kind), *called[::-1]] += float(each_ms[own].sum()) / processes
    return {stack: ms for stack, ms in stacks.items() if ms > 0 and not stack[-1].endswith(_IDLE)}
