"""A headline with sections, and its form as Markdown."""

import re
from dataclasses import dataclass

from stallscope.report.sheets import Section, Sheet
from stallscope.report.wording import printable

# Besides Markdown's own marks, what a forge would turn into a mention, a link or a formula.
_ACTIVE = re.compile(r"[\\`*\[\]<>|~&$!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|^[-+](?= )|^#")
_LINKING = re.compile(r"(@|#(?=\d)|:(?=//)|(?<=www)\.)")
_NO_WIDTH = "&#8203;"


@dataclass(frozen=True)
class Document:
    headline: str
    sections: list[Section]
    warnings: tuple[str, ...]


def markdown(document: Document) -> str:
    blocks = [f"**{_text(document.headline)}**"]
    for section in document.sections:
        blocks.append(f"#### {_text(section.title)}")
        blocks += [_table(section.sheet)] if section.sheet else []
        blocks += map(_text, section.lines)
    blocks += [f"> {_text(warning)}" for warning in document.warnings]
    return "\n\n".join(blocks) + "\n"


def _table(sheet: Sheet) -> str:
    rule = "|:--|" + "--:|" * (len(sheet.headings) - 1)
    head, *rows = (f"| {' | '.join(map(_text, row))} |" for row in (sheet.headings, *sheet.rows))
    return "\n".join([head, rule, *rows])


def _text(text: str) -> str:
    escaped = _ACTIVE.sub(r"\\\g<0>", printable(text.replace("\n", " ").strip()))
    return _LINKING.sub(rf"\1{_NO_WIDTH}", escaped)
