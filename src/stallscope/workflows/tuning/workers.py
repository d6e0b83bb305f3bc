"""Starts the search's worker in the engine's Python, on this host."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from stallscope.engines.credentials import hide, named_secrets
from stallscope.errors import InputError
from stallscope.experiments.commands import assignments_in, knobs_of
from stallscope.launch.log import log_tail, private_log
from stallscope.launch.plugin import plugin_site
from stallscope.run.spool import PROBE_VARIABLE
from stallscope.tuning.journal import Journal
from stallscope.tuning.measuring import Asked, Measurer
from stallscope.tuning.messages import TABLE_VARIABLE
from stallscope.tuning.pool import Pool
from stallscope.tuning.supervisor import Worker, WorkerLost
from stallscope.tuning.worker.protocol import Open, Opened

# Each of thousands of kernels would otherwise leave megabytes in Triton's cache.
_WORKER_VARIABLES = {"TRITON_STORE_BINARY_ONLY": "1", "PYTHONSAFEPATH": "1"}


@dataclass(frozen=True)
class Workers:
    """One for each GPU, all of which `opened` alike. `notes` tell of those that were left out."""

    opened: Opened
    each: Sequence[Asked]
    notes: list[str] = field(default_factory=list)

    def measurer(self, journal: Journal) -> Measurer:
        def on_loss(reason: str) -> None:
            self.notes.append(f"The other GPUs took over, since {reason}.")

        return (
            Pool(self.each, journal, on_loss) if self.each[1:] else Measurer(self.each[0], journal)
        )


@contextmanager
def worker_here(opening: Open, python: str, launch: Sequence[str]) -> Iterator[Workers]:
    python = python or _engine_python(launch)
    own = os.environ | assignments_in(launch)
    with private_log("worker") as output, plugin_site(own) as paths:
        log = output.open(named_secrets(launch))
        environment = _WORKER_VARIABLES | own | paths
        for name in (TABLE_VARIABLE, PROBE_VARIABLE):
            environment.pop(name, None)
        command = [python, "-m", "stallscope.tuning.worker"]
        try:
            with closing(Worker(command, environment, log, opening)) as worker:
                yield Workers(worker.open(), [worker])
        except WorkerLost as lost:
            said = hide(log_tail(log), named_secrets(launch)).strip().splitlines()[-1:]
            ending = f". Its last words: {said[0]}" if said else ""
            raise InputError(
                f"vLLM's kernel does not start in {python}; {lost}{ending}. If vLLM has another "
                "Python, name it with --python"
            ) from None


def _engine_python(launch: Sequence[str]) -> str:
    """The one beside vLLM's program, as in a virtual environment."""
    knobs, place = knobs_of(launch)
    if not knobs.programs and importlib.util.find_spec("vllm"):
        return sys.executable
    program = shutil.which(launch[place] if knobs.programs else "vllm")
    beside = program and shutil.which("python", path=str(Path(program).resolve().parent))
    return beside or sys.executable
