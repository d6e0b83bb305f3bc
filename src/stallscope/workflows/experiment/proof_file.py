"""A proof's decisions, stored in its run. The comparison and the diagnosis are recomputed."""

import os
from pathlib import Path
from typing import Annotated

import msgspec

from stallscope.comparison.experiment_results import Proof, ProofStep, ProvedDiagnosis
from stallscope.comparison.metrics import Criterion
from stallscope.comparison.results import Comparison
from stallscope.comparison.verdict import compare_sides
from stallscope.diagnosis.findings import GainSource
from stallscope.diagnosis.results import Diagnosis, Finding
from stallscope.errors import InputError
from stallscope.run.experiment import (
    BASELINE,
    PROOF_FILE,
    PROOF_FOLDER,
    is_experiment,
    read_experiment,
)
from stallscope.run.private import open_private
from stallscope.run.stored import MAX_MANIFEST_BYTES
from stallscope.workflows.experiment.proof_steps import BEFORE, CONFIRMATION, steps_of, whole_trials
from stallscope.workflows.experiment.remedy_plans import WORKLOAD
from stallscope.workflows.experiment.runner import RunCache, normalised_path
from stallscope.workflows.pages import run_name

_Runs = Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]


class ProofRecord(msgspec.Struct, frozen=True):
    """Directories are relative to the run's."""

    steps: tuple[ProofStep, ...]
    command: str
    ending: str
    seconds: float
    before: _Runs
    after: _Runs

    def comparison(self, run: Path, run_cache: RunCache) -> Comparison | None:
        if self.before == self.after:
            return None
        a, b = (
            [run_cache.sample(normalised_path(run, n)) for n in side]
            for side in (self.before, self.after)
        )
        return compare_sides(a, b, Criterion(), ["setting"])

    def added_to(self, diagnosis: Diagnosis, run: Path, run_cache: RunCache) -> ProvedDiagnosis:
        proof = Proof(
            steps=tuple(
                msgspec.structs.replace(step, run=run_name(run / step.run)) for step in self.steps
            ),
            command=self.command,
            ending=self.ending,
            seconds=self.seconds,
            comparison=self.comparison(run, run_cache),
            after=run_cache.sample(normalised_path(run, self.after[-1])).diagnosis,
        )
        findings = tuple(map(self._with_measured_gain, diagnosis.findings))
        diagnosis = msgspec.structs.replace(diagnosis, findings=findings)
        return ProvedDiagnosis(**msgspec.structs.asdict(diagnosis), proof=proof)

    def _with_measured_gain(self, finding: Finding) -> Finding:
        """Only a trial from the server as it was diagnosed measures a finding's gain."""
        first_kept = next((step.run for step in self.steps if step.kept), None)
        runs = list(dict.fromkeys(step.run for step in self.steps))
        unchanged = runs[: runs.index(first_kept) + 1] if first_kept else runs
        tried = [
            (step.kept, step.measured.speedup)
            for step in self.steps
            if step.run in unchanged
            and step.measured
            and (step.cause, step.metric) == (finding.cause, "e2e_ms")
        ]
        if not tried:
            return finding
        return msgspec.structs.replace(
            finding, gain_source=GainSource.MEASURED, measured_speedup=max(tried)[1]
        )

    def store(self, run: Path) -> None:
        """For its owner alone, since it holds a command line."""
        text, file = msgspec.json.encode(self), run / PROOF_FILE
        draft = file.with_name(f".{PROOF_FILE}.{os.getpid()}")
        with open_private(draft, "xb") as stream:
            stream.write(text)
        draft.replace(file)


def with_stored_proof(diagnosis: Diagnosis, run: Path) -> Diagnosis:
    """A proof that cannot be read is a warning."""
    try:
        run_cache = RunCache()
        if (run / PROOF_FILE).exists():
            with (run / PROOF_FILE).open("rb") as file:
                proof_record = msgspec.json.decode(file.read(MAX_MANIFEST_BYTES), type=ProofRecord)
        else:
            proof_record = _from_experiments(run, run_cache)
        return proof_record.added_to(diagnosis, run, run_cache)
    except (OSError, ValueError, LookupError, RecursionError, InputError) as error:
        warnings = (*diagnosis.warnings, f"The proof cannot be read: {error}.")
        return msgspec.structs.replace(diagnosis, warnings=warnings)


def _from_experiments(run: Path, run_cache: RunCache) -> ProofRecord:
    """All but the command, for a run that was shared without it. Unfinished steps are left out."""

    def runs_of(folder: Path, variant: str) -> list[str]:
        trials = whole_trials(run_cache.analysis(folder), variant)
        return [os.path.relpath(folder / trial.runs[WORKLOAD], run) for trial in trials]

    steps: list[ProofStep] = []
    # They are one list until a change is kept.
    before = after = ["."]
    seconds, folders = 0.0, filter(is_experiment, (run / PROOF_FOLDER).iterdir())
    for folder in sorted(folders, key=lambda one: one.name.partition("-")[0].zfill(9)):
        manifest, trials = read_experiment(folder)
        if not manifest.is_done_by(trials):
            continue
        # Each experiment's first trial is one of the experiment before.
        seconds += sum(
            t.seconds for t in trials if not steps or (t.variant, t.repeat) != (BASELINE, 1)
        )
        after += runs_of(folder, BASELINE)
        if folder.name == CONFIRMATION:
            before += runs_of(folder, BEFORE)
            continue
        cause = folder.name.partition("-")[2]
        steps += (own := steps_of(run_cache.analysis(folder), cause, folder.relative_to(run)))
        after = next((runs_of(folder, step.change) for step in own if step.kept), after)
    sides = (tuple(dict.fromkeys(side)) for side in (before, after))
    return ProofRecord(tuple(steps), "", "not-stored", seconds, *sides)
