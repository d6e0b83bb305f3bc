"""The main effect of each factor, and the interaction of each pair."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from stallscope.comparison.experiment_results import Effect
from stallscope.comparison.intervals import contrast
from stallscope.comparison.metrics import METRICS, Criterion
from stallscope.comparison.samples import RunSample
from stallscope.comparison.stages import CONFIDENCE, load_label, matching_stages
from stallscope.run.experiment import VariantSpec

# The labels of the levels that are on.
Cell = frozenset[str]


def find_effects(
    specs: Sequence[VariantSpec],
    runs: Mapping[str, Sequence[RunSample]],
    workload: str,
    criterion: Criterion,
) -> Iterator[Effect]:
    """`runs` has those of each variant whose speed counts, by its name."""
    cells = {frozenset(spec.levels.values()): spec for spec in specs if runs.get(spec.name)}
    metric = METRICS[criterion.metric]
    sign = 1 if metric.more_is_better else -1
    for kind, labels, weights in _contrasts(specs):
        if not weights.keys() <= cells.keys():
            continue
        for groups in matching_stages([runs[cells[cell].name] for cell in weights]):
            signed = [sign * weight for weight in weights.values()]
            if not (found := contrast(groups, signed, metric, CONFIDENCE)):
                continue
            low, high = (None if log is None else math.exp(log) for log in (found.low, found.high))
            yield Effect(
                speedup=math.exp(found.value),
                low=low,
                high=high,
                kind=kind,
                factors=labels,
                workload=workload,
                load=load_label(groups[0][0].stage),
                clear=bool(low and high and not low <= 1 <= high)
                and abs(found.value) > math.log1p(criterion.margin),
                bound=any(cells[cell].ablation for cell in weights),
            )


def _contrasts(
    specs: Sequence[VariantSpec],
) -> Iterator[tuple[str, tuple[str, ...], dict[Cell, int]]]:
    factor_of = {label: factor for spec in specs for factor, label in spec.levels.items()}
    last = {factor: label for label, factor in factor_of.items()}
    if len(last) < 2:
        return
    none: Cell = frozenset()
    for label, factor in factor_of.items():
        others = frozenset(other for name, other in last.items() if name != factor)
        yield "alone", (label,), {none | {label}: 1, none: -1}
        yield "after-others", (label,), {others | {label}: 1, others: -1}
    for a, b in itertools.combinations(factor_of, 2):
        if factor_of[a] != factor_of[b]:
            yield "interaction", (a, b), {none | {a, b}: 1, none | {a}: -1, none | {b}: -1, none: 1}
