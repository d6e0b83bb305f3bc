"""Hooks around SGLang's worker and model runner. The CUDA events have not been run in it."""

import sys
from time import monotonic_ns, thread_time_ns
from typing import Any

from stallscope.probe.collector import Hook
from stallscope.probe.cuda_events import DeviceClock
from stallscope.probe.device_timer import DeviceTimer, StepTimes
from stallscope.probe.executions import ExecutedSteps
from stallscope.run.probe_tables import Graph


class Executions(ExecutedSteps):
    """Whether a step had a graph is known only afterwards, so every step gets its events."""

    def __init__(self, scheduler: Any, rank: int) -> None:
        super().__init__()
        self._scheduler, self._rank = scheduler, rank
        self._on_gpu = False

    def attach(self) -> None:
        scheduler, self._current = self._scheduler, None
        self._on_gpu = scheduler.device != "cpu"
        if self._on_gpu and not sys.modules["torch"].version.cuda:
            # The host's spans alone would attribute a step's time to the step after it.
            raise OSError("only an NVIDIA GPU can be timed")
        worker = scheduler.model_worker
        if worker is scheduler.tp_worker:
            self.hook(worker.model_runner, "forward", self._wrap_forward)
        else:
            # With speculative decoding, drafting and verification count as the forward pass.
            self.hook(worker, "forward_batch_generation", self._wrap_forward)
        self.hook(worker, "forward_batch_generation", self._wrap_sampled)
        self.hook(scheduler, "run_batch", self._wrap_run)

    def _wrap_run(self, original: Hook) -> Hook:
        scheduler = self._scheduler

        def run_batch(*args: Any, **kwargs: Any) -> Any:
            try:
                decodes = args[0].forward_mode.is_decode()
                step = StepTimes(scheduler.forward_ct + 1, monotonic_ns(), thread_time_ns())
            except Exception as error:
                self.fail(error)
                return original(*args, **kwargs)
            self._current = step
            result = original(*args, **kwargs)
            self._current = None
            if not step.launched_ns:
                self._steps_without_forward += 1
                return result
            if getattr(result, "can_run_cuda_graph", False):
                step.graph = (Graph.FULL if decodes else Graph.PIECEWISE).value
            step.end_ns, step.cpu_end_ns = step.end_ns or step.launched_ns, thread_time_ns()
            self.buffer.append(step)
            return result

        return run_batch

    def _wrap_forward(self, original: Hook) -> Hook:
        def forward(*args: Any, **kwargs: Any) -> Any:
            if not (step := self._current) or step.forward_ns:
                return original(*args, **kwargs)
            if self._on_gpu and not self._timer:
                # Only here is the model's stream the current one, whichever loop runs.
                with self.guarded():
                    stream = sys.modules["torch"].cuda.current_stream().cuda_stream
                    self._timer = DeviceTimer(DeviceClock(stream))
            self._begin_forward(step, Graph.EAGER.value)
            result = original(*args, **kwargs)
            step.launched_ns = step.sample_ns = monotonic_ns()
            if step.events:
                self._record(step)
            return result

        return forward

    def _wrap_sampled(self, original: Hook) -> Hook:
        def forward_batch_generation(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if (step := self._current) and step.launched_ns and not step.end_ns:
                step.end_ns = monotonic_ns()
                if step.events:
                    self._record(step)
            return result

        return forward_batch_generation
