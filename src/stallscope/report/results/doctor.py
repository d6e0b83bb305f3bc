"""The document of `doctor`."""

from itertools import groupby

from stallscope.report.document import Check, Document, Section
from stallscope.run.checkup import Checkup, Level

_TITLES = {
    Level.URL: "From the URL",
    Level.HOST: "On the same host",
    Level.GPU: "On the GPU",
    Level.LAUNCHED: "In a server started for it",
    Level.DEEP: "With --deep",
    Level.EXTRAS: "Extras",
}


def document(checkup: Checkup) -> Document:
    width = max(len(check.name) for check in checkup.checks)
    sections = [
        Section(
            _TITLES[level],
            [Check(c.available, f"{c.name:<{width}}  {c.detail}", c.unlock or "") for c in checks],
        )
        for level, checks in groupby(checkup.checks, lambda check: check.level)
    ]
    return Document(body=sections)
