"""A comparison's verdict in words."""

from collections.abc import Sequence

from stallscope.comparison.experiment_results import Speedup
from stallscope.comparison.metrics import Criterion
from stallscope.comparison.results import Ratio, StageComparison, Verdict

_HOPELESS_RUNS = 100


def change(ratio: Ratio) -> str:
    bounds = f" ({ratio.low - 1:+.1%} to {ratio.high - 1:+.1%})" if ratio.low and ratio.high else ""
    return f"{ratio.ratio - 1:+.1%}{bounds}"


def times(measured: Speedup) -> str:
    low, high = measured.low, measured.high
    return f"{measured.speedup:.2f}x" + (f" ({low:.2f} to {high:.2f})" if low and high else "")


def summary(
    verdict: Verdict,
    stages: Sequence[StageComparison],
    metrics: dict[str, Ratio],
    criterion: Criterion,
) -> str:
    name, margin = criterion.metric, f"{100 * criterion.margin:g}%"
    faster, slower = (_at(stages, wanted, name) for wanted in (Verdict.FASTER, Verdict.SLOWER))
    if faster and slower:
        return f"A trade-off: B is faster {faster}, but slower {slower}."
    if name not in metrics:
        return f"Inconclusive: a side has no {name}."
    overall = f"{name} {change(metrics[name])}"
    if verdict is Verdict.SAME:
        return f"B is the same as A, within {margin}: {overall}."
    if all(stage.verdict is verdict for stage in stages) and (faster or slower):
        return f"B is {verdict}: {overall}."
    if faster or slower:
        return f"B is {verdict} {faster or slower}; the other loads show no clear change."
    needed = max(stage.runs_needed or 0 for stage in stages)
    remedy = f"About {needed} runs a side, in turns, would settle it."
    if needed > _HOPELESS_RUNS:
        remedy += " A wider margin, longer runs or a quieter machine need fewer."
    return f"Inconclusive: {overall}, neither a clear change nor within {margin}. {remedy}"


def failures(stage: StageComparison) -> str:
    a, b = stage.failed
    return f"At {stage.load}, {b:.0%} of B's requests failed and {a:.0%} of A's."


def _at(stages: Sequence[StageComparison], verdict: Verdict, name: str) -> str:
    return " and ".join(
        f"at {stage.load}, {name} {change(stage.metrics[name])}"
        for stage in stages
        if stage.verdict is verdict
    )
