"""Every step as a rank runs it: the host's spans, and three CUDA events.

The events sit tight around the model and after the sampling. One pair around the whole step
would take in the time for which the device waits for the host.
"""

from collections.abc import Iterator
from time import monotonic_ns

from stallscope.probe.collector import Collector
from stallscope.probe.cpu_times import CpuTimes
from stallscope.probe.device_timer import DeviceTimer, StepTimes
from stallscope.run.probe_tables import ProbeRow

# A step that only preempts has no forward pass. This many in a row mean that our hook misses it.
_MAX_STEPS_WITHOUT_FORWARD = 16


class ExecutedSteps(Collector):
    """An engine's hooks fill in `_current`, and put it in the buffer when the step is launched."""

    name = "device times"

    def __init__(self) -> None:
        super().__init__()
        self._timer: DeviceTimer | None = None
        self._current: StepTimes | None = None
        self._cpu_times = CpuTimes()
        self._rank = self._steps_without_forward = 0

    def drain(self) -> Iterator[ProbeRow]:
        steps, rank = self.take(), self._rank
        if steps:
            self._steps_without_forward = 0
        elif self._steps_without_forward >= _MAX_STEPS_WITHOUT_FORWARD:
            raise TypeError("this model runner starts its model in an unknown way")
        self._cpu_times.fill_in(steps)
        for step, device_ns in self._timer.read(steps) if self._timer else ((s, ()) for s in steps):
            yield step.row(self.pid, rank, device_ns)

    def _begin_forward(self, step: StepTimes, graph: str) -> None:
        step.graph, step.forward_ns = graph, monotonic_ns()
        try:
            if self._timer:
                self._timer.begin(step)
        except Exception as error:
            self.fail(error)

    def _record(self, step: StepTimes) -> None:
        try:
            assert self._timer
            self._timer.record(step)
        except Exception as error:
            self.fail(error)
