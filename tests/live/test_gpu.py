"""The probe's CUDA code against a real GPU. It needs PyTorch, and no vLLM."""

import ctypes
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib import import_module

import pytest

from stallscope.observe.host import HostSampler
from stallscope.observe.tree import ProcessTree
from stallscope.probe.cuda_events import DeviceClock
from stallscope.probe.cupti import find_library
from stallscope.probe.kernel_windows import KernelWindows
from stallscope.run.probe_tables import Kernel
from stallscope.run.spool import ProbeCommand
from stallscope.run.tables import GpuProcess

pytestmark = pytest.mark.needs("gpu")


@pytest.fixture
def torch():
    return import_module("torch")


@pytest.fixture
def multiply(torch):
    matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)

    def work(times=20):
        for _ in range(times):
            product = matrix @ matrix
        return product[0, 0]

    work().item()
    return work


def test_events_fall_between_the_launch_and_the_result(torch, multiply):
    clock = DeviceClock(torch.cuda.current_stream().cuda_stream)
    events, before_ns = clock.take(), time.monotonic_ns()
    for event in events:
        assert clock.record(event, clock.stream) == 0
        result = multiply()
    result.item()
    after_ns = time.monotonic_ns()
    with ThreadPoolExecutor(1) as other_thread:
        errors_ns = [other_thread.submit(clock.anchor).result() for _ in range(5)]
        times_ns = other_thread.submit(clock.times_ns, events).result()
    assert before_ns - errors_ns[-1] < times_ns[0] < times_ns[1] < times_ns[2] < after_ns


def test_a_window_holds_the_kernels_and_copies_of_its_steps(multiply):
    part, before_ns = KernelWindows(threading.Lock()), time.monotonic_ns()
    part.apply_order(ProbeCommand(kernels="now"))
    part.between_steps(has_work=True)
    multiply(5).item()
    part.between_steps(has_work=False)
    rows = [row for row in part.drain() if isinstance(row, Kernel)]
    assert not part.notices
    assert sum(row.copied_bytes < 0 for row in rows) >= 5
    assert [row.copied_bytes for row in rows if row.name == "Memcpy DtoH"] == [2]
    assert all(before_ns < row.start_ns <= row.end_ns < time.monotonic_ns() for row in rows)


def test_windows_leave_no_cupti_attached_beside_graphs_and_other_threads(torch):
    values, graph, event = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Event()
    with torch.cuda.graph(graph):
        for _ in range(100):
            values.mul_(1.0)
    part, done = KernelWindows(threading.Lock()), threading.Event()
    event.record()

    def poll():
        while not done.wait(1e-4):
            event.query()
            event.synchronize()

    with ThreadPoolExecutor(2) as pool, ExitStack() as stack:
        stack.callback(done.set)
        polling = [pool.submit(poll) for _ in range(2)]
        for _ in range(8):
            part.apply_order(ProbeCommand(kernels="now"))
            part.between_steps(has_work=True)
            graph.replay()
            part.between_steps(has_work=False)
            graph.replay()
            assert sum(isinstance(row, Kernel) for row in part.drain()) == 100
    assert not part.notices and [one.result() for one in polling] == [None, None]
    # It would refuse a second subscriber.
    library, subscriber = ctypes.CDLL(find_library()), ctypes.c_void_p()
    ignore = ctypes.CFUNCTYPE(None)(lambda: None)
    assert library.cuptiSubscribe(ctypes.byref(subscriber), ignore, None) == 0
    library.cuptiUnsubscribe(subscriber)


def test_nvml_lists_this_process(multiply):
    rows, sampler = [], HostSampler(ProcessTree(os.getpid(), {}))
    sampler.start(rows.append)
    multiply(5000).item()
    sampler.stop()
    assert any(isinstance(row, GpuProcess) and row.memory_bytes > 0 for row in rows)
