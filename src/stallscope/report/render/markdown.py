"""A document as Markdown."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stallscope.report import document as doc
from stallscope.report.plain import printable

# Besides Markdown's own marks, what GitHub would turn into a mention, a link or a formula.
_ACTIVE = re.compile(r"[\\`*\[\]<>|~&$!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|^[-+](?= )|^#")
_LINKING = re.compile(r"(@|#(?=\d)|:(?=//)|(?<=www)\.)")
_ZERO_WIDTH_SPACE = "&#8203;"
# A gateway may take its key as a user name, in the path or in the query.
_URL = re.compile(r"(https?://)(?:[^/\s]*@)?([^/\s?#]+)(?:[/?#]\S*[^\s.,;)])?")


def markdown(
    document: doc.Document, detail: doc.Detail = doc.Detail.SUMMARY, *, public: bool = False
) -> str:
    """If it is `public`, it lacks the private blocks, and each URL is cut down to its host."""
    shown = document.select(detail, lambda block: not (public and block.private))
    return "\n\n".join(filter(None, _Writer(public).block(shown.without_charts(detail)))) + "\n"


@dataclass(frozen=True)
class _Writer:
    public: bool

    def block(self, block: doc.Block) -> Iterator[str]:
        """Its paragraphs, of which some may be empty."""
        match block:
            case doc.Document():
                yield from self._blocks(block.blocks)
            case doc.Section(title, blocks):
                yield title and f"#### {self._escaped(title)}"
                yield from self._blocks(blocks)
            case doc.FindingCard():
                yield f"##### {self._escaped(f'{block.name}: {block.cost}')}"
                yield from map(self._escaped, (*block.lines, block.about))
            case doc.Table():
                yield self._table(block.with_text_bars)
                yield self._escaped(block.caption)
            case doc.Text(text, style):
                form = {"strong": "**{}**", "warning": "> {}"}.get(style, "{}")
                yield text and form.format(self._escaped(text))
            case doc.Items():
                yield "\n".join(f"- {self._escaped(line)}" for line in block.lines)
            case doc.Check(_, text, fix):
                yield "- " + self._escaped(f"{block.answer}: {text}" + (fix and f" -> {fix}"))
            case _:
                raise TypeError(block)

    def _blocks(self, blocks: Sequence[doc.Block]) -> Iterator[str]:
        for block in blocks:
            yield from self.block(block)

    def _table(self, table: doc.Table) -> str:
        rule = "|" + "".join(":--|" if left else "--:|" for left in table.left_aligned)
        head, *rows = (
            f"| {' | '.join(map(self._escaped, row))} |" for row in (table.headings, *table.rows)
        )
        return "\n".join([head, rule, *rows])

    def _escaped(self, text: str) -> str:
        text = _URL.sub(r"\1\2", text) if self.public else text
        escaped = _ACTIVE.sub(r"\\\g<0>", printable(text.replace("\n", " ").strip()))
        return _LINKING.sub(rf"\1{_ZERO_WIDTH_SPACE}", escaped)
