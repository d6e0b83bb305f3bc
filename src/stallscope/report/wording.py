"""Phrases and tables that the terminal and the page share."""

from collections.abc import Sequence

from stallscope.diagnosis.results import Finding, Profile
from stallscope.diagnosis.trace.results import TraceFinding
from stallscope.report.plain import printable as printable
from stallscope.run.manifest import RequestClass
from stallscope.timeline.budget import BudgetLine

_DIFFERENT = 1.15


def finding_heading(finding: Finding | TraceFinding) -> str:
    if isinstance(finding, Finding):
        return ", ".join(filter(None, (f"{finding.lost_share:.0%} of request time", finding.where)))
    if finding.lost_share < (1 - 1 / finding.predicted_speedup) / 4:
        return "its time is counted under another finding"
    return f"{finding.lost_share:.0%} of the time"


def distortion(profile: Profile) -> str:
    if not profile.slowdown:
        return "The profiled requests were too short to tell how far profiling slowed them."
    return (
        f"Profiling took TPOT from {profile.tpot_ms:.3g} to {profile.profiled_tpot_ms:.3g} ms "
        f"({profile.slowdown - 1:+.0%}). The figures above are without it."
    )


def explanation(finding: Finding | TraceFinding) -> list[str]:
    named = finding.culprit is None or finding.culprit in finding.evidence + finding.advice
    named |= isinstance(finding, TraceFinding)
    return [finding.evidence, *[f"Culprit: {finding.culprit}."] * (not named), finding.advice]


def prediction(finding: Finding | TraceFinding) -> str:
    speedup = finding.predicted_speedup
    text = (
        f"Predicted: {speedup:.2f}x as fast "
        f"({finding.predicted_speedup_low:.2f} to {finding.predicted_speedup_high:.2f})"
    )
    if isinstance(finding, Finding) and finding.predicted_ttft_speedup > _DIFFERENT * speedup:
        text += f", the first token {finding.predicted_ttft_speedup:.1f}x"
    if finding.speedup_after_other_fixes > _DIFFERENT * max(speedup, 1):
        text += f"; {finding.speedup_after_other_fixes:.2f}x once the other findings are fixed"
    return text + "."


def request_class(spec: RequestClass) -> str:
    parts = [
        f"{spec.dataset.name} ({spec.dataset.rows} rows)"
        if spec.dataset
        else f"{spec.endpoint}, {spec.input_tokens} tokens in",
        f"{spec.output_tokens} out" if spec.output_tokens else "",
        f"{spec.prefixes} prefix(es) of {spec.prefix_tokens}" if spec.prefix_tokens else "",
        f"{spec.turns} turns, {spec.think_s:g} s apart" if spec.turns > 1 else "",
        *(name if value is None else f"{name} {value:g}" for name, value in spec.sampling.items()),
    ]
    return ", ".join(filter(None, parts))


def budget_rows(budget: Sequence[BudgetLine], least_share: float) -> list[tuple[BudgetLine, float]]:
    total_s = sum(line.seconds for line in budget)
    return [
        (line, line.seconds / total_s) for line in budget if line.seconds >= least_share * total_s
    ]
