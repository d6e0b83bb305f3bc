"""The probe's sampler of stacks, py-spy's output, and whose code a stack is."""

import json
import subprocess
import sys
import time
from collections import Counter

import pytest

from stallscope.engines.stages import Stage, owner_of
from stallscope.observe.deep.sampled_stacks import rows_of
from stallscope.probe.stacks import Stacks
from stallscope.run.probe_tables import StackFrame, StackSample
from stallscope.run.spool import ProbeCommand


def spin():
    until = time.perf_counter() + 0.002
    while time.perf_counter() < until:
        pass


def test_python_between_two_releases_of_the_gil_is_seen():
    """With the usual switch interval, every sample would land in the sleep."""
    stacks, usual_s, rows = Stacks(), sys.getswitchinterval(), []
    stacks.apply_order(ProbeCommand(stacks_s=60))
    while len(rows) < 150:
        spin()
        time.sleep(0.0001)
        rows += stacks.drain()
    stacks.apply_order(ProbeCommand())
    names = {row.frame: row.function for row in rows if isinstance(row, StackFrame)}
    seen = Counter(names[r.frame] for r in rows if isinstance(r, StackSample) and not r.in_pool)
    assert seen["spin"] >= 0.2 * seen.total()
    assert sys.getswitchinterval() == pytest.approx(usual_s, rel=0.01)


def test_it_ends_by_itself_if_the_recorder_is_gone():
    stacks, usual_s = Stacks(), sys.getswitchinterval()
    stacks.apply_order(ProbeCommand(stacks_s=0.05))
    stacks._sampler.join(30)
    assert not stacks._sampler.is_alive()
    assert sys.getswitchinterval() == pytest.approx(usual_s, rel=0.01)


COLLECTING = """
import gc, random, threading, time
from stallscope.probe import stacks
from stallscope.run.spool import ProbeCommand

def descend(depth):
    return descend(depth - 1) if depth else [[]]

stacks._MEAN_INTERVAL_S = 0.0002
gc.set_threshold(3)
main = threading.get_ident()
gc.callbacks.append(lambda *_: threading.get_ident() == main or time.sleep(0))
sampler, rows = stacks.Stacks(), 0
sampler.apply_order(ProbeCommand(stacks_s=300))
while rows < 1500 and sampler._sampler.is_alive():
    descend(random.randrange(200))
    rows += len(list(sampler.drain()))
sampler.detach()
print(rows >= 1500, gc.get_threshold()[0])
"""


def test_a_collection_that_lets_the_engine_run_does_not_crash_it():
    done = subprocess.run([sys.executable, "-c", COLLECTING], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True 3\n", "")


STEP = "vllm.v1.engine.core:EngineCore.step"


@pytest.mark.parametrize(
    ("frames", "stage", "function"),
    [
        (f"re:search mine.rules:scan mine:Filter.apply {STEP}", Stage.FOREIGN, "mine.rules.scan"),
        (f"jsonschema:validate mine:check {STEP}", Stage.FOREIGN, "mine.check"),
        (f"vllm.tokenizers.hf:decode mine:check {STEP}", Stage.FOREIGN, "mine.check"),
        (f"vllm.model_executor.layers.linear:apply mine:wrapper {STEP}", Stage.MATMUL, "apply"),
        (f"logging:emit vllm.v1.core.sched.scheduler:schedule {STEP}", Stage.DEBUGGING, "schedule"),
        (f"redis:get vllm.distributed.kv_transfer.a:load {STEP}", Stage.KV_TRANSFER, "load"),
        (f"threading:Condition.wait queue:Queue.get {STEP}", Stage.WAITING, "step"),
        ("asyncio.runners:run my_launcher:main", Stage.WAITING, "run"),
    ],
)
def test_whose_code_it_is(frames, stage, function):
    owner = owner_of([StackFrame(1, 0, 0, *frame.split(":")) for frame in frames.split()])
    assert owner.stage is stage and owner.function.endswith(function)


def test_py_spys_frames_keep_no_directory():
    def event(ph, ts, name, file, tid=1):
        return {"name": name, "ph": ph, "ts": ts, "tid": tid, "args": {"filename": file}}

    core, own = "/home/me/v/lib/python3.11/site-packages/vllm/v1/core.py", "/home/me/filter.py"
    events = [
        event("B", 0, "_bootstrap", "/usr/lib/python3.11/threading.py", tid=2),
        *(event("B", 0, "step", core), event("B", 10, "scan", own)),
        *(event("E", 40, "scan", own), event("E", 50, "step", core)),
    ]
    rows = list(rows_of(7, 0, json.dumps(events).encode()))
    assert [r.module for r in rows if isinstance(r, StackFrame)] == ["vllm.v1.core", "filter"]
    samples = [(r.frame, r.time_ns - r.since_ns) for r in rows if isinstance(r, StackSample)]
    assert samples == [(0, 10_000), (1, 30_000), (0, 10_000)]
