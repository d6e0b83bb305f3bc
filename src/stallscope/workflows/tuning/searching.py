"""Runs a search in the engine's Python, into a run that it can later go on with."""

import hashlib
import importlib.util
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from stallscope.engines.credentials import hide, named_secrets
from stallscope.errors import InputError, Interrupted
from stallscope.experiments.commands import assignments_in, knobs_of
from stallscope.launch.log import create_log, last_words, private_log
from stallscope.launch.plugin import plugin_site
from stallscope.run.manifest import MANIFEST_FILE
from stallscope.run.spool import PROBE_VARIABLE
from stallscope.run.stored import read_manifest
from stallscope.run.tuning import TUNE_COMMAND, Table, TuningManifest
from stallscope.run.watch import command_of, replace_file
from stallscope.run.writer import check_unused, new_run_path
from stallscope.tuning import TABLE_VARIABLE
from stallscope.tuning.finals import hold_finals
from stallscope.tuning.journal import Journal
from stallscope.tuning.measuring import Measurer
from stallscope.tuning.search import Progress, Scope, Search
from stallscope.tuning.supervisor import Worker, WorkerLost
from stallscope.tuning.verdict import COMPLETE, OUT_OF_TIME, table_of
from stallscope.tuning.worker.protocol import Open
from stallscope.workflows.experiment.conducting import holding
from stallscope.workflows.tuning.subject import Subject
from stallscope.workflows.tuning.validating import store_table

# Each of thousands of kernels would otherwise leave megabytes in Triton's cache.
_WORKER_VARIABLES = {"TRITON_STORE_BINARY_ONLY": "1", "PYTHONSAFEPATH": "1"}
# The rest of the budget is for the finals.
_SEARCH_SHARE, _CLIFF_SHARE = 0.75, 0.95


@dataclass(frozen=True)
class Options:
    """`launch` is the server's command, if known. The worker runs in the same surroundings."""

    budget_s: float
    keep_layout: bool
    python: str
    launch: Sequence[str]


def search(
    subject: Subject, options: Options, out: Path | None, progress: Progress
) -> tuple[Path, Table]:
    """The run, and the table as the search has it, whatever a server has cut from it."""
    started, family = time.monotonic(), subject.family
    if out and command_of(out) != TUNE_COMMAND:
        check_unused(out)
    progress(f"Starting {family.name}, with {subject.shape}", 0, 0)
    with (
        private_log("worker") as output,
        create_log(output.path) as log,
        _worker(subject, options, log) as worker,
    ):
        opened = worker.open()
        asked = ascii((opened.target, opened.defaults, subject.tokens, options.keep_layout))
        digest = hashlib.sha256(asked.encode()).hexdigest()
        manifest = TuningManifest(digest=digest, target=opened.target, tokens=subject.tokens)
        run = out or _unfinished(digest) or new_run_path()
        if command_of(run) == TUNE_COMMAND:
            if (earlier := read_manifest(run, TuningManifest)).digest != digest:
                raise InputError(f"{run} holds another search, or GPU; choose another --out")
            manifest = replace(manifest, seconds=earlier.seconds)
            progress(f"Going on in {run}", 0, 0)
        scope = Scope(family, opened, subject.tokens, options.keep_layout)
        with holding(run, manifest):
            measurer, ending = Measurer(worker, Journal.of(run)), None
            try:
                climb = Search(scope, measurer, progress)
                ended = climb.run(started + _SEARCH_SHARE * options.budget_s)
                hold_finals(
                    scope, climb, measurer, progress, started + _CLIFF_SHARE * options.budget_s
                )
                ending = COMPLETE if ended else OUT_OF_TIME
            except KeyboardInterrupt:
                raise Interrupted(run) from None
            finally:
                ranges = table_of(measurer.journal)
                table = Table(target=opened.target, table=ranges, defaults=opened.defaults)
                store_table(table, run)
                seconds = manifest.seconds + time.monotonic() - started
                replace_file(run / MANIFEST_FILE, replace(manifest, ending=ending, seconds=seconds))
    return run, table


@contextmanager
def _worker(subject: Subject, options: Options, log: IO[bytes]) -> Iterator[Worker]:
    python = options.python or _engine_python(options.launch)
    own, opening = (
        os.environ | assignments_in(options.launch),
        Open(subject.family.name, subject.shape),
    )
    with plugin_site(own) as paths:
        environment = _WORKER_VARIABLES | own | paths
        for name in (TABLE_VARIABLE, PROBE_VARIABLE):
            environment.pop(name, None)
        command = [python, "-m", "stallscope.tuning.worker"]
        try:
            with closing(Worker(command, environment, log, opening)) as worker:
                yield worker
        except WorkerLost as lost:
            said = hide(last_words(log), named_secrets(options.launch)).strip().splitlines()[-1:]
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


def _unfinished(digest: str) -> Path | None:
    """The newest of the same search, where runs go by default."""
    for run in sorted(new_run_path().parent.glob("*"), reverse=True):
        with suppress(InputError):
            if command_of(run) == TUNE_COMMAND:
                manifest = read_manifest(run, TuningManifest)
                if manifest.digest == digest:
                    return None if manifest.ending == COMPLETE else run
    return None
