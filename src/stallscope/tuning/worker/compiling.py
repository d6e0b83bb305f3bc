"""Compiles many Triton kernels side by side, into Triton's cache on disk.

The engine's code is run without its launches, to learn which kernels it wants. Forks of this
process then compile them: they have its imports, and never touch the GPU.
"""

import multiprocessing
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any
from unittest.mock import patch

from stallscope.run.tuning import Fault
from stallscope.tuning.worker.protocol import Outcome, in_brief

Task = Callable[[], object]

PATIENCE_S = 60.0


def compile_for(calls: Sequence[Task], processes: int) -> list[Outcome]:
    """For each call, the fault of a kernel that it needs, if one has any."""
    from triton.runtime import driver
    from triton.runtime.cache import triton_key
    from triton.runtime.jit import JITFunction

    active, launch, build = driver.active, JITFunction.run, JITFunction._do_compile
    target, tasks = active.get_current_target(), dict[object, Task]()
    needs: list[list[object]] = []

    def note(function: Any, key: object, *arguments: Any) -> None:
        def task() -> None:
            active.get_current_target = lambda: target
            kernel = build(function, key, *arguments)
            active.launcher_cls(kernel.src, kernel.metadata)

        tasks[function.cache_key, key] = task
        needs[-1].append((function.cache_key, key))

    def dry_run(*arguments: Any, warmup: bool, **named: Any) -> Any:
        return launch(*arguments, warmup=True, **named)

    outcomes: dict[object, Outcome] = {}
    with patch.multiple(JITFunction, run=dry_run, _do_compile=note):
        for number, call in enumerate(calls):
            needs.append([number])
            try:
                call()
            except Exception as error:
                outcomes[number] = Outcome(fault=Fault.NO_LAUNCH, detail=in_brief(error))
    # It hashes the whole compiler, which each fork would otherwise do again.
    triton_key()
    outcomes |= zip(tasks, in_forks(list(tasks.values()), processes), strict=True)
    faults = {key: outcome for key, outcome in outcomes.items() if outcome.fault}
    return [next((faults[key] for key in keys if key in faults), Outcome()) for keys in needs]


def in_forks(tasks: Sequence[Task], count: int, patience_s: float = PATIENCE_S) -> list[Outcome]:
    """A fork that crashes or hangs takes only its own task with it."""
    waiting, outcomes = deque(range(len(tasks))), dict[int, Outcome]()
    busy: dict[Connection, _Fork] = {}
    idle: list[_Fork] = []
    try:
        while waiting or busy:
            while waiting and len(busy) < count:
                fork = idle.pop() if idle else _Fork(tasks)
                fork.begin(waiting.popleft())
                busy[fork.pipe] = fork
            ready = wait(list(busy), min(patience_s, 1.0))
            for pipe, fork in list(busy.items()):
                if pipe in ready or time.monotonic() > fork.began + patience_s:
                    outcomes[fork.task] = fork.outcome(answered=pipe in ready)
                    del busy[pipe]
                    idle += [fork] * (not pipe.closed)
    finally:
        for fork in (*idle, *busy.values()):
            fork.end()
    return [outcomes[number] for number in range(len(tasks))]


class _Fork:
    def __init__(self, tasks: Sequence[Task]) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.task, self.began = 0, 0.0
        self._process = context.Process(target=self._work, args=(tasks, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, task: int) -> None:
        self.task, self.began = task, time.monotonic()
        self.pipe.send(task)

    def outcome(self, answered: bool) -> Outcome:
        with suppress(EOFError, OSError):
            if answered:
                problem = self.pipe.recv()
                return Outcome(fault=Fault.NO_COMPILE if problem else None, detail=problem)
        self.end()
        return Outcome(fault=Fault.CRASHED if answered else Fault.HUNG, detail="in the compiler")

    def end(self) -> None:
        self._process.kill()
        self.pipe.close()

    def _work(self, tasks: Sequence[Task], pipe: Connection) -> None:
        self.pipe.close()
        with suppress(EOFError, OSError):
            while True:
                task, problem = tasks[pipe.recv()], ""
                try:
                    task()
                except Exception as error:
                    problem = in_brief(error)
                pipe.send(problem)
