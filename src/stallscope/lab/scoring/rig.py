"""The servers and files that the cases run on."""

import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from stallscope.lab import cgroups
from stallscope.lab.cases.setup import LLAMA, MODEL, ServerSpec, Target
from stallscope.lab.downloads import cache_directory, fetch_gguf
from stallscope.lab.faults import VLLM_FAULT_FLAGS
from stallscope.lab.pages import private_copy, write_table
from stallscope.lab.processes import other_cpus
from stallscope.lab.proxies import find_nginx
from stallscope.lab.servers import LabServer, llama_server, vllm_cpu_server

NEEDS: dict[str, Callable[[], object]] = {
    "root": lambda: os.geteuid() == 0,
    "a cpu cgroup": lambda: cgroups.can_make("cpu"),
    "a v1 memory cgroup": lambda: cgroups.can_make("memory"),
    "a freezer": lambda: cgroups.can_make("unified"),
    "nginx": find_nginx,
    "two CPUs": other_cpus,
}


class Rig:
    """llama.cpp starts anew for every run. A vLLM server takes a minute, and so is kept."""

    def __init__(self, stack: ExitStack, vllm: Path) -> None:
        self._stack, self._vllm = stack, vllm
        self._kept: dict[ServerSpec, LabServer] = {}
        # Not in the temporary directory, which may have no disk behind it.
        cache_directory().mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="lab-", dir=cache_directory())
        self.scratch = Path(stack.enter_context(scratch)).resolve()
        self._model = cache(lambda: private_copy(fetch_gguf(), self.scratch / "model.gguf"))
        self._table = cache(lambda: write_table(self.scratch / "table.bin"))

    @contextmanager
    def target(self, spec: ServerSpec) -> Iterator[Target]:
        if spec.engine == LLAMA:
            flags = [str(fetch_gguf()) if flag == MODEL else flag for flag in spec.flags]
            starting = llama_server(
                *flags, slots=spec.slots, threads=spec.threads, model=self._model()
            )
            with starting as server:
                yield Target(server, self._model, self._table)
            return
        if spec not in self._kept:
            flags = [*VLLM_FAULT_FLAGS, *spec.flags]
            starting = vllm_cpu_server(self._vllm, *flags, slots=spec.slots, probed=True)
            self._kept[spec] = self._stack.enter_context(starting)
        server = self._kept[spec]
        os.killpg(server.pid, signal.SIGCONT)
        try:
            yield Target(server, self._model, self._table)
        finally:
            # Even an idle one takes 3% of the CPU, which the next needs.
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGSTOP)
