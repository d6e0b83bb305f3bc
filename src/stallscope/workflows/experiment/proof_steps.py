"""What one experiment of a proof decided. It follows from the experiment's stored trials."""

from pathlib import Path

from stallscope.comparison import selection
from stallscope.comparison.experiment import ExperimentAnalysis
from stallscope.comparison.experiment_results import ProofStep
from stallscope.run.experiment import BASELINE, Trial
from stallscope.workflows.experiment.remedy_plans import WORKLOAD

# An experiment's folder is named NUMBER-CAUSE, but for the last, which has the first command again.
CONFIRMATION, BEFORE = "before-and-after", "before"


def steps_of(tried: ExperimentAnalysis, cause: str, run: Path) -> list[ProofStep]:
    """One for each change. `run` is the experiment's directory within the proof's run."""
    result = tried.judge()
    chosen, reasons = selection.choose(result, cured(tried, cause))
    return [
        ProofStep(
            cause=cause,
            change=variant.name,
            metric=result.metric,
            predicted_speedup=result.predicted_speedup,
            measured=variant.measured,
            kept=variant.name == chosen,
            reason=reasons[variant.name],
            run=run.as_posix(),
        )
        for variant in result.variants[1:]
    ]


def cured(tried: ExperimentAnalysis, cause: str) -> set[str]:
    variants = {trial.variant for trial in tried.trials}
    still_found = {
        variant
        for variant in variants
        for run in tried.runs(variant, WORKLOAD)
        if any(finding.cause == cause for finding in run.diagnosis.findings)
    }
    return variants - still_found if BASELINE in still_found else set()


def whole_trials(tried: ExperimentAnalysis, variant: str) -> list[Trial]:
    return [trial for trial in tried.trials if trial.variant == variant and not trial.failure]
