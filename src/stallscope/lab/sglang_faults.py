"""A plugin that brings the faults of `vllm_faults` into the lab's own SGLang servers."""

import importlib
import json
import time
from typing import Any

from stallscope.lab.vllm_faults import BLOCK_HEADER, WorkerFaults

# A request whose id starts so names a fault and its arguments, in JSON.
CALL = "stallscope-lab:"


def register() -> None:
    scheduler = importlib.import_module("sglang.srt.managers.scheduler").Scheduler
    manager = importlib.import_module("sglang.srt.managers.tokenizer_manager").TokenizerManager
    enqueue, generate = scheduler._add_request_to_queue, manager.generate_request
    faults = WorkerFaults()

    def call_and_enqueue(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if request.rid.startswith(CALL):
            method, *arguments = json.loads(request.rid.removeprefix(CALL))
            faults.model_runner = self.tp_worker.model_runner
            getattr(faults, method)(*arguments)
        return enqueue(self, request, *args, **kwargs)

    def block_and_generate(self: Any, given: Any, request: Any = None, **kwargs: Any) -> Any:
        if request is not None and (ms := request.headers.get(BLOCK_HEADER)):
            time.sleep(float(ms) / 1000)
        return generate(self, given, request, **kwargs)

    scheduler._add_request_to_queue, manager.generate_request = call_and_enqueue, block_and_generate
