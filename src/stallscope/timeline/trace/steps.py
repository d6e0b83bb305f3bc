"""Splits a process's trace into steps: by its annotations, or else by what repeats."""

import re
from dataclasses import dataclass

import numpy as np

from stallscope.engines.annotations import Batch, read_batch
from stallscope.signals.series import Floats, Intervals, Ints
from stallscope.timeline.trace.events import Codes, Process, Spans
from stallscope.timeline.trace.names import Call, LabelledEnum

_PROFILER_STEP = re.compile(r"^ProfilerStep")
_OTHER_STEP = re.compile(r"(?i)^(train(ing)?|decode|engine)?[ _]?(step|iter(ation)?)[ _#:]*\d*$")
_MIN_REPEATS = 3
_REGULAR_SHARE = 0.7
_CANDIDATES = 50
# With this many of each kernel in a step, a model has layers.
_MIN_LAYERS = 4
_NEARLY_ALL = 0.8


class Phase(LabelledEnum):
    STEP = 0
    PREFILL = 1
    DECODE = 2


@dataclass(frozen=True)
class Steps:
    """A step lasts until the next one starts on the host. Without any, the whole trace is one.

    `of_operation` is the step that launched it, or -1 before the first. `batches` are an engine's.
    In `idle` the engine had no request.
    """

    source: str | None
    start_s: Floats
    phase: Codes
    batches: list[Batch]
    of_operation: Codes
    idle: Intervals

    def __len__(self) -> int:
        return len(self.start_s)

    @property
    def sizes(self) -> Ints:
        """The operations of each."""
        return np.bincount(self.of_operation + 1, minlength=len(self) + 1)[1:]

    def at(self, times_s: Floats) -> Codes:
        return (np.searchsorted(self.start_s, times_s, side="right") - 1).astype(np.int32)


@dataclass(frozen=True)
class Layers:
    """The operations from `first` to `last` of a step are `count` times much the same."""

    count: int
    first: int
    last: int


def find_steps(process: Process) -> Steps:
    operations, idle = process.operations, Intervals(np.zeros(0), np.zeros(0))
    issued_s = np.append(process.calls.start_s, 0)[operations.call]
    issued_s = np.where(operations.call >= 0, issued_s, operations.start_s)
    marks, batches = _engine_marks(process.annotations)
    working = np.array([bool(b.prefill_tokens or b.decode_tokens) for b in batches], bool)
    if working.any():
        source: str | None = "the engine's annotations"
        idle = Intervals(marks.end_s[:-1], marks.start_s[1:]).where(~working[:-1])
        start_s, batches = marks.start_s[working], [batches[i] for i in np.flatnonzero(working)]
        phase = np.array([Phase.PREFILL if b.prefill_tokens else Phase.DECODE for b in batches])
    else:
        source, start_s = _plain_starts(process, issued_s)
        batches, phase = [], np.full(len(start_s), Phase.STEP)
    of_operation = np.searchsorted(start_s, issued_s, side="right").astype(np.int32) - 1
    return Steps(source, start_s, phase, batches, of_operation, idle)


def find_layers(names: Codes) -> Layers | None:
    """The count that most of a step's operations have, alone or as a multiple."""
    _, kind, counts = np.unique(names, return_inverse=True, return_counts=True)
    options = np.unique(counts[counts >= _MIN_LAYERS])[:_CANDIDATES]
    held = [counts[counts % option == 0].sum() for option in options]
    if not held or max(held) < len(names) / 3:
        return None
    # A divisor of the true count always holds a little more.
    count = int(options[np.array(held) >= _NEARLY_ALL * max(held)].max())
    once_each = np.flatnonzero(counts[kind] == count)
    places = once_each[np.argsort(kind[once_each], kind="stable")].reshape(-1, count)
    apart = np.diff(places)
    period = np.median(apart)
    if np.mean(np.abs(apart - period) <= period / 4) < _REGULAR_SHARE:
        return None
    inside = np.flatnonzero(counts[kind] % count == 0)
    return Layers(count, int(inside[0]), int(inside[-1]))


def step_operations(process: Process, steps: Steps) -> list[Ints]:
    """Each step's operations, in the order of their starts."""
    order = np.lexsort((process.operations.start_s, steps.of_operation))
    edges = np.searchsorted(steps.of_operation[order], np.arange(len(steps)))
    return np.split(order, edges)[1:]


def _engine_marks(annotations: Spans) -> tuple[Spans, list[Batch]]:
    read = {code: read_batch(annotations.names[code]) for code in np.unique(annotations.name)}
    known = {code: batch for code, batch in read.items() if batch}
    marks = annotations.where(np.isin(annotations.name, list(known)))
    return marks, [known[code] for code in marks.name]


def _plain_starts(process: Process, issued_s: Floats) -> tuple[str | None, Floats]:
    for pattern in (_PROFILER_STEP, _OTHER_STEP):
        if len(marks := process.annotations.named(pattern)):
            # A profiler that is stopped just after `step` leaves one more step, with no work.
            stub = marks.length_s < np.median(marks.length_s) / 20
            return "annotations", np.unique(marks.start_s[: len(marks) - stub[-1]])
    operators = process.operators
    if len(issued_s):
        times_s, first = np.unique(issued_s, return_index=True)
        names = process.operations.name[first]
    else:
        times_s, names = operators.start_s, operators.name
    length_s = process.operations.length_s
    launched = length_s[process.operations.call >= 0].sum() >= _NEARLY_ALL * length_s.sum()
    if (launched or not len(process.calls)) and len(starts := _repeats(names)):
        return "repetition", np.unique(times_s[starts])
    if len(start_s := _graph_launches_s(process)) >= _MIN_REPEATS:
        return "graph launches", np.unique(np.append(start_s, times_s[0]))
    spans = process.calls, operators, process.annotations, process.python, process.overhead
    return None, np.concatenate([issued_s, *(s.start_s[:1] for s in spans)]).min(keepdims=True)


def _graph_launches_s(process: Process) -> Floats:
    """Those of whole models, and not of the pieces in which prefills run."""
    operations = process.operations
    in_graph = operations.call[process.launched_by(Call.GRAPH_LAUNCH)]
    sizes = np.bincount(in_graph, minlength=len(process.calls))
    return np.asarray(process.calls.start_s[sizes > sizes.max(initial=0) / 2])


def _repeats(names: Codes) -> Ints:
    """Where the periods start, by the rarest name that recurs evenly from end to end."""
    kinds, first, counts = np.unique(names, return_index=True, return_counts=True)
    rarest = [k for k in np.lexsort((first, counts)) if counts[k] >= _MIN_REPEATS]
    for kind in rarest[:_CANDIDATES]:
        places = np.flatnonzero(names == kinds[kind])
        period = int(np.median(apart := np.diff(places)))
        even = np.mean(np.abs(apart - period) <= period // 20) >= _REGULAR_SHARE
        if even and period * len(places) >= _REGULAR_SHARE * len(names):
            # A trace nearly always begins with a step's first launch.
            return np.asarray(places - (places[0] if places[0] < period else 0))
    return np.zeros(0, np.int64)
