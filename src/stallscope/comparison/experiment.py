"""What an experiment's trials say of its variants and its hypothesis."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from stallscope.comparison import agreement
from stallscope.comparison.effects import find_effects
from stallscope.comparison.experiment_results import (
    Effect,
    Experiment,
    Speedup,
    Status,
    VariantResult,
)
from stallscope.comparison.failures import failures_in
from stallscope.comparison.metrics import METRICS, Criterion, criterion_of
from stallscope.comparison.results import Comparison, Verdict
from stallscope.comparison.samples import RunSample
from stallscope.comparison.sentences import failed, times
from stallscope.comparison.took_effect import check_settings, intended_conditions
from stallscope.comparison.verdict import compare_sides, overall_verdict, side_effects
from stallscope.run.experiment import BASELINE, ExperimentManifest, Standing, Trial, VariantSpec
from stallscope.units import counted

# A prediction within this factor of the interval counts as confirmed.
_PREDICTION_TOLERANCE = 1.1
_MAX_NAMED = 4


@dataclass(frozen=True)
class ExperimentAnalysis:
    """`sample` gives a run by the directory that its trial names."""

    name: str
    manifest: ExperimentManifest
    trials: Sequence[Trial]
    sample: Callable[[str], RunSample]

    def judge(self) -> Experiment:
        manifest = self.manifest
        variants = tuple(map(self._variant, manifest.variants))
        counted = [v.name for v in variants if v.status in (Status.RESULT, Status.BOUND)]
        effects = tuple(
            effect
            for workload in manifest.workloads
            for effect in find_effects(
                manifest.variants,
                {variant: self.runs(variant, workload) for variant in counted},
                workload,
                self._criterion,
            )
        )
        winners = [v for v in variants if v.status is Status.RESULT and v.verdict is Verdict.FASTER]
        winner = _fastest(winners)
        outcome, sentence = self._hypothesis(variants)
        sentences = [
            *_failures(variants),
            sentence,
            *_interactions(effects),
            *_best(winner, sentence),
        ]
        fatal = (
            f"{v.name} failed: {v.failure.reason}"
            for v in variants
            if v.failure and v.failure.stops_experiment(v.name)
        )
        return Experiment(
            run=self.name,
            hypothesis=manifest.hypothesis,
            predicted_speedup=manifest.predicted_speedup,
            metric=manifest.metric,
            outcome=outcome,
            summary=" ".join(sentences),
            winner=winner.name if winner else None,
            complete=manifest.is_done_by(self.trials),
            error=next(fatal, None),
            variants=variants,
            effects=effects,
            warnings=tuple(_warnings(variants, self._criterion)),
        )

    def runs(self, variant: str, workload: str) -> list[RunSample]:
        whole = (t for t in self.trials if t.variant == variant and not t.failure)
        return [self.sample(t.runs[workload]) for t in whole if workload in t.runs]

    @property
    def _criterion(self) -> Criterion:
        return criterion_of(self.manifest.metric, 100 * self.manifest.margin)

    def _variant(self, spec: VariantSpec) -> VariantResult:
        trials = [trial for trial in self.trials if trial.variant == spec.name]
        failure = next((trial.failure for trial in trials if trial.failure), None)
        result = VariantResult(
            name=spec.name, status=Status.RESULT, reason=None, trials=len(trials), failure=failure
        )
        own, base = (self.runs(name, self.manifest.workloads[0]) for name in (spec.name, BASELINE))
        if failure:
            reason = f"{'out of memory' if failure.out_of_memory else 'failed'} in {failure.phase}"
            return replace(result, status=Status.FAILED, reason=f"{reason}: {failure.reason}")
        if own:
            runs = (self.runs(spec.name, name) for name in self.manifest.workloads)
            result = replace(result, failures=failures_in(*runs))
        if not (own and base):
            return replace(result, status=Status.NOT_RUN)
        if spec.name == BASELINE:
            return _failing(result) if result.failures and result.failures.failing else result
        asked = [t.answers for t in self.trials if t.variant == BASELINE and t.answers]
        result = replace(
            result,
            checks=check_settings(spec, trials, own[0], base[0]),
            correctness=agreement.agreement(
                asked, next((t.answers for t in trials if t.answers), ())
            ),
            comparisons={
                name: compare_sides(a, b, self._criterion, intended_conditions(spec, b[0]))
                for name in self.manifest.workloads
                if (a := self.runs(BASELINE, name)) and (b := self.runs(spec.name, name))
            },
        )
        return _rated(result, spec)

    def _hypothesis(self, variants: Sequence[VariantResult]) -> tuple[str, str]:
        """It is about all the factors together, at the best of their levels."""
        specs, predicted = self.manifest.variants, self.manifest.predicted_speedup
        every = max(len(spec.levels) for spec in specs)
        tested = [v for v, spec in zip(variants, specs, strict=True) if len(spec.levels) == every]
        if not (best := _fastest(tested)) or not (measured := best.measured):
            why = tested[0].reason or "it has not run"
            return "open", f"The hypothesis is open: {tested[0].name} gave no result ({why})."
        figures = f"{best.name} gives {times(measured)}, and {predicted:.2f}x was predicted."
        if best.status is Status.BOUND:
            figures += " It skips work, so that is a bound."
        margin = 1 + self._criterion.margin
        expected = Verdict.FASTER if predicted > margin else Verdict.SAME
        expected = Verdict.SLOWER if predicted < 1 / margin else expected
        low, high = (
            (measured.low or 0) / _PREDICTION_TOLERANCE,
            (measured.high or float("inf")) * _PREDICTION_TOLERANCE,
        )
        if best.verdict is expected and low <= predicted <= high:
            return "confirmed", f"The hypothesis is confirmed: {figures}"
        if best.verdict is expected:
            size = "larger" if (predicted < low) == (expected is Verdict.FASTER) else "smaller"
            return size, f"The effect is real, but {size} than predicted: {figures}"
        if best.verdict is Verdict.INCONCLUSIVE and low <= predicted <= high:
            return "open", f"The hypothesis is open: {figures}"
        return "refuted", f"The hypothesis is refuted: {figures}"


def speedup_of(comparison: Comparison) -> Speedup | None:
    if not (found := comparison.metrics.get(comparison.metric)):
        return None
    if METRICS[comparison.metric].more_is_better:
        return Speedup(found.ratio, found.low, found.high)
    return Speedup(1 / found.ratio, found.high and 1 / found.high, found.low and 1 / found.low)


def _rated(result: VariantResult, spec: VariantSpec) -> VariantResult:
    if ignored := [check for check in result.checks if check.standing is Standing.IGNORED]:
        reason = f"{ignored[0].setting} did not take effect: {ignored[0].evidence}"
        return replace(result, status=Status.NOT_APPLIED, reason=reason)
    if result.correctness and result.correctness.status == agreement.WRONG and not spec.ablation:
        reason = f"its answers differ: {result.correctness.reason}"
        return replace(result, status=Status.WRONG, reason=reason)
    comparisons = list(result.comparisons.values())
    if any(each.failures[1].failing or each.fails_more for each in comparisons):
        return _failing(result)
    result = replace(result, status=Status.BOUND if spec.ablation else Status.RESULT)
    if any(stage.withheld for each in comparisons for stage in each.stages):
        reason = "failed requests leave its speed against the baseline unknown"
        return replace(result, verdict=Verdict.INCONCLUSIVE, reason=reason)
    verdict = overall_verdict([comparison.verdict for comparison in comparisons])
    if verdict is Verdict.FASTER and any(comparison.regression for comparison in comparisons):
        verdict = Verdict.INCONCLUSIVE
    result = replace(result, verdict=verdict, measured=speedup_of(comparisons[0]))
    return replace(result, reason="it skips real work") if spec.ablation else result


def _failing(result: VariantResult) -> VariantResult:
    reason = failed("its", result.failures) if result.failures else None
    return replace(result, status=Status.FAILING, reason=reason)


def _failures(variants: Sequence[VariantResult]) -> Iterator[str]:
    """One sentence, with those that have no speed first."""
    clauses = [
        f"{v.name} failed under load" for v in variants if v.failure and v.failure.phase == "load"
    ]
    some = [(v.name, v.failures) for v in variants if v.failures and v.failures.any]
    some.sort(key=lambda pair: (not pair[1].failing, -pair[1].share))
    clauses += [failed(f"{name}'s", failures) for name, failures in some]
    if clauses:
        left = len(clauses) - _MAX_NAMED
        more = [f"{counted(left, 'more variant')} had failures"] * (left > 0)
        yield f"{'; '.join(clauses[:_MAX_NAMED] + more)}."


def _fastest(variants: Sequence[VariantResult]) -> VariantResult | None:
    timed = [(variant.measured.speedup, variant) for variant in variants if variant.measured]
    return max(timed, key=lambda pair: pair[0])[1] if timed else None


def _interactions(effects: Sequence[Effect]) -> Iterator[str]:
    alone = {(e.factors[0], e.workload, e.load): e.speedup for e in effects if e.kind == "alone"}
    clear = {e.factors: e for e in effects if e.kind == "interaction" and e.clear}
    for (a, b), effect in clear.items():
        one, other = (alone[label, effect.workload, effect.load] for label in (a, b))
        yield (
            f"{a} and {b} interact: {one:.2f}x and {other:.2f}x alone, but "
            f"{one * other * effect.speedup:.2f}x together."
        )


def _best(winner: VariantResult | None, sentences: str) -> Iterator[str]:
    if winner and winner.measured and f": {winner.name} gives" not in sentences:
        yield f"The fastest result is {winner.name}, at {times(winner.measured)}."


def _warnings(variants: Sequence[VariantResult], criterion: Criterion) -> Iterator[str]:
    for variant in variants:
        if variant.status is not Status.RESULT or not variant.correctness:
            continue
        if variant.correctness.status == agreement.UNCHECKED:
            yield f"The answers of {variant.name} were not checked: {variant.correctness.reason}."
        for comparison in variant.comparisons.values():
            yield from (
                f"With {variant.name}, {e}" for e in side_effects(comparison.stages, criterion)
            )
        for check in variant.checks:
            if check.standing is Standing.UNSEEN:
                yield f"Whether {check.setting} took effect is not known: {check.evidence}."
