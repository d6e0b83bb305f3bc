"""Whether B is faster than A, and whether the two did the same work."""

from collections.abc import Collection, Iterator, Sequence
from statistics import geometric_mean

from stallscope.comparison import sentences
from stallscope.comparison.conditions import Difference, differences
from stallscope.comparison.explanation import build
from stallscope.comparison.failures import fails_more, failures_in
from stallscope.comparison.intervals import ASSUMED_SD, MIN_BLOCKS
from stallscope.comparison.metrics import Criterion, of_known
from stallscope.comparison.results import BudgetMove, Comparison, Ratio, StageComparison, Verdict
from stallscope.comparison.samples import RunSample, StageSample
from stallscope.comparison.stages import CONFIDENCE, compare_stage, judge, matching_stages

Side = Sequence[RunSample]

# Answers and prompts may be this much longer on one side and still be the same work.
SAME_ANSWERS, _SAME_PROMPTS = 1.05, 1.25
_WHOLE_REQUESTS = ("e2e_ms", "e2e_p99_ms")
_MIN_BUDGET_SHARE = 0.001
_CHANGED = {Verdict.FASTER, Verdict.SLOWER}


def compare_sides(a: Side, b: Side, criterion: Criterion, intended: Collection[str]) -> Comparison:
    matched = matching_stages([a, b])
    # Each further load is a further chance of a false alarm.
    confidence = 1 - (1 - CONFIDENCE) / len(matched)
    stages = tuple(compare_stage(one, other, criterion, confidence) for one, other in matched)
    differing = differences([run.conditions for run in a], [run.conditions for run in b], intended)
    failures = failures_in(a), failures_in(b)
    # A few at each load add up, unless B ran at loads that A did not.
    worse = any(stage.fails_more for stage in stages) or (
        {s.level for run in b for s in run.stages} <= {s.level for run in a for s in run.stages}
        and fails_more(failures[1], than=failures[0])
    )
    verdict, metrics = overall_verdict([stage.verdict for stage in stages]), _over_stages(stages)
    survivor_biased = worse or failures[1].failing or any(stage.withheld for stage in stages)
    summary = sentences.summary(verdict, stages, metrics, criterion)
    needed = max((stage.runs_needed or 0 for stage in stages), default=0) or None
    if survivor_biased:
        needed = None
        if not any(stage.verdict is Verdict.SLOWER for stage in stages):
            verdict, summary = Verdict.INCONCLUSIVE, sentences.SURVIVORS
    if summary != sentences.SURVIVORS and (
        unfair := next(_unfairness(matched, differing, criterion), None)
    ):
        verdict, summary, needed = Verdict.INCONCLUSIVE, f"{unfair} {summary}", None
    # A change that may be noise has no explanation.
    changed = judge("e2e_ms", metrics.get("e2e_ms"), criterion.margin) in _CHANGED
    explanation = build.explain(a, b, differing) if changed and not survivor_biased else ()
    why = build.sentence(explanation, differing) if criterion.metric == "e2e_ms" else ""
    return Comparison(
        verdict=verdict,
        summary=f"{sentences.failures(*failures, stages)} {summary} {why}".strip(),
        failures=failures,
        metric=criterion.metric,
        margin=criterion.margin,
        fails_more=worse,
        regression=worse or any(stage.verdict is Verdict.SLOWER for stage in stages),
        runs_needed=needed if verdict is Verdict.INCONCLUSIVE else None,
        a=tuple(run.diagnosis.run for run in a),
        b=tuple(run.diagnosis.run for run in b),
        metrics=metrics,
        stages=stages,
        budget=_budget_moves(a, b),
        explanation=explanation,
        unexplained_share=1 - sum(term.share for term in explanation),
        differences=differing,
        warnings=tuple(_warnings(a, b, stages, differing, criterion)),
    )


def overall_verdict(verdicts: Sequence[Verdict]) -> Verdict:
    seen = set(verdicts)
    if len(changed := seen & _CHANGED) == 1:
        return changed.pop()
    return Verdict.SAME if seen == {Verdict.SAME} else Verdict.INCONCLUSIVE


def _over_stages(stages: Sequence[StageComparison]) -> dict[str, Ratio]:
    """The stages of a run share its noise, so their errors are not assumed to cancel."""
    usable = [stage.metrics for stage in stages if stage.metrics]
    overall = {}
    for name in dict.fromkeys(name for metrics in usable for name in metrics):
        ratios = [metrics[name] for metrics in usable if name in metrics]
        columns = ([getattr(r, field) for r in ratios] for field in Ratio.__struct_fields__)
        ratio, low, high, a, b = (geometric_mean(c) if all(c) else 0.0 for c in columns)
        overall[name] = Ratio(ratio, low or None, high or None, a, b)
    return overall


def _unfairness(
    matched: list[list[list[StageSample]]],
    differing: Sequence[Difference],
    criterion: Criterion,
) -> Iterator[str]:
    """Why the two sides did not do the same work."""
    meant = any(d.intended and d.name.startswith(("load.", "real.")) for d in differing)
    for a, b in matched:
        if len({(s.stage.concurrency, s.stage.rate_per_s) for s in (*a, *b)}) > 1 and not meant:
            yield "The sides ran under different loads, so this is no fair comparison."
        if not (shared := min(len(sample.served) for sample in (*a, *b))):
            continue
        for column, limit, what in (
            ("tokens", SAME_ANSWERS, "answers"),
            ("prompt_tokens", _SAME_PROMPTS, "prompts"),
        ):
            one, other = (
                sum(of_known(getattr(s.served, column)[:shared]) for s in side) / len(side)
                for side in (a, b)
            )
            matters = what == "prompts" or criterion.metric in _WHOLE_REQUESTS
            if matters and not meant and max(one / other, other / one) > limit:
                yield (
                    f"A's {what} have {one:.0f} tokens and B's {other:.0f}, so this is no fair "
                    "comparison."
                )


def _budget_moves(a: Side, b: Side) -> tuple[BudgetMove, ...]:
    one, other = _budget_ms(a), _budget_ms(b)
    if not (one and other):
        return ()
    least_ms = _MIN_BUDGET_SHARE * max(sum(one.values()), sum(other.values()))
    moves = [
        BudgetMove(*key, one.get(key, 0.0), other.get(key, 0.0))
        for key in one | other
        if max(one.get(key, 0.0), other.get(key, 0.0)) > least_ms
    ]
    return tuple(sorted(moves, key=lambda move: -abs(move.b_ms - move.a_ms)))


def _budget_ms(side: Side) -> dict[tuple[str, str], float]:
    requests = sum(stage.requests.ok for run in side for stage in run.diagnosis.stages)
    each_ms: dict[tuple[str, str], float] = {}
    for line in (line for run in side for line in run.diagnosis.budget):
        key = str(line.phase), str(line.state)
        each_ms[key] = each_ms.get(key, 0.0) + 1000 * line.seconds / max(requests, 1)
    return each_ms


def side_effects(stages: Sequence[StageComparison], criterion: Criterion) -> Iterator[str]:
    """What is clearly worse at a load whose verdict does not say so."""
    for name in ("ttft_ms", "tpot_ms", "e2e_ms", "output_tokens_per_s"):
        worse = [
            stage
            for stage in stages
            if stage.verdict is not Verdict.SLOWER
            and not stage.withheld
            and judge(name, stage.metrics.get(name), criterion.margin) is Verdict.SLOWER
        ]
        if worse:
            change = sentences.change(worse[0].metrics[name])
            yield f"{name} is worse at {worse[0].load}: {change}."


def _warnings(
    a: Side,
    b: Side,
    stages: Sequence[StageComparison],
    differing: Sequence[Difference],
    criterion: Criterion,
) -> Iterator[str]:
    yield from (f"B's {effect}" for effect in side_effects(stages, criterion))
    if min(len(a), len(b)) == 1:
        yield (
            "One run a side cannot show the variation between restarts; the intervals come from "
            "blocks of these runs. `stallscope experiment` measures that too."
        )
        if any(len(s.served) < MIN_BLOCKS * s.width for run in (*a, *b) for s in run.stages):
            yield (
                f"A stage with under {MIN_BLOCKS} requests a stream is too short to show its "
                f"noise, so {ASSUMED_SD:.0%} is assumed."
            )
    elif not _are_interleaved(a, b):
        yield "One side ran wholly before the other, so the intervals allow for a drift."
    if others := [difference.name for difference in differing if not difference.intended]:
        yield f"These differ and were not named as intended: {', '.join(others)}."
    if any(len(run.stages) > len(stages) for run in (*a, *b)):
        yield "Loads that not every run has are left out."
    if any(run.diagnosis.cut_short for run in (*a, *b)):
        yield "A run was cut short; only its finished requests count."


def _are_interleaved(a: Side, b: Side) -> bool:
    one, other = ([run.stages[0].at_s for run in side] for side in (a, b))
    return max(one) > min(other) and max(other) > min(one)
