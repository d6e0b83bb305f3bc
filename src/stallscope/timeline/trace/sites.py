"""The call site of a moment in a trace: its operator, annotation and Python frame."""

import re

import numpy as np

from stallscope.engines.annotations import read_batch
from stallscope.signals.series import Floats
from stallscope.timeline.trace.events import Codes, Process, Spans

_LIBRARY_FRAME = re.compile(r"^<|^torch/|^nn\.Module|^threading\.py|contextlib\.py")
_LONGEST_NAME = 160


def call_site_at(process: Process, time_s: float) -> str | None:
    """The outermost operator, in the innermost annotation and Python function."""
    operators, annotations, frames = (
        _open_at(spans, time_s)
        for spans in (process.operators, process.annotations, process.python)
    )
    annotations = [n for n in annotations if not (n.startswith("ProfilerStep") or read_batch(n))]
    frames = [name for name in frames if not _LIBRARY_FRAME.search(name)]
    names = [*operators[:1], *annotations[-1:], *frames[-1:]]
    return " in ".join(name[:_LONGEST_NAME] for name in names) or None


def outermost_operator(process: Process, times_s: Floats) -> Codes:
    """Its name's code at each of those moments, or -1."""
    operators = process.operators
    if not len(operators):
        return np.full(len(times_s), -1)
    outer = operators.where(np.diff(np.maximum.accumulate(operators.end_s), prepend=-1.0) > 0)
    place = np.searchsorted(outer.start_s, times_s, side="right") - 1
    return np.where((place >= 0) & (times_s <= outer.end_s[place]), outer.name[place], -1)


def _open_at(spans: Spans, time_s: float) -> list[str]:
    begun = np.searchsorted(spans.start_s, time_s, side="right")
    return [spans.names[code] for code in spans.name[:begun][spans.end_s[:begun] > time_s]]
