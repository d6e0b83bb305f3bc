"""Attaches the right collectors to each kind of SGLang process."""

import asyncio
import functools
import sys
from typing import Any

from stallscope.probe.collector import DataParallelRank, Unavailable
from stallscope.probe.entry_hooks import EntryHook, install_entry_hooks
from stallscope.probe.flusher import flusher
from stallscope.probe.loop_lag import LoopLag, unavailable_loop_lag
from stallscope.probe.pauses import TorchCompiles, TritonCompiles
from stallscope.probe.sglang.frontend import Handovers
from stallscope.probe.sglang.scheduler import Steps
from stallscope.probe.sglang.worker import Executions
from stallscope.probe.stacks import sample_this_thread

_MANAGERS = "sglang.srt.managers"


@functools.cache
def install() -> None:
    """Runs in every process of SGLang. None is made to import the modules of another."""
    front_end = f"{_MANAGERS}.tokenizer_manager:TokenizerManager.auto_create_handle_loop"
    entries = [
        EntryHook(Steps.name, f"{_MANAGERS}.scheduler:Scheduler.run_event_loop", _probe_scheduler),
        EntryHook(LoopLag.name, front_end, _probe_front_end),
    ]
    install_entry_hooks(entries, importing=False)


def _probe_scheduler(scheduler: Any) -> None:
    """Every rank has a scheduler. An engine's ranks build the same batches, so one records them."""
    context = sys.modules["sglang.srt.runtime_context"]
    parallel, add = context.get_parallel(), flusher().add
    if scheduler.disaggregation_mode.name != "NULL":
        add(Unavailable(Steps.name, "a server that only prefills or only decodes is not recorded"))
        return
    add(DataParallelRank(lambda: parallel.dp_rank or 0))
    if not (parallel.pp_rank or parallel.attn_tp_rank or parallel.attn_cp_rank):
        add(Steps(scheduler, context))
    add(Executions(scheduler, parallel.pp_rank * parallel.tp_size + parallel.tp_rank))
    add(TritonCompiles())
    add(TorchCompiles())
    sample_this_thread()
    if getattr(scheduler, "rust_server", None):
        add(unavailable_loop_lag())


def _probe_front_end(manager: Any) -> None:
    flusher().add(LoopLag(asyncio.get_running_loop()))
    flusher().add(Handovers(manager))
    sample_this_thread()
