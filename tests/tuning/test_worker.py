"""Processes that may die: the worker, and the forks that compile."""

import os
import signal
import sys
import tempfile
import time
from contextlib import closing

import msgspec
import psutil
import pytest

from stallscope import InputError
from stallscope.run.tuning import Device, Fault, Shape, Target
from stallscope.tuning.supervisor import Worker, WorkerLost
from stallscope.tuning.worker.compiling import in_forks
from stallscope.tuning.worker.protocol import Describe, Open, Opened

SHAPE = Shape(8, 2, 64, 64, "16-bit")
OPENED = Opened(Target("fused_moe", "GPU", {}, SHAPE), Device("sm90", 1, 1), (), 1)
# The real loop, around a bench that does what the tokens say.
SCRIPT = """
import os, sys, time, json
from stallscope.errors import InputError
from stallscope.tuning.worker import __main__, opening

class Bench:
    def answer(self, request):
        print("the engine logs")
        if request.tokens == 4:
            raise InputError("no way")
        return [os.getpid, os.abort, lambda: time.sleep(60), lambda: 1 / 0][request.tokens]()

opening.open_bench = lambda request: (Bench(), json.loads(sys.argv[1]))
__main__.serve()
"""


@pytest.fixture
def worker():
    command = [sys.executable, "-c", SCRIPT, msgspec.json.encode(OPENED).decode()]
    with (
        tempfile.TemporaryFile() as log,
        closing(Worker(command, os.environ, log, Open("", SHAPE))) as one,
    ):
        assert one.open() == OPENED
        yield one


@pytest.mark.parametrize(
    ("tokens", "patience_s", "fault", "detail"),
    [
        (1, 30, Fault.CRASHED, "ended"),
        (2, 0.2, Fault.HUNG, "no answer"),
        (3, 30, Fault.CRASHED, "ZeroDiv"),
    ],
)
def test_a_worker_that_dies_or_hangs_is_replaced(worker, tokens, patience_s, fault, detail):
    first = worker.ask(Describe(0), int, 30)
    with pytest.raises(WorkerLost, match=detail) as lost:
        worker.ask(Describe(tokens), int, patience_s)
    assert lost.value.fault is fault and not psutil.pid_exists(first)
    assert worker.ask(Describe(0), int, 30) != first


def test_a_refusal_ends_the_search(worker):
    with pytest.raises(InputError, match="no way"):
        worker.ask(Describe(4), int, 30)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_compiler_that_fails_takes_only_its_own_kernel_with_it():
    fine, kills = (lambda: None), (lambda: os.kill(os.getpid(), signal.SIGKILL))
    tasks = [lambda: time.sleep(60), fine, kills, fine, lambda: 1 / 0, fine]
    faults = [outcome.fault for outcome in in_forks(tasks, 2, patience_s=3)]
    assert faults == [Fault.HUNG, None, Fault.CRASHED, None, Fault.NO_COMPILE, None]
