"""A server's start and its settings, as sections for the terminal and the page."""

from collections.abc import Iterator

from stallscope.diagnosis.startup.results import Startup, StartupFinding
from stallscope.report import glossary
from stallscope.report.bars import Bar, waterfall
from stallscope.report.sheets import Section, Sheet
from stallscope.run.startup import Setting

_BAR_WIDTH = 40


def startup_sections(startup: Startup | None, *, brief: bool) -> list[Section]:
    """`brief`, for a terminal, leaves out the settings that are as they should be."""
    if startup is None:
        return []
    every = [
        _waterfall(startup, brief),
        _settings(startup.settings, brief),
    ]
    return [section for section in every if section.sheet or section.lines]


def _waterfall(startup: Startup, in_letters: bool) -> Section:
    lines = [line for finding in startup.findings for line in _finding(finding)]
    lines += [f"Ruled out: {alibi.cause} ({alibi.reason})." for alibi in startup.ruled_out]
    lines += startup.notes
    if not (total_s := startup.total_s):
        return Section("Start-up", lines=lines)
    bars = waterfall("start-up", [part.seconds for part in startup.phases])
    rows = [
        (
            p.phase.value,
            f"{p.seconds:.1f}",
            f"{p.seconds / total_s:.0%}",
            _letters(bar) * in_letters,
        )
        for p, bar in zip(startup.phases, bars, strict=True)
    ]
    sheet = Sheet(("Phase", "Seconds", "Share", ""), rows, bars)
    return Section(f"Start-up took {total_s:.1f} s", sheet, lines)


def _letters(bar: Bar) -> str:
    first, last = (round(place * _BAR_WIDTH) for place in bar.parts[0][1:])
    return ("." * first + "#" * (last - first)).ljust(_BAR_WIDTH, ".")


def _finding(finding: StartupFinding) -> Iterator[str]:
    yield (
        f"{finding.cause}: {finding.lost_seconds:.1f} s, {finding.lost_share:.0%} of the start. "
        f"{finding.evidence}"
    )
    yield (
        f"{finding.advice} Predicted: a start of {finding.predicted_s:.1f} s "
        f"({finding.predicted_s_low:.1f} to {finding.predicted_s_high:.1f})."
    )
    yield glossary.about(finding.cause)


def _settings(settings: tuple[Setting, ...], brief: bool) -> Section:
    rows = [
        (setting.name, setting.asked or "-", setting.in_effect, _remark(setting))
        for setting in settings
        if setting.may_slow or not brief
    ]
    doubtful = any(setting.may_slow for setting in settings)
    return Section(
        "Settings in effect",
        Sheet(("Setting", "Asked for", "In effect", ""), rows) if rows else None,
        ["A setting is not a finding: only one that a finding names was seen to cost time."]
        * doubtful,
    )


def _remark(setting: Setting) -> str:
    return "fell back" if setting.fell_back else "can be slower" if setting.may_slow else ""
