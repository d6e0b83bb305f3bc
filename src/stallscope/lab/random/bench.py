"""Runs a load on the lab's server with some drawn settings, or on the plain one."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from stallscope.errors import ServerError
from stallscope.lab import servers
from stallscope.lab.cases.setup import LLAMA, SGLANG, EngineName
from stallscope.lab.faults import VLLM_FAULT_FLAGS
from stallscope.lab.processes import keeping_off_spare_cpu, spare_cpu
from stallscope.lab.random.draws import Drawn
from stallscope.lab.scoring.testbed import resumed
from stallscope.lab.scoring.trial import whole_stage
from stallscope.lab.servers import LabServer, is_healthy
from stallscope.launch.cleanup import temporary_folder
from stallscope.load.options import Load
from stallscope.workflows.api import bench, diagnose

_START_TIMEOUT_S = 150


class Bench:
    """A Python engine takes long to start, so the plain one is kept, and stopped in between."""

    def __init__(self, stack: ExitStack, engine: EngineName, program: Path) -> None:
        self._engine, self._program = engine, program
        self._scratch = Path(stack.enter_context(temporary_folder()))
        self._kept = stack.enter_context(ExitStack())
        self._plain = self._start_plain()

    @contextmanager
    def server(self, settings: Sequence[Drawn]) -> Iterator[LabServer]:
        if any(one.flags or one.variable for one in settings):
            with self._start(settings) as started:
                yield started
            return
        # Some values of a request's field end the server.
        with resumed(self._plain):
            if is_healthy(self._plain):
                yield self._plain
                return
        self._kept.close()
        self._plain = self._start_plain()
        with resumed(self._plain):
            yield self._plain

    def time(self, server: LabServer, load: Load, settings: Sequence[Drawn] = ()) -> float:
        """The mean time of a request. Every server has answered one before."""
        shutil.rmtree(out := self._scratch / "run", ignore_errors=True)
        with keeping_off_spare_cpu():
            load = replace(_with_fields(load, settings), warmup=0)
            result = bench(server.url, load, out=out, html=False)
        return whole_stage(result).e2e_ms.mean or 0.0

    def diagnose(
        self, server: LabServer, load: Load, settings: Sequence[Drawn], out: Path
    ) -> float:
        (log := self._scratch / "server.log").write_text(text := server.read_log())
        load = _with_fields(load, settings)
        with keeping_off_spare_cpu():
            known = log if "\n" in text.strip() else None
            result = diagnose(server.url, load, log=known, out=out, html=False)
        return whole_stage(result).e2e_ms.mean or 0.0

    def _start_plain(self) -> LabServer:
        server = self._kept.enter_context(self._start(()))
        with resumed(server):
            self.time(server, Load(requests=2, concurrency=2, output_tokens=4))
        return server

    @contextmanager
    def _start(self, settings: Sequence[Drawn]) -> Iterator[LabServer]:
        flags = [word for one in settings for word in one.flags]
        with temporary_folder() as scratch:
            if self._engine == LLAMA:
                command = ["env", *servers.llama_command(*flags)]
            elif self._engine == SGLANG:
                command = servers.sglang_cpu_command(self._program, Path(scratch), *flags)
            else:
                command = servers.vllm_cpu_command(self._program, *VLLM_FAULT_FLAGS, *flags)
            # After the lab's own variables. What a debugging option writes goes with the server.
            at = next(n for n, word in enumerate(command) if n and "=" not in word)
            command[at:at] = [f"TMPDIR={scratch}", *(s.variable for s in settings if s.variable)]
            starting = servers.starting(
                command,
                cpus={spare_cpu()},
                probed=self._engine != LLAMA,
                plugins=servers.SGLANG_FAULTS,
                timeout_s=_START_TIMEOUT_S,
            )
            with starting as when_ready:
                server = replace(when_ready(), calls_by_request=self._engine == SGLANG)
                if settings and not self.time(
                    server, Load(requests=1, input_tokens=4, output_tokens=2)
                ):
                    raise ServerError("it gave no answer")
                yield server


def _with_fields(load: Load, settings: Sequence[Drawn]) -> Load:
    return replace(load, extra_body=dict(pair for one in settings for pair in one.fields) or None)
