"""Applies a table inside vLLM's workers, and says in the log what came of it.

A table that does not fit is refused, and the server goes on with its defaults.
"""

import functools
import os
import sys
from pathlib import Path
from typing import Any

from stallscope.errors import InputError
from stallscope.run.tuning import Config, Range, Shape, Table, range_at
from stallscope.tuning import TABLE_VARIABLE
from stallscope.tuning.configs import spelled, tile_for
from stallscope.tuning.engine import this_target
from stallscope.tuning.families import FAMILIES, family_named
from stallscope.tuning.messages import CONFIRMED, GRAPHS, NOT_FOLLOWED, REFUSED, UNUSED
from stallscope.tuning.tables import read_table


@functools.cache
def install(path: str) -> None:
    """vLLM calls this in every process. Only a worker may touch the GPU, once it has one."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    init_device = WorkerWrapperBase.init_device

    @functools.wraps(init_device)
    def init_and_apply(wrapper: Any) -> None:
        init_device(wrapper)
        try:
            _apply(TableDispatcher(read_table(Path(path))), wrapper.worker)
        except Exception as error:
            _refuse(str(error) if isinstance(error, InputError) else repr(error))

    WorkerWrapperBase.init_device = init_and_apply


def _apply(dispatcher: "TableDispatcher", worker: Any) -> None:
    import torch

    target, warm_up = dispatcher.table.target, worker.compile_or_warm_up_model
    if not torch.cuda.is_available():
        raise InputError(f"it is for {target.device}, and this server has no GPU")
    family_named(target.kernel).serve(dispatcher)
    dispatcher.watch_launches()

    def warm_up_and_tell(*args: Any, **kwargs: Any) -> Any:
        result = warm_up(*args, **kwargs)
        sizes = worker.vllm_config.compilation_config.cudagraph_capture_sizes or ()
        _say(f"{GRAPHS} {' '.join(map(str, sizes))}" if dispatcher.asked else UNUSED)
        return result

    worker.compile_or_warm_up_model = warm_up_and_tell


class TableDispatcher:
    def __init__(self, table: Table) -> None:
        self.table, self.asked = table, False
        self._verdicts: dict[Shape, bool] = {}
        self._checked: set[tuple[int, str]] = set()
        self._expected: tuple[Range, str, Config] | None = None

    def accepts(self, shape: Shape) -> bool:
        if shape not in self._verdicts:
            target = self.table.target
            differences = target.differences(this_target(target.kernel, shape))
            self._verdicts[shape] = not differences
            if differences:
                _refuse("; ".join(differences))
        return self._verdicts[shape]

    def tile(self, part: str, tokens: int) -> Config:
        self.asked, self._expected = True, None
        span = range_at(self.table.table, tokens)
        tile = tile_for(part, span.config) if span and span.config else {}
        if span and tile and (span.min_tokens, part) not in self._checked:
            self._expected = span, part, tile
        return tile

    def watch_launches(self) -> None:
        from triton.runtime.jit import JITFunction

        launch = JITFunction.run

        @functools.wraps(launch)
        def launch_and_check(*args: Any, **kwargs: Any) -> Any:
            kernel = launch(*args, **kwargs)
            if self._expected and self.table.target.kernel in getattr(kernel, "name", ""):
                (span, part, tile), self._expected = self._expected, None
                self._checked.add((span.min_tokens, part))
                _say(_verdict(span, tile, kernel))
            return kernel

        JITFunction.run = launch_and_check


def _verdict(span: Range, tile: Config, kernel: Any) -> str:
    """By what the launched binary was compiled with, whoever chose it."""
    names = kernel.src.fn.arg_names
    built = {names[path[0]].lower(): value for path, value in kernel.src.constants.items()}
    built |= kernel.metadata._asdict()
    ran = {knob: built[knob.lower()] or 0 for knob in tile if knob.lower() in built}
    opening = CONFIRMED if ran.items() <= tile.items() else NOT_FOLLOWED
    return f"{opening} {span}: {kernel.name} ran with {spelled(ran)}"


def _refuse(reason: str) -> None:
    """The engine must not read the table's other files either."""
    path = Path(os.environ.get(TABLE_VARIABLE, "")).resolve()
    for family in FAMILIES:
        for name, value in family.variables(path if path.is_dir() else path.parent).items():
            if name in os.environ and Path(os.environ[name]).resolve() == Path(value):
                del os.environ[name]
    _say(f"{REFUSED} {reason}")


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
