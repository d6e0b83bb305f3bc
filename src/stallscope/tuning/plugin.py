"""Applies a table inside vLLM's workers, and says in the log what came of it.

A table that does not fit is refused, and the server goes on with its defaults.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stallscope.errors import InputError
from stallscope.run.tuning import Config, Range, Shape, Table, range_at
from stallscope.tuning.configs import spelled, tile_for
from stallscope.tuning.engine import backends_of, require_backend, this_target
from stallscope.tuning.families import FAMILIES, family_named
from stallscope.tuning.messages import (
    CONFIRMED,
    GRAPHS,
    NOT_FOLLOWED,
    REFUSED,
    TABLE_VARIABLE,
    UNUSED,
)
from stallscope.tuning.reloads import Reloads
from stallscope.tuning.tables import read_table
from stallscope.tuning.worker.protocol import in_brief


@functools.cache
def install(path: str) -> None:
    """vLLM calls this in every process, and dies of any error. Only a worker may touch the GPU."""
    with _or_else(_refuse_for):
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        init_device = WorkerWrapperBase.init_device

        @functools.wraps(init_device)
        def init_and_apply(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
            result = init_device(wrapper, *args, **kwargs)
            with _or_else(_refuse_for):
                dispatcher = TableDispatcher(read_table(Path(path)), Reloads(wrapper.worker))
                with _or_else(dispatcher.give_up):
                    _apply(dispatcher, wrapper.worker)
            return result

        WorkerWrapperBase.init_device = init_and_apply


def _apply(dispatcher: "TableDispatcher", worker: Any) -> None:
    import torch

    target = dispatcher.table.target
    if not torch.cuda.is_available():
        raise InputError(f"it is for {target.device}, and this server has no GPU")
    # Nothing of another version is touched.
    if not dispatcher.accepts(target.shape):
        return
    config = worker.vllm_config
    require_backend(config.kernel_config.moe_backend)
    family_named(target.kernel).serve(dispatcher)
    dispatcher.watch_launches()
    warm_up = worker.compile_or_warm_up_model

    def warm_up_and_tell(*args: Any, **kwargs: Any) -> Any:
        result = warm_up(*args, **kwargs)
        with _or_else(dispatcher.give_up):
            if dispatcher.asked:
                sizes = config.compilation_config.cudagraph_capture_sizes or ()
                _say(f"{GRAPHS} {' '.join(map(str, sizes))}")
            elif not dispatcher.refused:
                chosen = backends_of(worker.get_model())
                _say(UNUSED + f". vLLM chose the back end {chosen}" * bool(chosen))
        return result

    worker.compile_or_warm_up_model = warm_up_and_tell


class TableDispatcher:
    def __init__(self, table: Table, reloads: Reloads) -> None:
        self.table, self.reloads = table, reloads
        self.asked = self.refused = self._broken = False
        self._verdicts: dict[Shape, bool] = {}
        self._checked: set[tuple[int, str]] = set()
        self._expected: tuple[Range, str, Config] | None = None

    @property
    def in_use(self) -> bool:
        return self.asked and not self.refused

    def accepts(self, shape: Shape) -> bool:
        if shape not in self._verdicts and not self._broken:
            target = self.table.target
            differences = target.differences(this_target(target.kernel, shape))
            self._verdicts[shape] = not differences
            if differences:
                self.refused = True
                _refuse("; ".join(differences))
        return not self._broken and self._verdicts[shape]

    def give_up(self, error: Exception) -> None:
        if not self._broken:
            _refuse_for(error)
        self._broken, self.refused, self._expected = True, True, None

    def tile(self, part: str, tokens: int) -> Config:
        self.asked, self._expected = True, None
        span = range_at(self.table.table, tokens)
        tile = tile_for(part, span.config) if span and span.config else {}
        if span and tile and (span.min_tokens, part) not in self._checked:
            self._expected = span, part, tile
        return tile

    def tell(self, tokens: int, followed: bool, detail: str) -> None:
        self.asked, span = True, range_at(self.table.table, tokens)
        if span and (key := (span.min_tokens, detail)) not in self._checked:
            self._checked.add(key)
            _say(f"{CONFIRMED if followed else NOT_FOLLOWED} {span}: {detail}")

    def watch_launches(self) -> None:
        from triton.runtime.jit import JITFunction

        launch = JITFunction.run

        @functools.wraps(launch)
        def launch_and_check(*args: Any, **kwargs: Any) -> Any:
            kernel = launch(*args, **kwargs)
            if self._expected and self.table.target.kernel in getattr(kernel, "name", ""):
                (span, part, tile), self._expected = self._expected, None
                self._checked.add((span.min_tokens, part))
                with _or_else(self.give_up):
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


@contextmanager
def _or_else(handle: Callable[[Exception], None]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        handle(error)


def _refuse_for(error: Exception) -> None:
    known = isinstance(error, InputError)
    _refuse(str(error) if known else f"it does not work in this vLLM ({in_brief(error)})")


def _refuse(reason: str) -> None:
    """The engine must not read the table's other files either, nor its children say this again."""
    path = Path(os.environ.pop(TABLE_VARIABLE, "")).resolve()
    for family in FAMILIES:
        for name, value in family.variables(path if path.is_dir() else path.parent).items():
            if name in os.environ and Path(os.environ[name]).resolve() == Path(value):
                del os.environ[name]
    _say(f"{REFUSED} {reason}")


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
