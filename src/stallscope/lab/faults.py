"""Faults for the lab's own servers. Each lasts for a `with` block and is undone after it."""

import asyncio
import json
import os
import secrets
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import psutil

from stallscope.engines.address import parse_address
from stallscope.engines.discovery import discover
from stallscope.errors import InputError, ServerError
from stallscope.lab.processes import child
from stallscope.lab.servers import LabServer
from stallscope.load.background import Background
from stallscope.load.options import Load
from stallscope.load.plan import plan_load
from stallscope.load.traffic.conversation import Conversation
from stallscope.load.traffic.schedule import orders
from stallscope.load.wire.client import Client
from stallscope.load.wire.pool import Pool
from stallscope.observe import files
from stallscope.observe.hierarchy import Cgroup, Hierarchies

VLLM_FAULT_FLAGS = (
    *("--worker-extension-cls", "stallscope.lab.vllm_faults.WorkerFaults"),
    *("--middleware", "stallscope.lab.vllm_faults.BlockingMiddleware"),
)

_PERIOD_US = 100_000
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
def busy_loops(cpu: int, count: int = 1) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(child([sys.executable, "-S", "-c", "while True: pass"], cpus={cpu}))
        yield


@contextmanager
def pauses(server: LabServer, *, stopped_s: float, running_s: float) -> Iterator[None]:
    async def stop_and_continue() -> None:
        while True:
            await asyncio.sleep(running_s)
            os.kill(server.pid, signal.SIGSTOP)
            try:
                await asyncio.sleep(stopped_s)
            finally:
                os.kill(server.pid, signal.SIGCONT)

    with Background(stop_and_continue):
        yield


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
    plan = plan_load(load, default_warmup=0).for_model(found.model)
    client = Client(address, Pool(address, keep_alive=False), load.timeout, emit=lambda row: None)
    waiting = orders(plan, plan.workload.stages[0])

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
def gpu_neighbour() -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """A second process on the GPU. It multiplies matrices only within the block that is yielded."""
    with child([sys.executable, "-c", _MULTIPLY]) as process:
        # It stops itself once it has a CUDA context.
        if not os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]):
            raise InputError("a neighbour on the GPU needs PyTorch with CUDA")

        @contextmanager
        def working() -> Iterator[None]:
            process.send_signal(signal.SIGCONT)
            try:
                yield
            finally:
                process.send_signal(signal.SIGSTOP)

        yield working


@contextmanager
def worker_fault(server: LabServer, name: str) -> Iterator[None]:
    """One of `vllm_faults.WorkerFaults`, in a probed server that was given `VLLM_FAULT_FLAGS`."""
    call_worker(server, name)
    try:
        yield
    finally:
        call_worker(server, "end_fault")


def call_worker(server: LabServer, method: str) -> bytes:
    address = parse_address(server.url)
    with closing(HTTPConnection(address.host, address.port, timeout=60)) as connection:
        connection.request("POST", "/collective_rpc", json.dumps({"method": method}))
        if (response := connection.getresponse()).status != 200:
            raise ServerError(f"the worker's {method} failed with HTTP {response.status}")
        return response.read()


def can_set_quota() -> bool:
    own = _cpu_cgroup(os.getpid())
    if own is None or not os.access(own.directory, os.W_OK):
        return False
    return own.version == 1 or "cpu" in files.read(f"{own.directory}/cgroup.controllers").split()


@contextmanager
def cpu_quota(server: LabServer, cpus: float, *, on_parent: bool = False) -> Iterator[None]:
    """Moves the server's tree into a new cgroup below its own, with a quota there or one above."""
    home = _cpu_cgroup(server.pid)
    if home is None or not can_set_quota():
        raise InputError("a CPU quota needs root, and a cgroup that may have limited children")
    limited = Path(home.directory, f"stallscope-lab-{secrets.token_hex(3)}")
    quota_us = round(cpus * _PERIOD_US)
    with ExitStack() as stack:
        for directory in (limited, limited / "engine") if on_parent else (limited,):
            directory.mkdir()
            stack.callback(directory.rmdir)
            if home.version == 2:
                # Only a threaded cgroup may take processes below one that has some itself.
                (directory / "cgroup.type").write_text("threaded")
        if home.version == 1:
            (limited / "cpu.cfs_period_us").write_text(str(_PERIOD_US))
            (limited / "cpu.cfs_quota_us").write_text(str(quota_us))
        else:
            delegation = Path(home.directory, "cgroup.subtree_control")
            if "cpu" not in delegation.read_text().split():
                delegation.write_text("+cpu")
                stack.callback(delegation.write_text, "-cpu")
            (limited / "cpu.max").write_text(f"{quota_us} {_PERIOD_US}")
        stack.callback(_move_tree, server.pid, Path(home.directory))
        _move_tree(server.pid, directory)
        yield


def _cpu_cgroup(pid: int) -> Cgroup | None:
    hierarchies = Hierarchies(Path("/proc/self/mountinfo").read_text())
    return next(iter(hierarchies.membership(files.read(f"/proc/{pid}/cgroup")).cpu), None)


def _move_tree(pid: int, cgroup: Path) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(ProcessLookupError):
                (cgroup / "cgroup.procs").write_text(str(process.pid))
