"""The servers and files that the cases run on."""

import os
import signal
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

from stallscope.errors import ServerError
from stallscope.lab import cgroups
from stallscope.lab.cases.setup import GPU, LLAMA, MODEL, SGLANG, ServerSpec, Target
from stallscope.lab.downloads import cache_directory, fetch_gguf
from stallscope.lab.faults import VLLM_FAULT_FLAGS, gpu_neighbour
from stallscope.lab.gpu_servers import start_in_parallel, vllm_gpu_command
from stallscope.lab.page_cache import private_copy, write_table
from stallscope.lab.processes import other_cpus
from stallscope.lab.proxies import find_nginx
from stallscope.lab.servers import LabServer, llama_server, sglang_cpu_server, vllm_cpu_server
from stallscope.launch.cleanup import temporary_folder

NEEDS: dict[str, Callable[[], object]] = {
    "root": lambda: os.geteuid() == 0,
    "a cpu cgroup": lambda: cgroups.can_make("cpu"),
    "a v1 memory cgroup": lambda: cgroups.can_make("memory"),
    "a freezer": lambda: cgroups.can_make("unified"),
    "nginx": find_nginx,
    "two CPUs": other_cpus,
    "PyTorch": lambda: find_spec("torch"),
}


class Testbed:
    """llama.cpp starts anew for every run. Any other server takes a minute, and so is kept."""

    def __init__(self, stack: ExitStack, program: Path) -> None:
        self._stack, self._program = stack, program
        self._kept: dict[ServerSpec, LabServer | ServerError] = {}
        # Not in the temporary directory, which may have no disk behind it.
        cache_directory().mkdir(parents=True, exist_ok=True)
        scratch = temporary_folder(cache_directory())
        self.scratch = Path(stack.enter_context(scratch)).resolve()
        self._model = cache(lambda: private_copy(fetch_gguf(), self.scratch / "model.gguf"))
        self._target = partial(
            Target,
            model=self._model,
            table=cache(lambda: write_table(self.scratch / "table.bin")),
            gpu_neighbour=cache(lambda: stack.enter_context(gpu_neighbour())),
        )

    def start_on_gpu(self, specs: Collection[ServerSpec], models: Path) -> None:
        commands = [
            vllm_gpu_command(
                self._program,
                models / spec.model,
                *VLLM_FAULT_FLAGS,
                *_flags(spec, models / spec.model),
                slots=spec.slots,
            )
            for spec in specs
        ]
        self._kept |= zip(
            specs, self._stack.enter_context(start_in_parallel(commands)), strict=True
        )

    @contextmanager
    def target(self, spec: ServerSpec) -> Iterator[Target]:
        if spec.engine == LLAMA:
            starting = llama_server(
                *_flags(spec, fetch_gguf()),
                slots=spec.slots,
                threads=spec.threads,
                model=self._model(),
            )
            with starting as server:
                yield self._target(server)
            return
        if spec not in self._kept:
            start = sglang_cpu_server if spec.engine == SGLANG else vllm_cpu_server
            flags = spec.flags if spec.engine == SGLANG else (*VLLM_FAULT_FLAGS, *spec.flags)
            starting = start(self._program, *flags, slots=spec.slots, probed=True)
            self._kept[spec] = self._stack.enter_context(starting)
        if isinstance(kept := self._kept[spec], ServerError):
            raise kept
        with resumed(kept) if spec.engine != GPU else nullcontext():
            yield self._target(kept)


@contextmanager
def resumed(server: LabServer) -> Iterator[None]:
    """Even an idle one takes 3% of the CPU, which the next needs."""
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGCONT)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGSTOP)


def _flags(spec: ServerSpec, model: Path) -> list[str]:
    return [str(model) if flag == MODEL else flag for flag in spec.flags]
