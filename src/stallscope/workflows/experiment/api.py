"""The Python API of `experiment`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from stallscope.comparison.experiment_results import DryRun, Experiment
from stallscope.errors import InputError
from stallscope.experiments.estimates import dry_run as plan_only
from stallscope.experiments.reading import read_plan
from stallscope.load.options import PathLike
from stallscope.run.experiment import ExperimentManifest, is_experiment, read_experiment
from stallscope.run.writer import new_run_path
from stallscope.workflows.experiment.runner import (
    Announce,
    ExperimentRunner,
    RunCache,
    open_experiment,
)
from stallscope.workflows.experiment.trial import Client, check_variants
from stallscope.workflows.pages import with_markdown_and_page


def experiment(
    plan: PathLike,
    *,
    launch: Sequence[str] | None = None,
    out: PathLike | None = None,
    html: bool = True,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: PathLike | None = None,
    announce: Announce | None = None,
) -> Experiment:
    """Run the plan in the file `plan`, or resume it where it was interrupted.

    `launch` is the server's command, in place of the plan's. `announce` gets a line for each trial.
    """
    if os.name != "posix":
        raise InputError("an experiment can run only on Linux or macOS")
    checked, announce = read_plan(Path(plan), launch or ()), announce or (lambda line: None)
    trusted = os.fspath(ca_file) if ca_file else None
    client = Client(api_key, dict(headers or {}), trusted)
    manifest = checked.manifest()
    directory = Path(out or _unfinished(manifest) or new_run_path())
    check_variants(checked, client)
    doing = "Resuming in" if is_experiment(directory) else "Writing to"
    with open_experiment(directory, manifest):
        announce(f"{doing} {directory}")
        for _ in ExperimentRunner(checked, directory, client, announce).rounds():
            pass
    return analyse_experiment(directory, directory, html)


def dry_run(plan: PathLike, *, launch: Sequence[str] | None = None) -> DryRun:
    """Check the plan, and say what it would start and for how long. Nothing is contacted."""
    return plan_only(read_plan(Path(plan), launch or ()))


def analyse_experiment(
    directory: Path, out: Path | None, html: bool = True, run_cache: RunCache | None = None
) -> Experiment:
    result = (run_cache or RunCache()).judge(directory)
    return with_markdown_and_page(result, out, html) if out else result


def _unfinished(manifest: ExperimentManifest) -> Path | None:
    """The newest of the same plan, where runs go by default."""
    for directory in sorted(new_run_path().parent.glob("*"), reverse=True):
        with suppress(InputError):
            if is_experiment(directory):
                stored, trials = read_experiment(directory)
                if stored.digest == manifest.digest:
                    return None if stored.is_done_by(trials) else directory
    return None
