"""Every step as a rank runs it: the host's spans, and three CUDA events.

The events sit tight around the model and after the sampling. One pair around the whole step
would take in the time for which the device waits for the host.
"""

from collections.abc import Iterator
from time import monotonic_ns

from stallscope.probe.part import Part
from stallscope.probe.timing import DeviceTimer, Underway
from stallscope.run.probe_tables import ProbeRow

# A step that only preempts runs no model, but not so many in a row.
_MOST_UNSEEN_STEPS = 16


class ExecutedSteps(Part):
    """An engine's hooks fill in `_now`, and put it in the buffer when the step is launched."""

    name = "device times"

    def __init__(self) -> None:
        super().__init__()
        self._timer: DeviceTimer | None = None
        self._now: Underway | None = None
        self._rank = self._off_cpu_ns = self._unseen_steps = 0

    def drain(self) -> Iterator[ProbeRow]:
        steps, rank = self.take(), self._rank
        if steps:
            self._unseen_steps = 0
        elif self._unseen_steps >= _MOST_UNSEEN_STEPS:
            raise TypeError("this model runner starts its model in an unknown way")
        for step in steps:
            step.had_run_ns = step.had_run_ns or step.start_ns - self._off_cpu_ns
            self._off_cpu_ns = step.end_ns - step.ran_ns
        for step, device_ns in self._timer.read(steps) if self._timer else ((s, ()) for s in steps):
            yield step.row(self.pid, rank, device_ns)

    def _begin_forward(self, step: Underway, graph: str) -> None:
        step.graph, step.forward_ns = graph, monotonic_ns()
        try:
            if self._timer:
                self._timer.begin(step)
        except Exception as error:
            self.fail(error)

    def _record(self, step: Underway) -> None:
        try:
            assert self._timer
            self._timer.record(step)
        except Exception as error:
            self.fail(error)
