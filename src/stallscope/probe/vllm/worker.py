"""Hooks around a vLLM worker and its model runner."""

import sys
from time import monotonic_ns, thread_time_ns
from typing import Any

from stallscope.probe.collector import Hook
from stallscope.probe.cpu_times import SHORT_PAUSE_NS
from stallscope.probe.cuda_events import DeviceClock
from stallscope.probe.device_timer import DeviceTimer, StepTimes
from stallscope.probe.executions import ExecutedSteps
from stallscope.probe.flusher import flusher
from stallscope.probe.kernel_windows import KernelWindows
from stallscope.probe.pauses import TorchCompiles, TritonCompiles
from stallscope.probe.vllm import variants
from stallscope.probe.vllm.memory import MemoryUse
from stallscope.probe.vllm.scheduler import STEP_ATTRIBUTE
from stallscope.run.probe_tables import Graph

_FULL = Graph.FULL.value
_GRAPHS = {"FULL": _FULL, "PIECEWISE": Graph.PIECEWISE.value}


def probe_worker(worker: Any, memory: MemoryUse) -> None:
    for collector in (Executions(worker, memory), TritonCompiles(), TorchCompiles()):
        flusher().add(collector)


class Executions(ExecutedSteps):
    def __init__(self, worker: Any, memory: MemoryUse) -> None:
        super().__init__()
        self._worker, self._memory = worker, memory
        self._windows: KernelWindows | None = None
        self._last_end_ns = 0

    def attach(self) -> None:
        worker, runner = self._worker, self._worker.model_runner
        if worker.device.type == "cuda" and not self._timer:
            clock = DeviceClock(sys.modules["torch"].cuda.current_stream().cuda_stream)
            self._timer, self._windows = DeviceTimer(clock), KernelWindows(clock.lock)
            flusher().add(self._windows)
        self._rank, self._current, self._last_end_ns = worker.rank, None, 0
        if hasattr(runner, variants.MODEL_FORWARD):
            self.hook(runner, variants.MODEL_FORWARD, self._wrap_model_forward)
        else:
            module = sys.modules[type(runner).execute_model.__module__]
            self.hook(module, "set_forward_context", self._wrap_set_context)
            # A full graph is replayed without a forward context.
            if graphs := getattr(runner, variants.GRAPH_MANAGER, None):
                self.hook(graphs, "run_fullgraph", self._wrap_full_graph)
        self.hook(worker, "sample_tokens", self._wrap_sample)
        self.hook(worker, "execute_model", self._wrap_execute)

    # The wrappers run in every step, with cold caches. Each call in them costs microseconds.

    def _wrap_execute(self, original: Hook) -> Hook:
        windows = self._windows

        def execute_model(*args: Any, **kwargs: Any) -> Any:
            try:
                batch = args[0]
                if unsampled := self._current:
                    # A rank that does not sample, or a model that pools.
                    unsampled.sample_ns = unsampled.end_ns = unsampled.launched_ns
                    unsampled.cpu_end_ns = thread_time_ns()
                    self.buffer.append(unsampled)
                number = getattr(batch, STEP_ATTRIBUTE, None)
                # An empty step in which nothing ended only waits for the one before it.
                if windows and windows.armed and (number is not None or batch.finished_req_ids):
                    windows.between_steps(number is not None)
                if batch.total_num_scheduled_tokens > len(batch.num_scheduled_tokens):
                    self._memory.prefilled = True
            except Exception as error:
                self.fail(error)
                number = None
            if number is None:
                self._current = None
                return original(*args, **kwargs)
            self._current = step = StepTimes(number, start_ns := monotonic_ns())
            if start_ns - self._last_end_ns > SHORT_PAUSE_NS:
                step.cpu_start_ns = thread_time_ns()
            result = original(*args, **kwargs)
            if not step.forward_ns:
                self._current = None
                self._steps_without_forward += 1
            elif not step.launched_ns:
                step.launched_ns = monotonic_ns()
                if step.events:
                    self._record(step)
            return result

        return execute_model

    def _wrap_full_graph(self, original: Hook) -> Hook:
        timer = self._timer

        def run_fullgraph(*args: Any, **kwargs: Any) -> Any:
            if (step := self._current) and timer and timer.skips:
                timer.skips -= 1
                step.graph, step.forward_ns = _FULL, monotonic_ns()
            elif step:
                self._begin_forward(step, _FULL)
            return original(*args, **kwargs)

        return run_fullgraph

    def _wrap_set_context(self, original: Hook) -> Hook:
        def set_forward_context(*args: Any, **kwargs: Any) -> Any:
            if (step := self._current) and not step.forward_ns:
                self._begin_forward(step, _graph(kwargs.get("cudagraph_runtime_mode")))
            return original(*args, **kwargs)

        return set_forward_context

    def _wrap_model_forward(self, original: Hook) -> Hook:
        context = sys.modules["vllm.forward_context"].get_forward_context

        def model_forward(*args: Any, **kwargs: Any) -> Any:
            if not (step := self._current) or step.forward_ns:
                return original(*args, **kwargs)
            try:
                self._begin_forward(step, _graph(context().cudagraph_runtime_mode))
            except Exception as error:
                self.fail(error)
            result = original(*args, **kwargs)
            step.launched_ns = monotonic_ns()
            if step.events:
                self._record(step)
            return result

        return model_forward

    def _wrap_sample(self, original: Hook) -> Hook:
        note, cpu_times, on_gpu = self.buffer.append, self._cpu_times, bool(self._timer)

        def sample_tokens(*args: Any, **kwargs: Any) -> Any:
            sample_ns = monotonic_ns()
            result = original(*args, **kwargs)
            if step := self._current:
                self._current = None
                step.sample_ns = sample_ns
                step.end_ns = end_ns = monotonic_ns()
                if step.events:
                    self._record(step)
                if step.events or not on_gpu or end_ns - self._last_end_ns > cpu_times.quick_ns:
                    step.cpu_end_ns = thread_time_ns()
                self._last_end_ns = end_ns
                note(step)
            return result

        return sample_tokens


def _graph(mode: object) -> str:
    return _GRAPHS.get(getattr(mode, "name", ""), Graph.EAGER.value)
