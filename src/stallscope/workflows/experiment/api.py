"""The Python API of `experiment`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from stallscope.comparison.experiment_results import DryRun, Experiment
from stallscope.errors import InputError
from stallscope.experiments.estimates import dry_run as plan_only
from stallscope.experiments.reading import read_plan
from stallscope.load.options import PathLike
from stallscope.run.experiment import is_experiment, read_experiment
from stallscope.workflows.experiment.runner import (
    Announce,
    ExperimentRunner,
    RunCache,
    open_experiment,
    unfinished_or_new,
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
    directory = Path(out or unfinished_or_new(manifest, _is_done))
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
    result = (run_cache or RunCache()).analysis(directory).judge()
    return with_markdown_and_page(result, out, html) if out else result


def _is_done(directory: Path) -> bool:
    manifest, trials = read_experiment(directory)
    return manifest.is_done_by(trials)
