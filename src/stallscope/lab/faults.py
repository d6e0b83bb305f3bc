"""Faults for the lab's own servers. Each lasts for a `with` block and is undone after it."""

import asyncio
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

from stallscope.engines.address import parse_address
from stallscope.engines.discovery import discover
from stallscope.errors import InputError, ServerError
from stallscope.lab import cgroups
from stallscope.lab.cgroups import Switch
from stallscope.lab.processes import child
from stallscope.lab.servers import LabServer
from stallscope.lab.sglang_faults import CALL
from stallscope.lab.timing import Timing, switched
from stallscope.load.background import Background
from stallscope.load.options import Load
from stallscope.load.plan import plan_load
from stallscope.load.traffic.conversation import Conversation
from stallscope.load.traffic.schedule import stage_schedule
from stallscope.load.wire.client import Client
from stallscope.load.wire.pool import Pool

VLLM_FAULT_FLAGS = (
    *("--worker-extension-cls", "stallscope.lab.vllm_faults.WorkerFaults"),
    *("--middleware", "stallscope.lab.vllm_faults.BlockingMiddleware"),
)

HEAVY_SAMPLING = {"n": 8, "logprobs": 20, "temperature": 1.0}

SPINNING = "while True: pass"
COPYING = "block = bytearray(2**25)\nwhile True: bytes(block)"
CALLING = "import os\nwhile True: os.urandom(4096)"
_MULTIPLY = """
import os, signal, torch
matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
(matrix @ matrix).sum().item()
os.kill(os.getpid(), signal.SIGSTOP)
while True:
    for _ in range(50):
        matrix @ matrix
    torch.cuda.synchronize()
"""


@contextmanager
def busy_loops(cpu: int, count: int = 1, program: str = SPINNING) -> Iterator[list[int]]:
    """Yields their process ids."""
    with ExitStack() as stack:
        command = [sys.executable, "-S", "-c", program]
        yield [stack.enter_context(child(command, cpus={cpu})).pid for _ in range(count)]


def stopper(pids: Sequence[int]) -> Switch:
    def switch(stopped: bool) -> None:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP if stopped else signal.SIGCONT)

    return switch


@contextmanager
def other_client(
    server: LabServer,
    *,
    input_tokens: int,
    output_tokens: int = 1,
    streams: int = 1,
    pause_s: float = 0.0,
    sampling: dict[str, float] | None = None,
) -> Iterator[None]:
    """Someone else's traffic: each stream pauses, sends a new prompt, and waits for the answer."""
    address = parse_address(server.url)
    load = Load(
        endpoint="completions",
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        extra_body=sampling,
    )
    found = discover(address, None, load.timeout)
    plan = plan_load(load, default_warmup=0).for_server(found.model, found.ignored_fields())
    client = Client(address, Pool(address, keep_alive=False), load.timeout, emit=lambda row: None)
    waiting = stage_schedule(plan, plan.workload.stages[0])

    async def stream() -> None:
        for order in waiting:
            await asyncio.sleep(pause_s)
            post = Conversation(plan, found.engine, order, "other").next_post()
            if (await client.send(order.ordinal, post)).failure:
                await asyncio.sleep(0.1)

    async def all_streams() -> None:
        await asyncio.gather(*(stream() for _ in range(streams)))

    with Background(all_streams):
        yield


@contextmanager
def gpu_neighbour() -> Iterator[int]:
    """The id of a stopped process, which multiplies matrices on the GPU after SIGCONT."""
    with child([sys.executable, "-c", _MULTIPLY]) as process:
        # It stops itself once it has a CUDA context.
        if not os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]):
            raise InputError("a neighbour on the GPU needs PyTorch with CUDA")
        yield process.pid


@contextmanager
def worker_fault(server: LabServer, name: str, *arguments: object) -> Iterator[None]:
    """One of `vllm_faults.WorkerFaults`, in a probed server. vLLM needs `VLLM_FAULT_FLAGS`."""
    call_worker(server, name, *arguments)
    try:
        yield
    finally:
        call_worker(server, "end_fault")


def call_worker(server: LabServer, method: str, *arguments: object) -> bytes:
    address = parse_address(server.url)
    with closing(HTTPConnection(address.host, address.port, timeout=60)) as connection:
        words = list(map(str, arguments))
        path, body = "/collective_rpc", dict[str, object](method=method, args=words)
        if server.calls_by_request:
            call, one_token = CALL + json.dumps([method, *words]), {"max_new_tokens": 1}
            path, body = "/generate", {"rid": call, "text": "Hi", "sampling_params": one_token}
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        if (response := connection.getresponse()).status != 200:
            raise ServerError(f"the worker's {method} failed with HTTP {response.status}")
        return response.read()


@contextmanager
def cpu_quota(server: LabServer, cpus: float, *, on_parent: bool = False) -> Iterator[None]:
    with cgroups.quota(server.pid, cpus, on_parent=on_parent) as switch, switched(switch, Timing()):
        yield
