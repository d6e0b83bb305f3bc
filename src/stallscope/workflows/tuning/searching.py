"""Runs a search in the engine's Python, into a run that it can later go on with."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from stallscope.errors import InputError, Interrupted
from stallscope.run.documents import replace_file
from stallscope.run.manifest import MANIFEST_FILE
from stallscope.run.stored import command_of, read_manifest
from stallscope.run.tuning import TUNE_COMMAND, Table, TuningManifest
from stallscope.run.writer import check_unused
from stallscope.tuning.journal import Journal
from stallscope.tuning.layer_timing import time_dense_projections, time_layers
from stallscope.tuning.search import Scope, Search
from stallscope.tuning.verdict import COMPLETE, OUT_OF_TIME, table_of
from stallscope.tuning.worker.protocol import Open
from stallscope.workflows.experiment.runner import Announce, locked_directory, unfinished_or_new
from stallscope.workflows.tuning.subject import Subject
from stallscope.workflows.tuning.validating import store_table
from stallscope.workflows.tuning.workers import Workers, worker_here

# The rest of the budget is for timing whole layers.
_SEARCH_SHARE, _CLIFF_SHARE = 0.75, 0.95


@dataclass(frozen=True)
class Options:
    """`launch` is the server's command, if known. The worker runs in the same surroundings."""

    budget_s: float
    keep_layout: bool
    python: str
    launch: Sequence[str]
    ray: str | None = None
    workers: int | None = None


def search(
    subject: Subject, options: Options, out: Path | None, announce: Announce
) -> tuple[Path, Table]:
    """The run, and the table as the search has it, whatever a server has cut from it."""
    started, family = time.monotonic(), subject.family
    if out and command_of(out) != TUNE_COMMAND:
        check_unused(out)
    announce(f"Starting {family.name}, with {subject.shape}")
    with _workers(subject, options) as workers:
        opened = workers.opened
        asked = ascii((opened.target, opened.defaults, subject.tokens, options.keep_layout))
        digest = hashlib.sha256(asked.encode()).hexdigest()
        manifest = TuningManifest(digest=digest, target=opened.target, tokens=subject.tokens)
        run = out or unfinished_or_new(manifest, _is_done)
        if command_of(run) == TUNE_COMMAND:
            if (earlier := read_manifest(run, TuningManifest)).digest != digest:
                raise InputError(f"{run} holds another search, or GPU; choose another --out")
            manifest = replace(manifest, seconds=earlier.seconds)
            announce(f"Going on in {run}")
        scope = Scope(family, opened, subject.tokens, options.keep_layout, subject.dense)
        with locked_directory(run, manifest):
            measurer, ending = workers.measurer(Journal(run)), None
            try:
                tiles = Search(scope, measurer, announce)
                ended = tiles.run(started + _SEARCH_SHARE * options.budget_s)
                time_layers(tiles, started + _CLIFF_SHARE * options.budget_s)
                time_dense_projections(tiles)
                ending = COMPLETE if ended else OUT_OF_TIME
            except KeyboardInterrupt:
                raise Interrupted(run) from None
            finally:
                ranges = table_of(measurer.journal, family)
                table = Table(target=opened.target, table=ranges, defaults=opened.defaults)
                store_table(table, run)
                seconds = manifest.seconds + time.monotonic() - started
                manifest = replace(manifest, gpus=len(workers.each), notes=tuple(workers.notes))
                replace_file(run / MANIFEST_FILE, replace(manifest, ending=ending, seconds=seconds))
    return run, table


def _workers(subject: Subject, options: Options) -> AbstractContextManager[Workers]:
    how = Open(subject.family.name, subject.shape), options.python, options.launch
    if options.ray is None:
        return worker_here(*how)
    from stallscope.workflows.tuning.cluster_gpus import workers_on

    return workers_on(options.ray, options.workers, *how)


def _is_done(run: Path) -> bool:
    return read_manifest(run, TuningManifest).ending == COMPLETE
