"""A server's start-up phases, their findings, and the settings in effect."""

from stallscope.diagnosis.findings import about
from stallscope.diagnosis.startup.results import Startup, StartupFinding
from stallscope.report.bars import waterfall
from stallscope.report.document import Block, Detail, FindingCard, Section, Table, Text, off_screen
from stallscope.run.startup import Setting

_BAR_CHARACTERS = 40


def sections(startup: Startup | None, *, brief: bool = False) -> list[Block]:
    """Unless it is `brief`, a screen has only its findings."""
    if not startup:
        return []
    every: list[Block] = [phases := _phases(startup), _settings(startup.settings)]
    cards = Section(phases.title, list(map(_card, startup.findings)), until=Detail.BRIEF)
    return every if brief else [cards, *off_screen(every)]


def _phases(startup: Startup) -> Section:
    blocks: list[Block] = [
        *map(_card, startup.findings),
        *off_screen([Text(f"Ruled out: {one.cause} ({one.reason}).") for one in startup.ruled_out]),
        *map(Text, startup.notes),
    ]
    if not (total_s := startup.total_s):
        return Section("Start-up", blocks)
    table = Table(
        ("Phase", "Seconds", "Share"),
        [(p.phase.value, f"{p.seconds:.1f}", f"{p.seconds / total_s:.0%}") for p in startup.phases],
        waterfall("start-up", [phase.seconds for phase in startup.phases]),
        bar_characters=_BAR_CHARACTERS,
    )
    return Section(f"Start-up took {total_s:.1f} s", [table, *blocks])


def _card(finding: StartupFinding) -> FindingCard:
    bounds = f"{finding.predicted_s_low:.1f} to {finding.predicted_s_high:.1f}"
    source = finding.gain_source
    return FindingCard(
        rank=None,
        cause=finding.cause,
        cost=f"{finding.lost_seconds:.1f} s, {finding.lost_share:.0%} of the start",
        evidence=[finding.evidence],
        advice=finding.advice,
        gain=f"Predicted: a start of {finding.predicted_s:.1f} s ({bounds}; {source}).",
        assumptions=finding.assumptions,
        about=about(finding.cause),
    )


def _settings(settings: tuple[Setting, ...]) -> Section:
    slow = [index for index, setting in enumerate(settings) if setting.may_slow]
    rows = [(one.name, one.asked or "-", one.in_effect, _remark(one)) for one in settings]
    table = Table(("Setting", "Asked for", "In effect", ""), rows, brief_rows=slow)
    note = "A setting is not a finding: only one that a finding names was seen to cost time."
    return Section("Settings in effect", [table, Text(note if slow else "")])


def _remark(setting: Setting) -> str:
    return "fell back" if setting.fell_back else "can be slower" if setting.may_slow else ""
