"""A watch as text."""

from rich.console import Console
from rich.text import Text

from stallscope.diagnosis.results import Finding
from stallscope.diagnosis.trace.results import TraceFinding
from stallscope.diagnosis.watch.analysis import span
from stallscope.diagnosis.watch.results import WatchDiagnosis
from stallscope.report import fleet, terminal, wording
from stallscope.report.sheets import Section, Sheet
from stallscope.signals.spread import Spread

_BRIEF_INCIDENTS = 5


def show_watch(result: WatchDiagnosis, console: Console) -> None:
    line = terminal._line
    line(console, heading(result), style="dim")
    line(console, result.verdict, style="bold")
    for rank, finding in enumerate(result.findings, 1):
        terminal.show_finding(rank, finding, cost(result, finding), console)
    if result.limit:
        line(console, f"Limit: {result.limit.kind}; {result.limit.evidence}.")
    console.print()
    if result.budget:
        console.print(terminal._budget(result))
        console.print()
    terminal._show_sections(sections(result, brief=True), result, console)
    terminal._show_warnings(result, console)
    console.print(Text(wording.printable(f"Run: {result.run}"), style="dim"), soft_wrap=True)


def heading(result: WatchDiagnosis) -> str:
    what = f"{result.model} at {result.url} ({result.engine})" if result.url else result.model
    return f"{what}, watched from {result.coverage.started}"


def sections(result: WatchDiagnosis, *, brief: bool) -> list[Section]:
    return [*_incidents(result, brief), *_traffic(result), *fleet.sections(result, brief=brief)]


def cost(result: WatchDiagnosis, finding: Finding | TraceFinding) -> str:
    return f"{finding.lost_share:.0%} of {result.basis}"


def _incidents(result: WatchDiagnosis, brief: bool) -> list[Section]:
    shown = sorted(result.incidents, key=lambda incident: -incident.lost_seconds)
    shown = sorted(shown[: _BRIEF_INCIDENTS if brief else None], key=lambda i: i.start_s)
    if not shown:
        return []
    sheet = Sheet(
        ("Began", "Lasted", "Seconds lost", "Cause", "Detail"),
        [
            (i.time, span(i.duration_s), f"{i.lost_seconds:,.1f}", i.cause, i.detail or "deleted")
            for i in shown
        ],
    )
    worst = max(shown, key=lambda incident: incident.lost_seconds)
    lines = [f"The costliest: {worst.evidence}", "`stallscope report DETAIL` explains that minute."]
    return [Section(f"Stalls ({len(shown)} of {result.coverage.incidents})", sheet, lines)]


def _traffic(result: WatchDiagnosis) -> list[Section]:
    if not (result.stages and result.stages[0].output_tokens):
        return []
    stage = result.stages[0]
    cells = {
        "Requests": f"{stage.requests.ok:,}",
        "Tokens/s": f"{stage.output_tokens_per_s:,.1f}",
        "TTFT": _latency(stage.ttft_ms),
        "TPOT": _latency(stage.tpot_ms),
        "E2E": _latency(stage.e2e_ms),
    }
    sheet = Sheet(tuple(cells), [tuple(cells.values())])
    return [Section("Traffic, as the engine counted it (mean ms)", sheet)]


def _latency(spread: Spread) -> str:
    if spread.mean is None:
        return "-"
    return f"{spread.mean:,.1f}" + (f" (p99 under {spread.p99:,.0f})" if spread.p99 else "")
