"""Gives each kind of SGLang process its parts of the probe."""

import asyncio
import functools
import sys
from typing import Any

from stallscope.probe.entries import Entry, enter_at
from stallscope.probe.flusher import flusher
from stallscope.probe.loop import LoopLag, no_loop
from stallscope.probe.part import Absent, Membership
from stallscope.probe.pauses import TorchCompiles, TritonCompiles
from stallscope.probe.sglang.frontend import Handovers
from stallscope.probe.sglang.scheduler import Steps
from stallscope.probe.sglang.worker import Executions

_MANAGERS = "sglang.srt.managers"


@functools.cache
def install() -> None:
    """Runs in every process of SGLang. None is made to import the modules of another."""
    front_end = f"{_MANAGERS}.tokenizer_manager:TokenizerManager.auto_create_handle_loop"
    entries = [
        Entry(Steps.name, f"{_MANAGERS}.scheduler:Scheduler.run_event_loop", _probe_scheduler),
        Entry(LoopLag.name, front_end, _probe_front_end),
    ]
    enter_at(entries, importing=False)


def _probe_scheduler(scheduler: Any) -> None:
    """Every rank has a scheduler. Those of one engine choose the same batches, so one tells."""
    context = sys.modules["sglang.srt.runtime_context"]
    place, add = context.get_parallel(), flusher().add
    if scheduler.disaggregation_mode.name != "NULL":
        add(Absent(Steps.name, "a server that only prefills or only decodes is not recorded"))
        return
    add(Membership(lambda: place.dp_rank or 0))
    if not (place.pp_rank or place.attn_tp_rank or place.attn_cp_rank):
        add(Steps(scheduler, context))
    add(Executions(scheduler, place.pp_rank * place.tp_size + place.tp_rank))
    add(TritonCompiles())
    add(TorchCompiles())
    if getattr(scheduler, "rust_server", None):
        add(no_loop())


def _probe_front_end(manager: Any) -> None:
    flusher().add(LoopLag(asyncio.get_running_loop()))
    flusher().add(Handovers(manager))
