"""Whose Python code the server's time went to, from the sampled stacks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stallscope.engines.stages import Owner, Stage, owner_of
from stallscope.run.probe_tables import StackFrame, StackSample
from stallscope.run.reader import Run
from stallscope.signals.series import Flags, Floats, Intervals, Ints, Total, groups, row_times_s
from stallscope.signals.threads import engine_processes
from stallscope.timeline.steps.pauses import engine_pids

_MAX_DEPTH = 256


@dataclass(frozen=True)
class CodeTime:
    """The time of one stage, or of one foreign package, by each of the measures asked for.

    `function` took `function_share` of it.
    """

    stage: Stage
    package: str
    function: str
    function_share: float
    seconds: tuple[float, ...]

    @property
    def term(self) -> str:
        return self.package or self.stage.value


@dataclass(frozen=True)
class Samples(Intervals):
    """`stack` is a place in `owners`."""

    pid: Ints
    stack: Ints
    in_engine: Flags
    in_pool: Flags
    owners: Sequence[Owner | None]

    def by_term(self, chosen: Flags, *measures: Total) -> list[CodeTime]:
        """The longest first. Processes work side by side, so each term is that of the slowest."""
        own, found = self.where(chosen), dict[str, CodeTime]()
        weights_s = np.array([own.of(measure) for measure in measures])
        for rows in groups(own.pid).values():
            for one in self._of_process(own.stack[rows], weights_s[:, rows]):
                found[one.term] = max(one, found.get(one.term, one), key=lambda t: sum(t.seconds))
        return sorted(found.values(), key=lambda one: -sum(one.seconds))

    def _of_process(self, stacks: Ints, weights_s: Floats) -> Iterator[CodeTime]:
        terms: dict[tuple[Stage, str], list[tuple[str, Floats]]] = defaultdict(list)
        for stack, rows in groups(stacks).items():
            if (owner := self.owners[stack]) and (seconds := weights_s[:, rows].sum(axis=1)).any():
                terms[owner.stage, owner.package].append((owner.function, seconds))
        for (stage, package), parts in terms.items():
            total_s, functions = np.sum([s for _, s in parts], axis=0), Counter[str]()
            for function, seconds in parts:
                functions[function] += seconds.sum()
            function, own_s = functions.most_common(1)[0]
            yield CodeTime(stage, package, function, own_s / total_s.sum(), tuple(total_s.tolist()))


def stack_from(
    frames: Mapping[tuple[int, int], StackFrame], pid: int, number: int
) -> list[StackFrame]:
    """That frame and its callers, the innermost first. `frames` are by process and number."""
    called: list[StackFrame] = []
    while (frame := frames.get((pid, number))) and len(called) < _MAX_DEPTH:
        called.append(frame)
        number = frame.caller
    return called


def read_samples(run: Run) -> Samples | None:
    if not len(run.tables[StackSample]):
        return None
    frames = {(row.pid, row.frame): row for row in run.rows(StackFrame)}
    pids = run.column(StackSample, "pid")
    keys = np.column_stack([pids, run.column(StackSample, "frame")])
    distinct, stack = np.unique(keys, axis=0, return_inverse=True)

    def owner(pid: int, number: int) -> Owner | None:
        called = stack_from(frames, pid, number)
        return owner_of(called) if called else None

    working = {*engine_pids(run)} or {process.pid for process in engine_processes(run)}
    return Samples(
        row_times_s(run, StackSample, "since_ns"),
        row_times_s(run, StackSample),
        pids,
        stack.ravel(),
        np.isin(pids, list(working)),
        run.column(StackSample, "in_pool").astype(bool),
        [owner(*key) for key in distinct.tolist()],
    )
