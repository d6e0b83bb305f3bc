"""Phrases and tables that the terminal and the page share."""

from collections.abc import Sequence

from stallscope.analysis.budget import BudgetLine
from stallscope.analysis.latency import Spread, StageResult
from stallscope.causes.results import Finding

_DIFFERENT = 1.15

STAGE_HEADINGS = ("Load", "OK", "Failed", "Tokens/s", "TTFT ms", "TPOT ms", "E2E ms", "Gap ms")
STAGE_NOTE = "Times are p50 / p99."


def printable(text: str) -> str:
    """Text from a server or a process must not move the cursor or recolour the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def prediction(finding: Finding) -> str:
    speedup = finding.predicted_speedup
    text = (
        f"Predicted: {speedup:.2f}x as fast "
        f"({finding.predicted_speedup_low:.2f} to {finding.predicted_speedup_high:.2f})"
    )
    if finding.predicted_ttft_speedup > _DIFFERENT * speedup:
        text += f", the first token {finding.predicted_ttft_speedup:.1f}x"
    if finding.speedup_after_other_fixes > _DIFFERENT * max(speedup, 1):
        text += f"; {finding.speedup_after_other_fixes:.2f}x once the other findings are fixed"
    return text + "."


def stage_row(stage: StageResult) -> tuple[str, ...]:
    if stage.rate_per_s:
        load = f"{stage.rate_per_s:g}/s" + (
            f", up to {stage.concurrency}" if stage.concurrency else ""
        )
    else:
        load = f"{stage.concurrency} at once"
    counts = (
        str(stage.requests.ok),
        str(stage.requests.failed),
        f"{stage.output_tokens_per_s:.1f}",
    )
    return (
        load,
        *counts,
        *map(_spread, (stage.ttft_ms, stage.tpot_ms, stage.e2e_ms, stage.chunk_gap_ms)),
    )


def budget_rows(budget: Sequence[BudgetLine], least_share: float) -> list[tuple[BudgetLine, float]]:
    total_s = sum(line.seconds for line in budget)
    return [
        (line, line.seconds / total_s) for line in budget if line.seconds >= least_share * total_s
    ]


def _spread(spread: Spread) -> str:
    if spread.p50 is None or spread.p99 is None:
        return "-"
    return " / ".join(f"{ms:.0f}" if ms >= 10 else f"{ms:.1f}" for ms in (spread.p50, spread.p99))
