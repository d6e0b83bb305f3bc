"""A step from its floor to what was measured, and the settings that are not at their defaults."""

from collections.abc import Sequence

from stallscope.diagnosis.engine.step_costs import ChangedSetting, StepTerm
from stallscope.diagnosis.results import Diagnosis
from stallscope.report import bars
from stallscope.report.document import Block, Detail, Section, Table, off_screen
from stallscope.timeline.budget import Phase
from stallscope.timeline.state import State

_TITLES = {Phase.DECODE: "A decode step, ms", Phase.PREFILL: "One prompt's prefill, ms"}
_BAR_CHARACTERS = 30
_BRIEF_SHARE = 0.05


def sections(diagnosis: Diagnosis) -> list[Block]:
    found = [
        _waterfall(title, [one for one in diagnosis.step_costs if one.phase is phase])
        for phase, title in _TITLES.items()
    ]
    return [*off_screen(found), _settings(diagnosis.changed_settings)]


def _waterfall(title: str, terms: Sequence[StepTerm]) -> Section:
    """The floor, what a healthy engine adds to it, and then each term's excess."""
    if not terms or terms[0].expected_ms is None:
        split = [(one.term, f"{one.ms:,.2f}") for one in terms] if len(terms) > 1 else []
        return Section(title, [Table(("Term", "Measured"), split)])
    total, expected, floor = (
        sum(getattr(one, name) or 0.0 for one in terms)
        for name in ("ms", "expected_ms", "floor_ms")
    )
    spans = [(State.COMPUTING.value, 0.0, floor), (State.HOST_WORK.value, floor, expected)]
    for one in terms:
        start = spans[-1][2]
        spans.append((State.SLOW_STEPS.value, start, start + one.ms - (one.expected_ms or 0.0)))
    spans.append((State.COMPUTING.value, 0.0, total))
    each = [
        (one.term, *(f"{ms or 0:,.2f}" for ms in (one.floor_ms, one.expected_ms, one.ms)))
        for one in terms
    ]
    rows = [
        ("floor", f"{floor:,.2f}", "", ""),
        ("a healthy engine", "", f"{expected:,.2f}", ""),
        *each,
        ("this server", "", "", f"{total:,.2f}"),
    ]
    large = [n + 2 for n, one in enumerate(terms) if one.ms >= _BRIEF_SHARE * total]
    table = Table(
        ("Term", "Floor", "Expected", "Measured"),
        rows,
        bars.spans(spans),
        bar_legend=False,
        bar_characters=_BAR_CHARACTERS,
        brief_rows=[0, 1, *large, len(rows) - 1],
    )
    return Section(title, [table])


def _settings(settings: Sequence[ChangedSetting]) -> Section:
    rows = [
        (one.name, "not stored" if one.value is None else one.value, one.default or "", one.moves)
        for one in settings
    ]
    table = Table(("Setting", "Value", "Default", "Can move"), rows, text_columns=4)
    return Section("Not at the default", [table], detail=Detail.FULL)
