"""Samples the Python stack of a process's loop, for as long as a recorder asks."""

import gc
import itertools
import os
import random
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import entry_points
from types import CodeType, FrameType

from stallscope.probe.collector import Collector
from stallscope.probe.flusher import flusher
from stallscope.run.clock import NS_PER_S
from stallscope.run.probe_tables import StackFrame, StackSample
from stallscope.run.spool import ProbeCommand
from stallscope.run.tables import UNKNOWN

# A sample holds the loop up for about 0.2 ms. A long load needs no more than some hundreds, so the
# interval grows with the time so far.
_FIRST_INTERVAL_S, _LAST_INTERVAL_S = 0.02, 0.25
_SAMPLES_SO_FAR = 250
# With Python's 5 ms, the sampler would get the GIL at the next call that releases it, and so see
# PyTorch's calls in place of the plain Python before them.
_SWITCH_INTERVAL_S = 100e-6
_MAX_FRAMES = 50_000
_MAX_DEPTH = 256
_MAX_NAME = 160
_PLATFORM_GROUPS = ("vllm.platform_plugins", "sglang.srt.platforms")
_POOL_THREADS = ("ThreadPoolExecutor", "asyncio_", "AnyIO")


class Stacks(Collector):
    name = "stacks"

    def __init__(self) -> None:
        super().__init__()
        self._loop_thread = threading.get_ident()
        self._numbers = itertools.count()
        # Holding the code keeps its id from being used again.
        self._frames: dict[tuple[int, int], tuple[int, CodeType]] = {}
        self._until_ns = 0
        self._sampler: threading.Thread | None = None

    def apply_order(self, order: ProbeCommand) -> None:
        self.detach()
        if order.recording and order.stacks_s > 0:
            # A recorder that starts now has none of the earlier frames.
            self._frames = {}
            self._until_ns = time.monotonic_ns() + round(order.stacks_s * NS_PER_S)
            self._sampler = threading.Thread(target=self._run, name="stallscope", daemon=True)
            self._sampler.start()

    def detach(self) -> None:
        self._until_ns = 0
        if self._sampler and self._sampler is not threading.current_thread():
            self._sampler.join()

    def _run(self) -> None:
        usual_s, draws = sys.getswitchinterval(), random.Random()
        sys.setswitchinterval(min(usual_s, _SWITCH_INTERVAL_S))
        try:
            with self.guarded():
                began_ns = since_ns = time.monotonic_ns()
                while since_ns < self._until_ns and len(self._frames) < _MAX_FRAMES:
                    grown_s = (since_ns - began_ns) / NS_PER_S / _SAMPLES_SO_FAR
                    interval_s = min(max(grown_s, _FIRST_INTERVAL_S), _LAST_INTERVAL_S)
                    # A fixed interval could keep meeting the same part of a step.
                    time.sleep(interval_s * draws.uniform(0.5, 1.5))
                    time_ns = time.monotonic_ns()
                    with _without_collections():
                        self.buffer.extend(self._sample(since_ns, time_ns))
                    since_ns = time_ns
        finally:
            sys.setswitchinterval(usual_s)

    def _sample(self, since_ns: int, time_ns: int) -> Iterator[StackSample]:
        frames = sys._current_frames()
        if frame := frames.get(self._loop_thread):
            yield StackSample(self.pid, since_ns, time_ns, self._number(frame))
        for thread in threading.enumerate():
            frame = frames.get(thread.ident or 0) if thread.name.startswith(_POOL_THREADS) else None
            if frame and frame.f_code.co_name not in ("_worker", "wait"):
                yield StackSample(self.pid, since_ns, time_ns, self._number(frame), True)

    def _number(self, innermost: FrameType) -> int:
        stack = [innermost]
        while (caller := stack[-1].f_back) and len(stack) < _MAX_DEPTH:
            stack.append(caller)
        number, known = UNKNOWN, self._frames
        for frame in reversed(stack):
            key = number, id(frame.f_code)
            if key not in known:
                known[key] = next(self._numbers), frame.f_code
                self.buffer.append(self._describe(frame, known[key][0], number))
            number = known[key][0]
        return number

    def _describe(self, frame: FrameType, number: int, caller: int) -> StackFrame:
        module, function = (
            str(name)[:_MAX_NAME].encode(errors="replace").decode()
            for name in (frame.f_globals.get("__name__", ""), frame.f_code.co_qualname)
        )
        # A module that was loaded from a file may be named by its path.
        module = module.rpartition(os.sep)[2]
        of_platform = module.partition(".")[0] in _platform_packages()
        return StackFrame(self.pid, number, caller, module, function, of_platform)


@contextmanager
def _without_collections() -> Iterator[None]:
    """Python 3.11 may collect while it makes an object for another thread's frame. If that thread
    then runs and returns, the process crashes. `gc.disable` is left to the engine, which uses it.
    """
    usual = gc.get_threshold()[0]
    gc.set_threshold(0)
    try:
        yield
    finally:
        if not gc.get_threshold()[0]:
            gc.set_threshold(usual)


@cache
def _platform_packages() -> set[str]:
    plugins = (one for group in _PLATFORM_GROUPS for one in entry_points(group=group))
    return {one.module.partition(".")[0] for one in plugins} - {"stallscope"}


def sample_this_thread() -> None:
    """Only the first call in a process counts."""
    _add(os.getpid())


@cache
def _add(pid: int) -> None:
    flusher().add(Stacks())
