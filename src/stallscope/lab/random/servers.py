"""The servers that drawn settings run on. Plain ones are kept, and the others started anew."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from stallscope.errors import ServerError
from stallscope.lab import servers
from stallscope.lab.cases.setup import GPU, LLAMA, SGLANG, EngineName
from stallscope.lab.faults import VLLM_FAULT_FLAGS
from stallscope.lab.gpu_servers import vllm_gpu_command, warmed, when_warm
from stallscope.lab.processes import spare_cpu
from stallscope.lab.random.draws import Drawn
from stallscope.lab.scoring.testbed import resumed
from stallscope.lab.servers import LabServer, is_healthy
from stallscope.launch.cleanup import temporary_folder
from stallscope.load.options import Load

_START_TIMEOUT_S, _GPU_START_TIMEOUT_S = 150, 360
_WARM_UP = Load(requests=2, concurrency=2, input_tokens=4, output_tokens=2)


class Start(NamedTuple):
    """The engines on a CPU have only one model, without a name."""

    model: str
    flags: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()

    @property
    def is_plain(self) -> bool:
        return not (self.flags or self.variables)


def start_for(model: str, settings: Sequence[Drawn]) -> Start:
    flags = tuple(word for one in settings for word in one.flags)
    return Start(model, flags, tuple(one.variable for one in settings if one.variable))


class Servers:
    def __init__(self, engine: EngineName, program: Path, models: Path | None) -> None:
        self._engine, self._program, self._models = engine, program, models
        self._started: dict[Start, LabServer | ServerError] = {}
        self._stacks: dict[Start, ExitStack] = {}

    def close(self) -> None:
        for start in list(self._stacks):
            self._stop(start)

    @contextmanager
    def together(self, starts: Sequence[Start]) -> Iterator[None]:
        """Starts those that are not running. All but the plain ones end with the block."""
        new = [start for start in dict.fromkeys(starts) if start not in self._started]
        try:
            waits = [self._begin(start) for start in new]
            self._started |= zip(new, self._when_warm(waits), strict=True)
            for start in (one for one in new if isinstance(self._started[one], ServerError)):
                self._stacks[start].close()
            yield
        finally:
            for start in (one for one in new if not one.is_plain and one in self._stacks):
                self._stop(start)

    @contextmanager
    def running(self, start: Start) -> Iterator[LabServer]:
        # Some values of a request's field end the server.
        if start.is_plain and isinstance(kept := self._started.get(start), LabServer):
            with self._awake(kept):
                is_gone = not is_healthy(kept)
            if is_gone:
                self._stop(start)
        with self.together([start]):
            if isinstance(server := self._started[start], ServerError):
                raise server
            with self._awake(server):
                yield server

    def _awake(self, server: LabServer) -> AbstractContextManager[None]:
        return nullcontext() if self._engine == GPU else resumed(server)

    def _stop(self, start: Start) -> None:
        self._started.pop(start, None)
        self._stacks.pop(start).close()

    def _when_warm(self, waits: Sequence[Callable[[], LabServer]]) -> list[LabServer | ServerError]:
        if self._engine == GPU:
            return when_warm(waits)
        ready = (replace(wait(), calls_by_request=self._engine == SGLANG) for wait in waits)
        return [warmed(server, [_WARM_UP]) for server in ready]

    def _begin(self, start: Start) -> Callable[[], LabServer]:
        stack, on_gpu = self._stacks.setdefault(start, ExitStack()), self._engine == GPU
        scratch = Path(stack.enter_context(temporary_folder()))
        command = self._command(start, scratch)
        # After the lab's own variables. What a debugging option writes goes with the server.
        at = next(n for n, word in enumerate(command) if n and "=" not in word)
        command[at:at] = [f"TMPDIR={scratch}", *start.variables]
        starting = servers.starting(
            command,
            cpus=() if on_gpu else {spare_cpu()},
            probed=self._engine != LLAMA,
            plugins=servers.SGLANG_FAULTS,
            timeout_s=_GPU_START_TIMEOUT_S if on_gpu else _START_TIMEOUT_S,
        )
        return stack.enter_context(starting)

    def _command(self, start: Start, scratch: Path) -> list[str]:
        if self._engine == LLAMA:
            return ["env", *servers.llama_command(*start.flags)]
        if self._engine == SGLANG:
            return servers.sglang_cpu_command(self._program, scratch, *start.flags)
        flags = *VLLM_FAULT_FLAGS, *start.flags
        if self._models:
            return vllm_gpu_command(self._program, self._models / start.model, *flags)
        return servers.vllm_cpu_command(self._program, *flags)
