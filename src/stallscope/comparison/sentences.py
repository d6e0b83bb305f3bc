"""A comparison's verdict in words."""

from collections.abc import Sequence

from stallscope.comparison.experiment_results import Speedup
from stallscope.comparison.failures import SideFailures
from stallscope.comparison.metrics import Criterion
from stallscope.comparison.results import Ratio, StageComparison, Verdict
from stallscope.comparison.summary import REPEATS

_HOPELESS_RUNS = 100
SURVIVORS = "There is no verdict on speed, since the figures leave those requests out."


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
    if not needed:
        remedy = f"{REPEATS} runs a side, in turns, would measure the noise."
    if needed > _HOPELESS_RUNS:
        remedy += " A wider margin, longer runs or a quieter machine need fewer."
    return f"Inconclusive: {overall}, neither a clear change nor within {margin}. {remedy}"


def unfair(metric: str, stage: StageComparison, why: str, among_others: bool) -> str:
    where = f" at {stage.load}" * among_others
    return (
        f"Inconclusive{where}: {metric} {change(stage.metrics[metric])}, but {why}. "
        "If the demand was the same, say so with `--intended load`."
    )


def percent(share: float) -> str:
    """Never 0% for some, nor 100% for nearly all."""
    if 0 < share < 0.01:
        return f"{100 * share:.2g}%"
    return f"{min(share, 0.99) if share < 1 else 1:.0%}"


def failed(whose: str, side: SideFailures) -> str:
    """A clause. `whose` is a possessive, such as "B's"."""
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in side.kinds.items())
    counts = f"{side.failed:,} of {side.sent:,}" + f": {kinds}" * bool(kinds)
    clauses = [f"{percent(side.share)} of {whose} requests failed ({counts})"] * bool(side.failed)
    if side.unfinished:
        clauses.append(
            f"{side.unfinished:,} of {whose} {side.sent:,} requests were left unfinished"
        )
    clauses += [f"{whose} server stopped answering"] * side.server_gone
    return " and ".join(clauses) or f"none of {whose} requests failed"


def failures(a: SideFailures, b: SideFailures, stages: Sequence[StageComparison]) -> str:
    """The side with more comes first. Empty if every request succeeded."""
    if not (a.any or b.any):
        return ""
    sides = sorted((("B's", b), ("A's", a)), key=lambda s: (not s[1].any, -s[1].share))
    said = ", and ".join(failed(*side) for side in sides)
    worst = max(stages, key=lambda stage: max(stage.failed))
    if len(stages) > 1 and any(worst.failed):
        of_a, of_b = map(percent, worst.failed)
        said += f"; at {worst.load}, {of_b} of B's and {of_a} of A's"
    return f"{said}."


def _at(stages: Sequence[StageComparison], verdict: Verdict, name: str) -> str:
    return " and ".join(
        f"at {stage.load}, {name} {change(stage.metrics[name])}"
        for stage in stages
        if stage.verdict is verdict
    )
