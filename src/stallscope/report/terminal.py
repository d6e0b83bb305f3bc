"""A result as text."""

from collections.abc import Iterator, Sequence
from typing import Literal

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from stallscope.diagnosis.results import Diagnosis, Finding, Measurement
from stallscope.diagnosis.trace.results import TraceDiagnosis, TraceFinding
from stallscope.report import experiment, fleet, glossary, inside, sheets, trace, wording
from stallscope.report.document import Document
from stallscope.report.wording import printable

_BAR_WIDTH = 30
_LEAST_SHARE = 0.005


def show(result: Measurement | TraceDiagnosis, console: Console) -> None:
    if isinstance(result, TraceDiagnosis):
        _show_trace(result, console)
    else:
        _show_load(result, console)
    _show_warnings(result, console)
    if isinstance(result, Diagnosis) and (next_steps := experiment.next_steps(result)):
        console.print()
        _print_sections(next_steps, console)
    _show_run(result.run, console)


def show_document(document: Document, run: str | None, console: Console) -> None:
    _line(console, document.headline, style="bold")
    console.print()
    _print_sections(document.sections, console)
    _show_warnings(document, console)
    if run:
        _show_run(run, console)


def _show_run(run: str, console: Console) -> None:
    console.print(Text(printable(f"Run: {run}"), style="dim"), soft_wrap=True)


def _show_trace(result: TraceDiagnosis, console: Console) -> None:
    _line(console, trace.heading(result), style="dim")
    show_verdict(result, console)
    console.print()
    _show_sections(trace.sections(result, brief=True), result, console)


def _show_load(result: Measurement, console: Console) -> None:
    _line(console, _heading(result), style="dim")
    if not isinstance(result, Diagnosis) and (failed := sheets.failures(result)):
        _line(console, failed, style="bold red")
    for sheet in sheets.sheets(result) if result.stages else ():
        console.print(_table(sheet))
        console.print()
    for note in sheets.notes(result):
        _line(console, note, style="dim")
    if result.slo:
        _line(console, sheets.slo_sentence(result.slo), style="bold")
    if isinstance(result, Diagnosis):
        console.print()
        show_verdict(result, console)
        _show_details(result, console)
    elif result.hosts:
        console.print()
        _print_sections(fleet.sections(result, brief=True), console)
    if isinstance(result, Diagnosis) and result.profile:
        console.print()
        _line(console, f"The engine's profile. {wording.distortion(result.profile)}", style="bold")
        _show_trace(result.profile.trace, console)
        _show_warnings(result.profile.trace, console)


def _heading(result: Measurement) -> str:
    where = f"at {result.url}" if result.url else ""
    return " ".join(filter(None, (result.model or "A server", where, f"({result.engine})")))


def _show_warnings(result: Measurement | TraceDiagnosis | Document, console: Console) -> None:
    for warning in result.warnings:
        _line(console, f"Warning: {warning}", style="yellow")


def show_verdict(diagnosis: Diagnosis | TraceDiagnosis, console: Console) -> None:
    _line(console, diagnosis.verdict, style="bold")
    findings: Sequence[Finding | TraceFinding] = diagnosis.findings
    for rank, finding in enumerate(findings, 1):
        show_finding(rank, finding, wording.finding_heading(finding), console)
    if diagnosis.limit:
        _line(console, f"Limit: {diagnosis.limit.kind}; {diagnosis.limit.evidence}.")


def show_finding(rank: int, finding: Finding | TraceFinding, cost: str, console: Console) -> None:
    _line(console, f"{rank}. {finding.cause}   {cost}", style="bold red")
    for text in (*wording.explanation(finding), wording.prediction(finding)):
        _line(console, text, indent=3)
    _line(console, glossary.about(finding.cause), style="dim", indent=3)


def _show_details(diagnosis: Diagnosis, console: Console) -> None:
    if diagnosis.budget:
        console.print()
        console.print(_budget(diagnosis))
        _line(console, "   ".join(_doubts(diagnosis)))
        console.print()
    _print_sections(fleet.sections(diagnosis, brief=True), console)
    _show_sections(inside.sections(diagnosis, brief=True), diagnosis, console)


def _doubts(diagnosis: Diagnosis) -> Iterator[str]:
    if diagnosis.unexplained_share is not None:
        yield f"Unexplained: {diagnosis.unexplained_share:.0%}."
    if diagnosis.replay_error is not None:
        yield f"Replay error: {diagnosis.replay_error:.1%}."


def _print_sections(sections: list[sheets.Section], console: Console) -> None:
    for section in sections:
        _line(console, section.title, style="bold")
        if section.sheet:
            console.print(_table(section.sheet))
        for text in section.lines:
            _line(console, text, indent=3)
        console.print()


def _show_sections(
    sections: list[sheets.Section], diagnosis: Diagnosis | TraceDiagnosis, console: Console
) -> None:
    _print_sections(sections, console)
    ruled_out = [f"{item.cause} ({item.reason})" for item in diagnosis.ruled_out]
    for heading, items in (("Ruled out:", ruled_out), ("Not seen:", diagnosis.not_seen)):
        if items:
            _line(console, heading, style="bold")
        for item in items:
            _line(console, item, indent=3)


def _table(sheet: sheets.Sheet) -> Table:
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    for number, heading in enumerate(sheet.headings):
        justify: Literal["right", "left"] = "right" if number else "left"
        lines = "\n".join(map(printable, heading.split("\n")))
        table.add_column(Text(lines), justify=justify, overflow="fold")
    for row in sheet.rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _budget(diagnosis: Diagnosis) -> Table:
    table = Table("Phase", "State", box=None, pad_edge=False)
    table.add_column("Seconds", justify="right")
    table.add_column("Share", justify="right")
    for line, share in wording.budget_rows(diagnosis.budget, _LEAST_SHARE):
        bar = "#" * round(share * _BAR_WIDTH)
        table.add_row(line.phase, line.state, f"{line.seconds:.2f}", f"{share:.0%}", bar)
    return table


def _line(console: Console, text: str, *, style: str = "", indent: int = 0) -> None:
    line = Text(printable(text), style=style)
    if console.is_terminal:
        console.print(Padding(line, (0, 0, 0, indent), expand=False))
    else:
        console.print(Text(" " * indent) + line, soft_wrap=True)
