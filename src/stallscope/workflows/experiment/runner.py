"""Runs an experiment's schedule, resuming after the trials that its directory already has."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from statistics import fmean

import msgspec

from stallscope.comparison.experiment import ExperimentAnalysis
from stallscope.comparison.samples import RunSample, sample_run
from stallscope.errors import InputError, Interrupted
from stallscope.experiments.plan import Plan, Variant
from stallscope.run.documents import replace_file
from stallscope.run.experiment import (
    BASELINE,
    BisectManifest,
    ExperimentManifest,
    Trial,
    is_experiment,
    read_experiment,
    trial_file,
    write_trial,
)
from stallscope.run.manifest import MANIFEST_FILE
from stallscope.run.reader import read_run
from stallscope.run.stored import read_manifest
from stallscope.run.tuning import TuningManifest
from stallscope.run.writer import check_unused, new_run_path
from stallscope.units import counted
from stallscope.workflows.experiment.trial import Client, TrialRunner
from stallscope.workflows.pages import run_name

Announce = Callable[[str], None]

_SET_ASIDE = "set-aside"


class RunCache:
    """Analyses each stored run once."""

    def __init__(self) -> None:
        self.sample: Callable[[Path], RunSample] = cache(
            lambda path: sample_run(read_run(path), run_name(path))
        )

    def analysis(self, directory: Path) -> ExperimentAnalysis:
        def sample(name: str) -> RunSample:
            return self.sample(normalised_path(directory, name))

        return ExperimentAnalysis(run_name(directory), *read_experiment(directory), sample)


class ExperimentRunner:
    def __init__(self, plan: Plan, directory: Path, client: Client, announce: Announce) -> None:
        self._plan, self._directory = plan, directory
        self._client, self._announce = client, announce
        self._trials: list[Trial] = []

    def rounds(self) -> Iterator[int]:
        """Yields the number of each round when it is complete. The baseline's failure ends it."""
        stored = read_experiment(self._directory)[1]
        self._trials = [t for t in stored if not (t.variant == BASELINE and t.failure)]
        for repeat, variants in self._plan.schedule():
            for variant in filter(lambda one: self._is_due(one, repeat), variants):
                trial = self._try(variant, repeat)
                if trial.failure and trial.failure.stops_experiment(trial.variant):
                    return
            yield repeat

    def _is_due(self, variant: Variant, repeat: int) -> bool:
        own = [trial for trial in self._trials if trial.variant == variant.spec.name]
        return not any(trial.failure or trial.repeat == repeat for trial in own)

    def _try(self, variant: Variant, repeat: int) -> Trial:
        spec, directory = variant.spec, self._directory
        self._announce(f"Round {repeat}: {spec.name}{self._time_left()}")
        trial_runner = TrialRunner(self._plan, variant, repeat, directory, self._client)
        asked = sum(bool(trial.answers) for trial in self._trials if trial.variant == spec.name)
        try:
            self._move_aside([*trial_runner.files, trial_file(directory, spec, repeat)])
            trial = trial_runner.run(with_answers=asked < 1 + (spec.name == BASELINE))
            write_trial(directory, spec, trial)
        except KeyboardInterrupt:
            self._move_aside(trial_runner.files)
            raise Interrupted(directory) from None
        self._trials.append(trial)
        if trial.failure:
            self._announce(f"It failed in {trial.failure.phase}: {trial.failure.reason}")
        return trial

    def _time_left(self) -> str:
        if not (took_s := [trial.seconds for trial in self._trials if not trial.failure]):
            return ""
        repeats, failed = self._plan.repeats, {t.variant for t in self._trials if t.failure}
        done = sum(t.repeat <= repeats and t.variant not in failed for t in self._trials)
        due = repeats * (len(self._plan.variants()) - len(failed)) - done
        return f" (at most {counted(due, 'trial')} of about {fmean(took_s):.0f} s to go)"

    def _move_aside(self, paths: list[Path]) -> None:
        """What an unfinished trial left is kept, but must not be taken for a whole one."""
        if left := [path for path in paths if path.exists()]:
            (self._directory / _SET_ASIDE).mkdir(exist_ok=True)
            aside = Path(tempfile.mkdtemp(dir=self._directory / _SET_ASIDE))
            for path in left:
                path.rename(aside / "-".join(path.relative_to(self._directory).parts))


def unfinished_or_new(
    manifest: ExperimentManifest | TuningManifest | BisectManifest, is_done: Callable[[Path], bool]
) -> Path:
    """Where runs go by default: the newest of the same plan or search, unless that is done."""
    new = new_run_path()
    for run in sorted(new.parent.glob("*"), reverse=True):
        with suppress(InputError):
            stored = read_manifest(run, type(manifest))
            if (stored.command, stored.digest) == (manifest.command, manifest.digest):
                return new if is_done(run) else run
    return new


@contextmanager
def open_experiment(directory: Path, manifest: ExperimentManifest) -> Iterator[None]:
    """A new directory, or that of the same plan."""
    if not is_experiment(directory):
        check_unused(directory)
    elif read_experiment(directory)[0].digest != manifest.digest:
        raise InputError(f"{directory} holds an experiment with another plan; choose another --out")
    with locked_directory(directory, manifest):
        yield


@contextmanager
def locked_directory(directory: Path, manifest: msgspec.Struct) -> Iterator[None]:
    """Writes the manifest, and keeps other processes out with a lock on the directory."""
    import fcntl

    try:
        directory.mkdir(parents=True, exist_ok=True)
        handle = os.open(directory, os.O_RDONLY)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            replace_file(directory / MANIFEST_FILE, manifest)
            yield
        finally:
            os.close(handle)
    except BlockingIOError:
        raise InputError(f"another process is writing to {directory}") from None
    except OSError as error:
        raise InputError(f"cannot write to {directory}: {error.strerror}") from error


def normalised_path(directory: Path, relative: str) -> Path:
    return Path(os.path.normpath(directory / relative))
