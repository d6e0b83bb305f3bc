"""Whether B is faster than A, and whether the two did the same work."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from stallscope.comparison import sentences
from stallscope.comparison.conditions import Difference, differences, is_among
from stallscope.comparison.explanation import build
from stallscope.comparison.explanation.summaries import Summarised
from stallscope.comparison.failures import fails_more, failures_in
from stallscope.comparison.intervals import ASSUMED_SD, MIN_BLOCKS
from stallscope.comparison.metrics import RUNNING_PER_TOKEN, Criterion, of_known
from stallscope.comparison.results import (
    BudgetMove,
    Comparison,
    Explained,
    Ratio,
    StageComparison,
    Verdict,
)
from stallscope.comparison.samples import RunSample, StageSample
from stallscope.comparison.stages import CONFIDENCE, compare_stage, judge, matching_stages
from stallscope.comparison.summary import Lines
from stallscope.comparison.traffic import beyond_traffic

Side = Sequence[RunSample]
Matched = list[list[list[StageSample]]]

# Answers and prompts may be this much longer on one side and still be the same work.
SAME_ANSWERS, _SAME_PROMPTS = 1.05, 1.25
_WHOLE_REQUESTS = ("e2e_ms", "e2e_p99_ms")
_MIN_BUDGET_SHARE = 0.001
_CHANGED = {Verdict.FASTER, Verdict.SLOWER}


@dataclass(frozen=True)
class _Account:
    """`doubts` say why a stage lost its verdict. `why` is the sentence of the `explanation`."""

    stages: tuple[StageComparison, ...]
    differing: tuple[Difference, ...]
    budget: tuple[BudgetMove, ...]
    explanation: tuple[Explained, ...]
    why: str
    metric: str = "e2e_ms"
    doubts: Sequence[str] = ()
    unfair: str | None = None


def compare_sides(a: Side, b: Side, criterion: Criterion, intended: Collection[str]) -> Comparison:
    matched = matching_stages([a, b])
    # Each further load is a further chance of a false alarm.
    confidence = 1 - (1 - CONFIDENCE) / len(matched)
    stages = tuple(compare_stage(one, other, criterion, confidence) for one, other in matched)
    account_for = _of_summaries if a[0].stages[0].summary else _of_loads
    account = account_for((a, b), matched, stages, criterion, intended)
    stages, differing, doubts = account.stages, account.differing, list(account.doubts)
    failures = failures_in(a), failures_in(b)
    # A few at each load add up, unless B ran at loads that A did not.
    worse = any(stage.fails_more for stage in stages) or (
        {s.level for run in b for s in run.stages} <= {s.level for run in a for s in run.stages}
        and fails_more(failures[1], than=failures[0])
    )
    verdict, metrics = overall_verdict([stage.verdict for stage in stages]), _over_stages(stages)
    survivor_biased = worse or failures[1].failing or any(stage.withheld for stage in stages)
    summary = sentences.summary(verdict, stages, metrics, criterion)
    if doubts and verdict is Verdict.INCONCLUSIVE:
        summary = doubts.pop(0)
    needed = max((stage.runs_needed or 0 for stage in stages), default=0) or None
    if survivor_biased:
        needed = None
        if not any(stage.verdict is Verdict.SLOWER for stage in stages):
            verdict, summary = Verdict.INCONCLUSIVE, sentences.SURVIVORS
    if summary != sentences.SURVIVORS and account.unfair:
        verdict, summary, needed = Verdict.INCONCLUSIVE, f"{account.unfair} {summary}", None
    explanation = () if survivor_biased else account.explanation
    why = account.why if explanation and criterion.metric == account.metric else ""
    return Comparison(
        verdict=verdict,
        summary=f"{sentences.failures(*failures, stages)} {summary} {why}".strip(),
        failures=failures,
        metric=criterion.metric,
        margin=criterion.margin,
        fails_more=worse,
        regression=worse or any(stage.verdict is Verdict.SLOWER for stage in stages),
        runs_needed=needed if verdict is Verdict.INCONCLUSIVE else None,
        a=_names(a),
        b=_names(b),
        metrics=metrics,
        stages=stages,
        budget=account.budget,
        explanation=explanation,
        unexplained_share=1 - sum(term.share for term in explanation),
        explained_metric=account.metric,
        differences=differing,
        warnings=(*doubts, *_warnings(a, b, stages, differing, criterion)),
    )


def _names(side: Side) -> tuple[str, ...]:
    """A file may hold several results."""
    return tuple(dict.fromkeys(run.diagnosis.run for run in side))


def differences_between(a: Side, b: Side, intended: Collection[str]) -> tuple[Difference, ...]:
    return differences([run.conditions for run in a], [run.conditions for run in b], intended)


def _of_loads(
    sides: tuple[Side, Side],
    matched: Matched,
    stages: tuple[StageComparison, ...],
    criterion: Criterion,
    intended: Collection[str],
) -> _Account:
    differing, (a, b) = differences_between(*sides, intended), sides
    # A change that may be noise has no explanation.
    changed = judge("e2e_ms", _over_stages(stages).get("e2e_ms"), criterion.margin) in _CHANGED
    terms = build.explain(a, b, differing) if changed else ()
    budget = _budget_moves(_budget_ms(a), _budget_ms(b), _MIN_BUDGET_SHARE)
    why, unfair = build.sentence(terms, differing), _unfairness(matched, differing, criterion)
    return _Account(stages, differing, budget, terms, why, unfair=next(unfair, None))


def _of_summaries(
    sides: tuple[Side, Side],
    matched: Matched,
    stages: tuple[StageComparison, ...],
    criterion: Criterion,
    intended: Collection[str],
) -> _Account:
    """Of several loads, the one with the clearest change is explained."""
    meant = any(is_among(group, intended) for group in ("load", "real"))
    meant = meant or _is_other_work_meant(differences_between(*sides, intended))
    judged = [
        (stage, "") if meant else beyond_traffic(stage, a, b, criterion)
        for stage, (a, b) in zip(stages, matched, strict=True)
    ]
    several, stages = len(stages) > 1, tuple(stage for stage, _ in judged)
    doubts = [sentences.unfair(criterion.metric, s, why, several) for s, why in judged if why]
    stage, pair = max(zip(stages, matched, strict=True), key=lambda s: _clarity(s[0], criterion))
    own = {id(sample) for side in pair for sample in side}
    a, b = ([run for run in side if id(run.stages[0]) in own] for side in sides)
    both, differing = Summarised(a, b, criterion.metric), differences_between(a, b, intended)
    changed = judge(both.metric, stage.metrics.get(both.metric), criterion.margin) in _CHANGED
    terms = both.explain(differing) if changed else ()
    # A verdict that stands beyond the traffic is not put down to it.
    stands = stage.verdict in _CHANGED and not meant
    told = [term for term in terms if not (stands and build.is_traffic(term))]
    why = build.sentence(told, differing, f" at {stage.load}" * several)
    budget = _budget_moves(both.budgets[0], both.budgets[1])
    return _Account(stages, differing, budget, terms, why, both.metric, doubts)


def _clarity(stage: StageComparison, criterion: Criterion) -> tuple[bool, float]:
    timed = stage.metrics.get(criterion.metric)
    return stage.verdict in _CHANGED, abs(math.log(timed.ratio)) if timed else 0.0


def _is_other_work_meant(differing: Sequence[Difference]) -> bool:
    return any(d.intended and d.name.startswith(("load.", "real.")) for d in differing)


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
    matched: Matched,
    differing: Sequence[Difference],
    criterion: Criterion,
) -> Iterator[str]:
    """Why the two sides did not do the same work."""
    meant = _is_other_work_meant(differing)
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


def _budget_moves(one: Lines, other: Lines, least_share: float = 0.0) -> tuple[BudgetMove, ...]:
    if not (one and other):
        return ()
    least_ms = least_share * max(sum(one.values()), sum(other.values()))
    moves = [
        BudgetMove(*key, one.get(key, 0.0), other.get(key, 0.0))
        for key in one | other
        if max(one.get(key, 0.0), other.get(key, 0.0)) > least_ms
    ]
    return tuple(sorted(moves, key=lambda move: -abs(move.b_ms - move.a_ms)))


def _budget_ms(side: Side) -> Lines:
    requests = sum(stage.requests.ok for run in side for stage in run.diagnosis.stages)
    each_ms: Lines = {}
    for line in (line for run in side for line in run.diagnosis.budget):
        key = str(line.phase), str(line.state)
        each_ms[key] = each_ms.get(key, 0.0) + 1000 * line.seconds / max(requests, 1)
    return each_ms


def side_effects(stages: Sequence[StageComparison], criterion: Criterion) -> Iterator[str]:
    """What is clearly worse at a load whose verdict does not say so."""
    for name in ("ttft_ms", "tpot_ms", "e2e_ms", "output_tokens_per_s", RUNNING_PER_TOKEN):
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
    if others := [difference.name for difference in differing if not difference.intended]:
        yield f"These differ and were not named as intended: {', '.join(others)}."
    if a[0].stages[0].summary:
        return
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
    if any(len(run.stages) > len(stages) for run in (*a, *b)):
        yield "Loads that not every run has are left out."
    if any(run.diagnosis.cut_short for run in (*a, *b)):
        yield "A run was cut short; only its finished requests count."


def _are_interleaved(a: Side, b: Side) -> bool:
    one, other = ([run.stages[0].at_s for run in side] for side in (a, b))
    return max(one) > min(other) and max(other) > min(one)
