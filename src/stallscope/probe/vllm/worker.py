"""Every step as a vLLM worker runs it: the host's spans, and three CUDA events.

The events sit tight around the model and after the sampling. One pair around the whole step
would take in the time for which the device waits for the host.
"""

import sys
from collections.abc import Iterator
from time import monotonic_ns, thread_time_ns
from typing import Any

import msgspec

from stallscope.probe.courier import courier
from stallscope.probe.events import CudaError, DeviceClock, Events
from stallscope.probe.part import MAX_BUFFERED, Hook, Part
from stallscope.probe.pauses import TorchCompiles, TritonCompiles
from stallscope.probe.vllm.memory import MemoryUse
from stallscope.probe.vllm.scheduler import STEP_ATTRIBUTE
from stallscope.probe.windows import KernelWindows
from stallscope.run.probe_tables import Execution, Graph, ProbeRow

_GRAPHS = {"FULL": Graph.FULL, "PIECEWISE": Graph.PIECEWISE}
_MAX_UNREAD = MAX_BUFFERED // 4


def probe_worker(worker: Any, memory: MemoryUse) -> None:
    for part in (Executions(worker, memory), TritonCompiles(), TorchCompiles()):
        courier().add(part)


class _Underway(msgspec.Struct, gc=False):
    """`recorded` is how many of the `events` are in the stream."""

    step: int
    run_ns: int
    start_ns: int
    graph: str = Graph.EAGER
    forward_ns: int = 0
    launched_ns: int = 0
    sample_ns: int = 0
    end_ns: int = 0
    events: Events = ()
    recorded: int = 0

    @property
    def last_event(self) -> Any:
        return self.events[self.recorded - 1]


class Executions(Part):
    name = "device times"

    def __init__(self, worker: Any, memory: MemoryUse) -> None:
        super().__init__()
        self._worker, self._memory = worker, memory
        self._clock: DeviceClock | None = None
        self._windows: KernelWindows | None = None
        self._now: _Underway | None = None
        self._unread: list[_Underway] = []

    def attach(self) -> None:
        worker, runner = self._worker, self._worker.model_runner
        if worker.device.type == "cuda" and not self._clock:
            self._clock = DeviceClock(sys.modules["torch"].cuda.current_stream().cuda_stream)
            self._windows = KernelWindows(self._clock.lock)
            courier().add(self._windows)
        self._now = None
        # vLLM has two model runners.
        if hasattr(runner, "_model_forward"):
            self.hook(runner, "_model_forward", self._wrap_model_forward)
        else:
            self.hook(runner.kv_connector, "pre_forward", self._wrap_pre_forward)
            if graphs := runner.cudagraph_manager:
                self.hook(graphs, "run_fullgraph", lambda run: self._wrap_graph(run, Graph.FULL))
                self.hook(
                    graphs, "run_pw_graph", lambda run: self._wrap_graph(run, Graph.PIECEWISE)
                )
        self.hook(worker, "sample_tokens", self._wrap_sample)
        self.hook(worker, "execute_model", self._wrap_execute)

    def drain(self) -> Iterator[ProbeRow]:
        self._unread += self.take()
        clock = self._clock
        if clock and self._unread and clock.lock.acquire(blocking=False):
            try:
                rows = self._read_events(clock)
            finally:
                clock.lock.release()
            yield from rows
        if not clock:
            yield from map(self._row, self._unread)
            self._unread.clear()
        elif len(self._unread) > _MAX_UNREAD:
            raise CudaError("the events of thousands of steps could not be read")

    def _read_events(self, clock: DeviceClock) -> list[Execution]:
        if (error_ns := clock.anchor()) is None:
            return []
        # The stream runs in order, so all steps before one that is done are done too.
        done = len(self._unread)
        while done and not clock.is_done(self._unread[done - 1].last_event):
            done -= 1
        rows = []
        for step in self._unread[:done]:
            times_ns = clock.times_ns(step.events[: step.recorded])
            rows.append(self._row(step, times_ns[0], times_ns[1], times_ns[-1], error_ns))
            clock.give_back(step.events)
        del self._unread[:done]
        return rows

    def _row(self, step: _Underway, *device_ns: int) -> Execution:
        host_ns = step.start_ns, step.forward_ns, step.launched_ns, step.sample_ns, step.end_ns
        rank = self._worker.rank
        return Execution(self.pid, rank, step.step, step.graph, *host_ns, step.run_ns, *device_ns)

    # The wrappers run in every step, so they only note what they see, and use no `with`.

    def _wrap_execute(self, original: Hook) -> Hook:
        windows, memory = self._windows, self._memory

        def execute_model(batch: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                if self._now:
                    # A rank that does not sample, or a model that pools.
                    self._finish(self._now, self._now.launched_ns, self._now.launched_ns)
                number = getattr(batch, STEP_ATTRIBUTE, None)
                # An empty step in which nothing ended only waits for the one before it.
                if windows and windows.armed and (number is not None or batch.finished_req_ids):
                    windows.between_steps(number is not None)
                if number is not None:
                    self._now = _Underway(number, thread_time_ns(), monotonic_ns())
                    if batch.total_num_scheduled_tokens > len(batch.num_scheduled_tokens):
                        memory.prefilled = True
            except Exception as error:
                self.fail(error)
            result = original(batch, *args, **kwargs)
            if (now := self._now) and not now.launched_ns:
                self._end_forward(now)
            return result

        return execute_model

    def _wrap_pre_forward(self, original: Hook) -> Hook:
        def pre_forward(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if self._now:
                self._begin_forward(self._now)
            return result

        return pre_forward

    def _wrap_graph(self, original: Hook, graph: Graph) -> Hook:
        def run_graph(*args: Any, **kwargs: Any) -> Any:
            if self._now:
                self._now.graph = graph
            return original(*args, **kwargs)

        return run_graph

    def _wrap_model_forward(self, original: Hook) -> Hook:
        context = sys.modules["vllm.forward_context"].get_forward_context

        def model_forward(*args: Any, **kwargs: Any) -> Any:
            if not (step := self._now):
                return original(*args, **kwargs)
            try:
                step.graph = _GRAPHS.get(context().cudagraph_runtime_mode.name, Graph.EAGER)
            except Exception as error:
                self.fail(error)
            self._begin_forward(step)
            result = original(*args, **kwargs)
            self._end_forward(step)
            return result

        return model_forward

    def _wrap_sample(self, original: Hook) -> Hook:
        def sample_tokens(*args: Any, **kwargs: Any) -> Any:
            sample_ns = monotonic_ns()
            result = original(*args, **kwargs)
            if step := self._now:
                self._record(step, 2)
                self._finish(step, sample_ns, monotonic_ns())
            return result

        return sample_tokens

    def _begin_forward(self, step: _Underway) -> None:
        step.forward_ns = monotonic_ns()
        self._record(step, 0)

    def _end_forward(self, step: _Underway) -> None:
        if step.forward_ns:
            step.launched_ns = monotonic_ns()
            self._record(step, 1)
        else:
            self._now = None

    def _finish(self, step: _Underway, sample_ns: int, end_ns: int) -> None:
        self._now = None
        step.sample_ns, step.end_ns = sample_ns, end_ns
        step.run_ns = thread_time_ns() - step.run_ns
        self.buffer.append(step)

    def _record(self, step: _Underway, index: int) -> None:
        if clock := self._clock:
            try:
                events = step.events = step.events or clock.take()
                if status := clock.record(events[index], clock.stream):
                    raise CudaError(f"cuEventRecord failed with status {status}")
                step.recorded = index + 1
            except Exception as error:
                self.fail(error)
