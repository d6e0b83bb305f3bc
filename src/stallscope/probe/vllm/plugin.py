"""Attaches the right collectors to each kind of vLLM process."""

import asyncio
import functools
import os
from typing import Any

from stallscope.probe.collector import DataParallelRank
from stallscope.probe.entry_hooks import EntryHook, install_entry_hooks
from stallscope.probe.flusher import flusher
from stallscope.probe.loop_lag import LoopLag, unavailable_loop_lag
from stallscope.probe.stacks import sample_this_thread
from stallscope.probe.vllm import variants
from stallscope.probe.vllm.memory import MemoryUse
from stallscope.probe.vllm.scheduler import Steps
from stallscope.probe.vllm.worker import Executions, probe_worker


@functools.cache
def install() -> None:
    """Runs in every process of vLLM."""
    core, worker = "vllm.v1.engine.core", "vllm.v1.worker.worker_base"
    install_entry_hooks(
        [
            EntryHook(Steps.name, f"{core}:EngineCoreProc.run_busy_loop", _probe_engine),
            EntryHook(Steps.name, f"{core}:DPEngineCoreProc.run_busy_loop", _probe_engine),
            EntryHook(Executions.name, f"{worker}:WorkerWrapperBase.init_device", _probe_start_up),
            EntryHook(
                LoopLag.name, "vllm.v1.engine.async_llm:AsyncLLM._run_output_handler", _probe_loop
            ),
        ]
    )


def _probe_engine(core: Any) -> None:
    flusher().add(Steps(core))
    sample_this_thread()
    flusher().add(DataParallelRank(lambda: core.engine_index))
    if os.environ.get(variants.RUST_FRONT_END) == "1":
        flusher().add(unavailable_loop_lag())


def _probe_loop(_: object) -> None:
    flusher().add(LoopLag(asyncio.get_running_loop()))
    sample_this_thread()


def _probe_start_up(wrapper: Any) -> None:
    """Steps are hooked only after the warm-up, which runs steps and compiles on purpose."""
    worker = wrapper.worker
    warm_up = worker.compile_or_warm_up_model
    memory = MemoryUse(worker)

    def warm_up_and_probe(*args: Any, **kwargs: Any) -> Any:
        result = warm_up(*args, **kwargs)
        worker.compile_or_warm_up_model = warm_up
        probe_worker(worker, memory)
        sample_this_thread()
        return result

    worker.compile_or_warm_up_model = warm_up_and_probe
    flusher().add(memory)
    # `data_parallel_rank` is 0 in every engine of a dense model.
    flusher().add(DataParallelRank(lambda: worker.vllm_config.parallel_config.data_parallel_index))
