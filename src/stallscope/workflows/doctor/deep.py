"""The sources of --deep, on Linux. Nothing here stops the server or sets a probe in it."""

import importlib
import mmap
import os
from collections.abc import Iterator
from contextlib import closing

import msgspec

from stallscope.observe.deep import perf
from stallscope.observe.deep.calls import _UPROBE_TYPE, CALLS_SIGNAL, CudaCalls
from stallscope.observe.deep.stacks import STACKS_SIGNAL, Stacks, StallDetector
from stallscope.observe.deep.switches import Switches
from stallscope.observe.poller import Poller
from stallscope.run.checkup import Check, Level
from stallscope.workflows.doctor.target import Target, check_from

_SWITCHES = "scheduler switches"


class _DryCudaCalls(CudaCalls):
    """Setting the real probes would pause the engine."""

    def _attach(self, pid: int, paths: set[str]) -> None:
        importlib.import_module("elftools")
        _try_uprobe()


def checks(target: Target) -> Iterator[Check]:
    own = [os.getpid()]
    pids = target.tree.engine_pids() if target.tree else own
    stacks = Stacks(pids, StallDetector(lambda row: None))
    for check in (
        _try_source(_SWITCHES, Switches(own), "perf events are allowed"),
        _try_source(CALLS_SIGNAL, _DryCudaCalls(pids), "uprobes are allowed")
        if target.tree
        else _uprobes(),
        _try_source(STACKS_SIGNAL, stacks, "py-spy took one"),
    ):
        if check.unlock and " root" in check.unlock:
            unlock = target.with_sudo(check.unlock, "--deep")
            check = msgspec.structs.replace(check, unlock=unlock)
        yield target.qualified(check)


def _try_source(name: str, source: Poller, detail: str) -> Check:
    if source.open():
        source.close(lambda row: None)
    return check_from(Level.DEEP, name, next(iter(source.missing), None), detail)


def _uprobes() -> Check:
    try:
        _try_uprobe()
    except OSError as error:
        return Check(Level.DEEP, CALLS_SIGNAL, False, *perf.explain_error(error))
    return Check(Level.DEEP, CALLS_SIGNAL, None, "uprobes are allowed; needs a server with CUDA")


def _try_uprobe() -> None:
    """On this source file, which no process runs as machine code."""
    event = perf.Event(int(_UPROBE_TYPE.read_bytes()), 0, perf.SAMPLE_TIME, path=__file__)
    with closing(perf.Ring(mmap.PAGESIZE, tid=os.getpid())) as ring:
        ring.add(event)
