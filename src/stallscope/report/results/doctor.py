"""The document of `doctor`."""

from itertools import groupby

from stallscope.report.document import Check, Detail, Document, Items, Section
from stallscope.report.results import next_steps
from stallscope.run.checkup import Checkup, Level
from stallscope.units import counted

_TITLES = {
    Level.URL: "From the URL",
    Level.HOST: "On the same host",
    Level.GPU: "On the GPU",
    Level.LAUNCHED: "In a server started for it",
    Level.DEEP: "With --deep",
    Level.EXTRAS: "Extras",
}


def document(checkup: Checkup) -> Document:
    """Beyond the URL, a screen only names the checks about which there is nothing to do."""
    width = max(len(check.name) for check in checkup.checks)
    shown = {
        c: Check(c.available, f"{c.name:<{width}}  {c.detail}", c.unlock or "")
        for c in checkup.checks
    }
    sections = [
        Section(_TITLES[level], [shown[check] for check in checks], detail=Detail.SUMMARY)
        for level, checks in groupby(checkup.checks, lambda check: check.level)
    ]
    in_full = [
        c for c in checkup.checks if c.level is Level.URL or c.available is False or c.unlock
    ]
    names = [
        (
            label,
            ", ".join(c.name for c in checkup.checks if c.available is answer and c not in in_full),
        )
        for label, answer in (("Also available", True), ("Not tried", None))
    ]
    brief = [Section("", [shown[c] for c in in_full]), Items([one for one in names if one[1]])]
    available = sum(bool(check.available) for check in checkup.checks)
    return Document(
        headline=f"{available} of {counted(len(checkup.checks), 'check')} passed.",
        body=[Section("", brief, until=Detail.BRIEF), *sections],
        next_steps=next_steps.sections(checkup),
    )
