"""Waits for each kind of vLLM process to show itself, and gives it its parts of the probe."""

import asyncio
import functools
import importlib
from collections.abc import Callable
from typing import Any

from stallscope.probe.courier import courier
from stallscope.probe.loop import LoopLag
from stallscope.probe.part import Hook, Part
from stallscope.probe.vllm.memory import MemoryUse
from stallscope.probe.vllm.scheduler import Steps
from stallscope.probe.vllm.worker import probe_worker

_entries: list[Part] = []


@functools.cache
def install() -> None:
    """vLLM calls this in every process, and a forked one inherits the hooks."""
    core, worker = "vllm.v1.engine.core", "vllm.v1.worker.worker_base"
    _before("engine steps", core, "EngineCoreProc.run_busy_loop", _probe_engine)
    _before("engine steps", core, "DPEngineCoreProc.run_busy_loop", _probe_engine)
    _before("device times", worker, "WorkerWrapperBase.init_device", _probe_start_up)
    _before(
        "event loop lag", "vllm.v1.engine.async_llm", "AsyncLLM._run_output_handler", _probe_loop
    )


def _before(name: str, module: str, method: str, probe: Callable[[Any], None]) -> None:
    """Runs `probe` on the object whose method is about to be called, once in a process."""
    entry = Part()
    entry.name = name
    _entries.append(entry)

    def wrap(original: Hook) -> Hook:
        @functools.wraps(original)
        def entered(owner: object, *args: Any, **kwargs: Any) -> Any:
            entry.detach()
            with entry.guarded():
                # So that a recorder hears of the hooks that this vLLM lacks.
                while _entries:
                    courier().add(_entries.pop())
                probe(owner)
            return original(owner, *args, **kwargs)

        return entered

    class_name, _, method_name = method.partition(".")
    with entry.guarded():
        entry.hook(getattr(importlib.import_module(module), class_name), method_name, wrap)


def _probe_engine(core: Any) -> None:
    courier().add(Steps(core))


def _probe_loop(_: object) -> None:
    courier().add(LoopLag(asyncio.get_running_loop()))


def _probe_start_up(wrapper: Any) -> None:
    """Steps are hooked only after the warm-up, which runs steps and compiles on purpose."""
    worker = wrapper.worker
    warm_up = worker.compile_or_warm_up_model
    memory = MemoryUse(worker)

    def warm_up_and_probe(*args: Any, **kwargs: Any) -> Any:
        result = warm_up(*args, **kwargs)
        worker.compile_or_warm_up_model = warm_up
        probe_worker(worker, memory)
        return result

    worker.compile_or_warm_up_model = warm_up_and_probe
    courier().add(memory)
