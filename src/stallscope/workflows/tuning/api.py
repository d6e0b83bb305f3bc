"""The Python API of `tune`."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from stallscope.errors import InputError
from stallscope.experiments.commands import flag_value
from stallscope.load.checks import MAX_SECONDS, check_cluster, check_number
from stallscope.load.options import PathLike
from stallscope.run.inputs import read_input
from stallscope.run.stored import command_of, read_manifest, reading
from stallscope.run.tuning import TABLE_FILE, TUNE_COMMAND, Table, TuningManifest
from stallscope.run.writer import check_unused, new_run_path
from stallscope.tuning.journal import Journal
from stallscope.tuning.results import Tuning, Validation
from stallscope.tuning.sweeps import read_sweep
from stallscope.tuning.tables import read_table, variables_for
from stallscope.tuning.verdict import COMPLETE, judge_search, judge_sweep
from stallscope.workflows.experiment.runner import Announce, locked_directory
from stallscope.workflows.experiment.trial import Client
from stallscope.workflows.pages import run_name, with_markdown_and_page
from stallscope.workflows.tuning.searching import Options, search
from stallscope.workflows.tuning.subject import subject_of
from stallscope.workflows.tuning.validating import Server, stored_validation, validate


def tune(
    source: PathLike,
    *,
    tokens: Sequence[int] | None = None,
    tensor_parallel: int | None = None,
    time_budget: float = 240.0,
    keep_layout: bool = False,
    python: PathLike | None = None,
    ray: str | None = None,
    workers: int | None = None,
    launch: Sequence[str] | None = None,
    url: str | None = None,
    repeats: int = 2,
    backends: Sequence[str] = (),
    ready_timeout: float | None = None,
    api_key: str | None = None,
    out: PathLike | None = None,
    html: bool = True,
    announce: Announce | None = None,
) -> Tuning:
    """Search the tiles of the experts' kernel of `source`, a model or a run, on this host's GPU.

    With `launch`, a server's command, the table is then validated through that server at `url`,
    and compared with vLLM's other `backends`.
    With `ray`, the search takes that cluster's free GPUs, or `workers` of them.
    """
    _require_posix()
    check_number("time-budget", time_budget, MAX_SECONDS)
    check_cluster(ray, workers)
    if (url or backends) and not launch:
        raise InputError(f"--{'url' if url else 'backends'} needs a server's command after --")
    client = Client(api_key, {}, None)
    server = Server(launch, url, client, repeats, ready_timeout, backends) if launch else None
    ranks = (
        flag_value(launch or (), "--tensor-parallel-size")
        if tensor_parallel is None
        else tensor_parallel
    )
    subject, tell = subject_of(os.fspath(source), tokens, ranks), announce or (lambda line: None)
    options = Options(time_budget, keep_layout, os.fspath(python or ""), launch or (), ray, workers)
    run, table = search(subject, options, Path(out) if out else None, tell)
    if server and table.tuned:
        validate(table, server, run, tell, html)
    elif backends:
        tell("There is no table to compare back ends with; `stallscope experiment` can try them")
    return analyse_tuning(run, run, html)


def validate_table(
    table: PathLike,
    launch: Sequence[str],
    *,
    url: str | None = None,
    repeats: int = 2,
    backends: Sequence[str] = (),
    ready_timeout: float | None = None,
    api_key: str | None = None,
    out: PathLike | None = None,
    html: bool = True,
    announce: Announce | None = None,
) -> Tuning:
    """Start the server `launch` with and without a table, and write what holds of it into `out`."""
    _require_posix()
    tried, run = read_table(Path(table), read_input), Path(out or new_run_path())
    if not tried.tuned:
        raise InputError(f"{table} changes no tile, so there is nothing to validate")
    server = Server(launch, url, Client(api_key, {}, None), repeats, ready_timeout, backends)
    manifest = TuningManifest(digest="", target=tried.target, ending=COMPLETE)
    if command_of(run) != TUNE_COMMAND or read_manifest(run, TuningManifest) != manifest:
        check_unused(run)
    with locked_directory(run, manifest):
        validate(tried, server, run, announce or (lambda line: None), html)
    return analyse_tuning(run, run, html)


def tune_table(
    sweep: PathLike, *, ignore: Sequence[str] = (), out: PathLike | None = None, html: bool = True
) -> Tuning:
    """The fewest ranges of tokens for the times in a CSV file. It needs no GPU."""
    result = judge_sweep(*read_sweep(Path(sweep), ignore))
    return with_markdown_and_page(result, Path(out), html) if out else result


def analyse_tuning(run: Path, out: Path | None, html: bool = True) -> Tuning:
    with reading(run):
        manifest, journal = read_manifest(run, TuningManifest), Journal(run)
        stored = (run / TABLE_FILE).exists()
        table = read_table(run) if stored else Table(target=manifest.target, table=())
        result = judge_search(run_name(run), manifest, journal, table, _validation(run))
    if table.tuned:
        result = msgspec.structs.replace(result, variables=variables_for(table, run))
    return with_markdown_and_page(result, out, html) if out else result


def _validation(run: Path) -> Validation | None:
    stored = stored_validation(run)
    return msgspec.structs.replace(stored, run=run_name(run / stored.run)) if stored else None


def _require_posix() -> None:
    if os.name != "posix":
        raise InputError("tuning needs a Linux host with a GPU; `tune table` runs anywhere")
