"""The documents of `experiment` and its dry run."""

import itertools
from collections.abc import Iterator
from datetime import timedelta

from stallscope.comparison.experiment_results import (
    DryRun,
    Effect,
    Experiment,
    Status,
    VariantResult,
)
from stallscope.comparison.results import Verdict
from stallscope.comparison.sentences import times
from stallscope.report.bars import intervals
from stallscope.report.document import Document, Section, Table, Text
from stallscope.report.results import comparison, next_steps
from stallscope.run.experiment import Standing

_FEW_VARIANTS = 4
_KINDS = {"alone": "alone", "after-others": "added to the others", "interaction": "interaction"}


def document(result: Experiment) -> Document:
    rows = [
        (v.name, str(v.trials), v.status, _speed(v), v.verdict or "-", *_checked(v))
        for v in result.variants
    ]
    speedup = f"Speedup in {result.metric}"
    headings = ("Variant", "Trials", "Status", speedup, "Verdict", "Settings", "Answers")
    few = len(result.variants) <= _FEW_VARIANTS
    notes = [line for variant in result.variants for line in _notes(variant, few)]
    speeds = [variant.measured for variant in result.variants]
    bars = intervals([(s.speedup, s.low, s.high) if s else None for s in speeds])
    table = Table(headings, rows, bars, "Slower, the same, faster")
    sections = [Section(f"Hypothesis: {result.hypothesis}", [table, *map(Text, notes)])]
    if result.effects:
        table = Table(("Effect", "Load", "Speedup", ""), list(map(_effect, result.effects)))
        sections.append(Section("Effects", [table]))
    counted = [v for v in result.variants[1:] if v.measured]
    counted = counted or [v for v in result.variants[1:] if v.status is Status.FAILING]
    shown = [v for v in counted if v.name == result.winner] or counted[-1:]
    for variant, (workload, found) in ((v, c) for v in shown for c in v.comparisons.items()):
        title = f"{workload}. " * (len(variant.comparisons) > 1)
        sections += comparison.sections(found, ("baseline", variant.name), title)
    unfinished = ["It is not complete; the same command goes on with it."] * (not result.complete)
    warnings = [*result.warnings, *unfinished]
    return Document(
        headline=result.summary,
        body=sections,
        warnings=warnings,
        next_steps=next_steps.sections(result),
        run=result.run,
    )


def dry_run_document(plan: DryRun) -> Document:
    rounds = itertools.groupby(plan.schedule, lambda trial: trial.repeat)
    order = [f"Round {n}: {', '.join(trial.variant for trial in trials)}" for n, trials in rounds]
    servers = {trial.variant: trial.command or trial.url for trial in plan.schedule}
    headline = f"{len(plan.schedule)} trials, in about {timedelta(seconds=round(plan.estimated_s))}"
    headline += f" if {' and '.join(plan.assumptions)}." if plan.assumptions else "."
    commands = [
        Text(f"{name}: {server}", "command", private=True) for name, server in servers.items()
    ]
    sections = [
        Section(f"Hypothesis: {plan.hypothesis}", commands),
        Section(f"Each trial runs {', '.join(plan.workloads)}", list(map(Text, order))),
    ]
    return Document(headline=headline, body=sections)


def _speed(variant: VariantResult) -> str:
    if not variant.measured:
        return "-"
    return "at most " * (variant.status is Status.BOUND) + times(variant.measured)


def _checked(variant: VariantResult) -> tuple[str, str]:
    """The least certain of the settings' checks, and the check of the answers."""
    standing = max((c.standing for c in variant.checks), key=list(Standing).index, default="-")
    return standing, variant.correctness.status if variant.correctness else "-"


def _notes(variant: VariantResult, in_full: bool) -> Iterator[str]:
    if variant.reason:
        yield f"{variant.name}: {variant.reason.rstrip('.')}."
    for workload, found in variant.comparisons.items() if variant.measured else ():
        if found.verdict is Verdict.INCONCLUSIVE and (in_full or not found.runs_needed):
            where = f", {workload}" * (len(variant.comparisons) > 1)
            yield f"{variant.name}{where}: {found.summary}"


def _effect(effect: Effect) -> tuple[str, ...]:
    return (
        f"{' with '.join(effect.factors)}, {_KINDS[effect.kind]}",
        f"{effect.workload}, {effect.load}",
        times(effect),
        ", ".join(["clear"] * effect.clear + ["a bound"] * effect.bound),
    )
