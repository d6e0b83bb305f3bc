"""`--deep` against real processes and the real kernel. The CUDA library is a stand-in."""

import os
import sys
import time
from collections import Counter

import pytest

from needs import require
from stallscope.lab.faults import busy_loops
from stallscope.lab.processes import child, spare_cpu
from stallscope.observe.deep import perf
from stallscope.observe.deep.calls import CudaCalls
from stallscope.observe.deep.stacks import Stacks, StallDetector
from stallscope.observe.deep.switches import Switches
from stallscope.run.deep_tables import CudaCall, OffCpu
from stallscope.run.tables import Request
from support import build_library, wait_until

ENGINE = """
import ctypes, sys
cuda = ctypes.CDLL(sys.argv[1])
def serve_forever():
    while True:
        cuda.cudaLaunchKernel(3000)
        cuda.cudaStreamSynchronize(ctypes.c_long(20_000_000))
serve_forever()
"""


@pytest.fixture
def engine(tmp_path):
    library = build_library("cudart.c", tmp_path / "libcudart.so.13")
    with child([sys.executable, "-c", ENGINE, str(library)], cpus={spare_cpu()}) as process:
        wait_until(lambda: "libcudart" in (tmp_path / f"/proc/{process.pid}/maps").read_text())
        yield process


def watch(poller, enough):
    require("tracing")
    rows = []
    poller.start(rows.append)
    try:
        assert not poller.missing
        wait_until(lambda: enough(rows))
    finally:
        poller.stop()
    return rows


def test_each_outermost_call_is_timed_and_the_engine_lives_on(engine):
    calls = watch(CudaCalls([engine.pid]), lambda rows: len(rows) > 8)
    assert all(isinstance(call, CudaCall) for call in calls)
    names = Counter(call.name for call in calls[2:])
    assert names.keys() == {"cudaLaunchKernel", "cudaStreamSynchronize"}
    assert min(c.end_ns - c.start_ns for c in calls if c.kind == "launch") >= 3_000_000
    time.sleep(0.1)
    assert engine.poll() is None


def test_switches_say_who_took_the_cpu_and_which_call_blocked(engine):
    def seen(rows):
        took = any(row.preempted and row.next_name.startswith("python") for row in rows)
        return took and any("nanosleep" in row.blocked_in for row in rows)

    with busy_loops(spare_cpu()):
        rows = watch(Switches([engine.pid]), seen)
    assert all(isinstance(row, OffCpu) and row.start_ns < row.end_ns for row in rows)
    assert not any(row.preempted and row.blocked_in for row in rows)


def test_stacks_are_taken_only_while_a_request_gets_no_token(engine):
    stall_detector = StallDetector(lambda row: None)
    assert not stall_detector.stalled_ns()
    stall_detector.emit(Request(0, 0, "load", 0, 0))
    stacks = watch(
        Stacks([engine.pid], stall_detector), lambda rows: any(row.frames for row in rows)
    )
    assert any(stack.frames.startswith("serve_forever (<string>") for stack in stacks)
    assert {stack.library for stack in stacks} <= {"libcudart.so.13", "kernel", ""}


@pytest.mark.parametrize("source", [CudaCalls, Switches])
def test_without_the_rights_a_source_is_not_seen(engine, monkeypatch, source):
    def refuse(*_):
        raise PermissionError(13, os.strerror(13))

    monkeypatch.setattr(perf, "_open", refuse)
    poller = source([engine.pid])
    poller.start(print)
    poller.stop()
    (spot,) = poller.missing
    assert spot.unlock.startswith(("run as root", "use "))
