"""Host work that a later pipeline stage begins only once it has received from the stage before."""

import re
from dataclasses import dataclass

import numpy as np

from stallscope.signals.series import Floats, Intervals, next_time_s
from stallscope.timeline.trace.comm_ops import CommOps, Pattern
from stallscope.timeline.trace.events import Process
from stallscope.timeline.trace.graph import Builder
from stallscope.timeline.trace.host import Host
from stallscope.timeline.trace.names import Family
from stallscope.timeline.trace.steps import Steps

_MODEL_OPERATOR = re.compile(r"^aten::(linear|matmul|b?mm|addmm|conv\w*|scaled_dot\w*)$")
# Copies and kernels shorter than this may be part of preparing the input.
_SMALL_S = 20e-6
# Some dispatch always lies between a message and the first kernel that uses it.
_SHORTEST_S = 0.5e-3


@dataclass(frozen=True)
class Preparations(Intervals):
    """The stage called its receive at `receive_s`. The interval is its input preparation."""

    receive_s: Floats

    @property
    def moments_s(self) -> tuple[Floats, Floats, Floats]:
        return self.receive_s, self.start_s, self.end_s

    @property
    def hidden_s(self) -> Floats:
        return np.minimum(self.start_s - self.receive_s, self.length_s)

    def link(self, builder: Builder, host: Host) -> None:
        """Done before the receive, a preparation would still take its time."""
        ends = host.node_at(self.receive_s), host.node_at(self.end_s)
        builder.link(*ends, self.start_s - self.receive_s, self.length_s)


def find_preparations(
    process: Process, steps: Steps, comm_ops: CommOps, issue_s: Floats
) -> Preparations:
    """What the first stage receives is the last step's result, which its input does depend on."""
    receives = (comm_ops.pattern == Pattern.RECEIVE) & (comm_ops.operation < 0)
    if not process.rank or not receives.any():
        return Preparations(*np.zeros((3, 0)))
    receive_s, start_s = comm_ops.start_s[receives], comm_ops.end_s[receives]
    used_s = next_time_s(_model_starts_s(process, issue_s), start_s)
    end_s = np.minimum(used_s, next_time_s(comm_ops.start_s[comm_ops.operation < 0], start_s))
    kept = np.isfinite(used_s) & (end_s - start_s > _SHORTEST_S)
    if steps.source == "annotations":
        kept &= steps.at(start_s) == steps.at(used_s)
    return Preparations(start_s, end_s, receive_s).where(kept)


def _model_starts_s(process: Process, issue_s: Floats) -> Floats:
    operations = process.operations
    if not len(operations):
        return process.operators.named(_MODEL_OPERATOR).start_s
    large = (operations.length_s > _SMALL_S) & ~operations.are(Family.HOST_COPY, Family.COLLECTIVE)
    model = large | operations.are(Family.MATMUL, Family.EXPERTS, Family.ATTENTION)
    return np.unique(issue_s[operations.call[model & (operations.call >= 0)]])
