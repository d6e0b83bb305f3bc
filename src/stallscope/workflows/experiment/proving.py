"""`diagnose --prove`: tries each remedy, keeps what helps, and diagnoses the winner again."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from stallscope.comparison import selection
from stallscope.comparison.experiment import ExperimentAnalysis
from stallscope.comparison.experiment_results import ProofStep, ProvedDiagnosis
from stallscope.comparison.results import Verdict
from stallscope.diagnosis.findings import Remedy
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.diagnosis.results import Diagnosis
from stallscope.experiments.commands import shell_line
from stallscope.experiments.plan import Level, Plan
from stallscope.experiments.writing import UNWRITABLE, write_plan
from stallscope.run.documents import replace_file
from stallscope.run.experiment import BASELINE, PROOF_FOLDER, Answer, Change, Trial, write_trial
from stallscope.run.manifest import MANIFEST_FILE
from stallscope.run.reader import read_run
from stallscope.workflows.experiment.proof_file import ProofRecord
from stallscope.workflows.experiment.proof_steps import (
    BEFORE,
    CONFIRMATION,
    cured,
    steps_of,
    whole_trials,
)
from stallscope.workflows.experiment.remedy_plans import WORKLOAD, DiagnosedSetup
from stallscope.workflows.experiment.runner import (
    Announce,
    ExperimentRunner,
    RunCache,
    normalised_path,
    open_experiment,
)
from stallscope.workflows.experiment.trial import Client

_MAX_ROUNDS = 6


@dataclass(frozen=True)
class CommandRuns:
    """A server command with all its runs. `trial_s` is what one more would take."""

    setup: DiagnosedSetup
    runs: tuple[Path, ...]
    answers: tuple[Answer, ...]
    trial_s: float


class Prover:
    def __init__(
        self,
        first: CommandRuns,
        directory: Path,
        client: Client,
        budget_s: float,
        announce: Announce,
    ) -> None:
        self._started = time.monotonic() - first.trial_s
        self._deadline = self._started + budget_s
        self._directory, self._client, self._announce = directory / PROOF_FOLDER, client, announce
        self._run = directory
        self._first = self._best = first
        self._run_cache = RunCache()
        self._steps: list[ProofStep] = []
        self._tried: set[tuple[str, ...]] = set()

    def prove(self, diagnosis: Diagnosis) -> ProvedDiagnosis:
        ending = "nothing-left"
        try:
            while remedy := next(self._untried_remedies(), None):
                if not self._has_time_for(len(remedy.changes)):
                    ending = "out-of-time"
                    break
                self._test(remedy)
                self._stored("unfinished")
            self._confirm()
        except KeyboardInterrupt:
            ending = "interrupted"
        return self._stored(ending).added_to(diagnosis, self._run, self._run_cache)

    def _stored(self, ending: str) -> ProofRecord:
        """After each step too, since nothing else holds the command if the process is killed."""
        proof_record = self._proof_record(ending)
        with suppress(*UNWRITABLE):
            proof_record.store(self._run)
        return proof_record

    def _proof_record(self, ending: str) -> ProofRecord:
        before, after = (
            tuple(os.path.relpath(run, self._run) for run in runs_so_far.runs)
            for runs_so_far in (self._first, self._best)
        )
        command = shell_line(self._best.setup.command, self._best.setup.secrets)
        took_s = time.monotonic() - self._started
        return ProofRecord(tuple(self._steps), command, ending, took_s, before, after)

    def _confirm(self) -> None:
        """After several steps the first runs are old, and the machine may have drifted since."""
        if sum(step.kept for step in self._steps) < 2:
            return
        so_far = self._proof_record("").comparison(self._run, self._run_cache)
        first, best = self._first, self._best
        if so_far and so_far.verdict is Verdict.INCONCLUSIVE and self._has_time_for(3):
            self._announce("Comparing with the first command again")
            level = Level(BEFORE, BEFORE, command=first.setup.command)
            plan = best.setup.plan_for(Remedy(BEFORE, (), 1.0), self._latest())
            directory = self._directory / CONFIRMATION
            tried = self._run_experiment(replace(plan, factors=[[level]], repeats=2), directory)
            self._first = _with_runs(first, directory, tried, BEFORE)
            self._best = _with_runs(best, directory, tried, BASELINE)

    def _latest(self) -> Diagnosis:
        return self._run_cache.sample(self._best.runs[-1]).diagnosis

    def _has_time_for(self, trials: int) -> bool:
        return time.monotonic() + trials * self._best.trial_s <= self._deadline

    def _untried_remedies(self) -> Iterator[Remedy]:
        setup = self._best.setup
        for remedy in self._remedies():
            variants = setup.plan_for(remedy, self._latest()).variants()[1:]
            pairs = zip(remedy.changes, variants, strict=True)
            if new := tuple(c for c, v in pairs if tuple(sorted(v.command)) not in self._tried):
                yield msgspec.structs.replace(remedy, changes=new)

    def _remedies(self) -> Iterator[Remedy]:
        """The findings' own, then all of them together, and then the untested settings."""
        setup, runs = self._best.setup, self._best.runs
        diagnoses = [self._run_cache.sample(run).diagnosis for run in runs]
        found = {
            r.cause: r
            for diagnosis in diagnoses
            for r in map(setup.without_no_ops, diagnosis.remedies)
        }
        wanted = [r for r in found.values() if r.changes and selection.is_wanted(r, diagnoses[-1])]
        wanted.sort(key=lambda remedy: -remedy.predicted_speedup)
        yield from wanted
        if len(wanted) > 1:
            together = sum((remedy.changes[0] for remedy in wanted), Change())
            yield Remedy("together", (together,), diagnoses[-1].joint_speedup or 1.0)
        yield from map(setup.without_no_ops, Analysis(read_run(runs[-1]), "").untested_settings())

    def _test(self, remedy: Remedy) -> None:
        best, number = self._best, len({step.run for step in self._steps}) + 1
        plan = replace(best.setup.plan_for(remedy, self._latest()), repeats=_MAX_ROUNDS)
        self._tried |= {tuple(sorted(variant.command)) for variant in plan.variants()}
        directory = self._directory / f"{number}-{remedy.cause}"
        self._announce(f"Testing {remedy.cause}, predicted at {remedy.predicted_speedup:.2f}x")
        tried = self._run_experiment(plan, directory)
        with suppress(*UNWRITABLE):
            write_plan(plan, directory / "plan.toml", best.setup.secrets)
        steps = steps_of(tried, remedy.cause, directory.relative_to(self._run))
        self._steps += steps
        chosen = next((step.change for step in steps if step.kept), None)
        self._best = _with_runs(best, directory, tried, BASELINE)
        self._first = self._best if best is self._first else self._first
        if winner := next((v for v in plan.variants() if v.spec.name == chosen), None):
            self._announce(f"Kept {chosen}")
            fresh = CommandRuns(replace(best.setup, command=winner.command), (), (), 0.0)
            self._best = _with_runs(fresh, directory, tried, winner.spec.name)

    def _run_experiment(self, plan: Plan, directory: Path) -> ExperimentAnalysis:
        """The latest run of the best command so far is the baseline's first."""
        best, manifest = self._best, plan.manifest()
        runner = ExperimentRunner(plan, directory, self._client, self._announce)
        with open_experiment(directory, manifest):
            runs = {WORKLOAD: os.path.relpath(best.runs[-1], directory)}
            first = Trial(
                variant=BASELINE, repeat=1, seconds=best.trial_s, runs=runs, answers=best.answers
            )
            write_trial(directory, manifest.variants[0], first)
            for rounds in runner.rounds():
                so_far = self._run_cache.analysis(directory)
                settled = selection.is_settled(
                    so_far.judge(), cured(so_far, plan.factors[0][0].factor), rounds
                )
                if settled or not self._has_time_for(len(manifest.variants)):
                    replace_file(
                        directory / MANIFEST_FILE, replace(plan, repeats=rounds).manifest()
                    )
                    break
        return self._run_cache.analysis(directory)


def _with_runs(
    runs_so_far: CommandRuns, directory: Path, tried: ExperimentAnalysis, variant: str
) -> CommandRuns:
    if not (own := whole_trials(tried, variant)):
        return runs_so_far
    runs = [normalised_path(directory, trial.runs[WORKLOAD]) for trial in own]
    return replace(
        runs_so_far,
        runs=tuple(dict.fromkeys([*runs_so_far.runs, *runs])),
        answers=own[0].answers,
        trial_s=own[-1].seconds,
    )
