"""A document in a terminal, or in a pipe."""

from collections.abc import Sequence

import rich.table
import rich.text
from rich.console import Console
from rich.padding import Padding

from stallscope.report.document import (
    Block,
    Check,
    Detail,
    Document,
    Facts,
    FindingCard,
    Items,
    Section,
    Table,
    Text,
)
from stallscope.report.plain import printable

_INDENT = 3
_STYLES = {"strong": "bold", "quiet": "dim", "warning": "yellow"}
_CHECK_STYLES = {True: "green", False: "red", None: "dim"}
# A table of more columns has one space between them, so that it fits.
_MAX_SPACED_COLUMNS = 5


def show(document: Document, console: Console, detail: Detail = Detail.BRIEF) -> None:
    _Printer(console).block(document.without_charts(detail), 0)


class _Printer:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._begun = self._gap_due = False

    def block(self, block: Block, indent: int) -> None:
        match block:
            case Document():
                self._document(block)
            case Section(title, blocks):
                self._gap_due = True
                self._line(title, "bold")
                self._blocks(blocks, _INDENT if title else 0)
                self._gap_due = True
            case FindingCard():
                self._line(f"{block.name}   {block.cost}", "bold red", indent)
                for text in (*block.evidence, block.advice, block.gain, *block.assumed):
                    self._line(text, "", indent + _INDENT)
                self._line(block.about, "dim", indent + _INDENT)
            case Table():
                self._print(_table(block.with_text_bars))
                self._line(block.caption, "dim", indent)
            case Text(text, style):
                self._line(text, _STYLES.get(style, ""), indent, wrap=style != "command")
            case Items(items):
                self._blocks(list(map(Text, items)), indent)
            case Facts(facts):
                self._blocks([Text(f"{name}: {text}") for name, text in facts], indent)
            case Check(passed, text, fix):
                answer = f"  {block.answer:3}  ", _CHECK_STYLES[passed]
                self._print(rich.text.Text.assemble(answer, printable(text)), soft_wrap=True)
                self._line(fix and f"-> {fix}", "cyan", 3 * _INDENT, wrap=False)
            case _:
                raise TypeError(block)

    def _document(self, document: Document) -> None:
        self._line(document.subject, "dim")
        self._line(document.headline, "bold")
        self._blocks([*document.findings, *document.budget, *document.body], 0)
        for warning in document.warnings:
            self._line(f"Warning: {warning}", "yellow")
        self._blocks(document.next_steps, 0)
        if document.run:
            self._line(f"Run: {document.run}", "dim", wrap=False)

    def _blocks(self, blocks: Sequence[Block], indent: int) -> None:
        for before, block in zip([None, *blocks], blocks, strict=False):
            self._gap_due |= isinstance(before, Table) and isinstance(block, Table)
            self.block(block, indent)

    def _line(self, text: str, style: str = "", indent: int = 0, *, wrap: bool = True) -> None:
        if not text:
            return
        line = rich.text.Text(printable(text), style=style)
        if wrap and self._console.is_terminal:
            self._print(Padding(line, (0, 0, 0, indent), expand=False))
        else:
            self._print(rich.text.Text(" " * indent) + line, soft_wrap=True)

    def _print(self, renderable: object, *, soft_wrap: bool = False) -> None:
        if self._begun and self._gap_due:
            self._console.print()
        self._begun, self._gap_due = True, False
        self._console.print(renderable, soft_wrap=soft_wrap)


def _table(table: Table) -> rich.table.Table:
    narrow = len(table.headings) > _MAX_SPACED_COLUMNS
    drawn = rich.table.Table(box=None, pad_edge=False, collapse_padding=narrow)
    for heading, left in zip(table.headings, table.left_aligned, strict=True):
        text = rich.text.Text("\n".join(map(printable, heading.split("\n"))))
        drawn.add_column(text, justify="left" if left else "right", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(rich.text.Text(printable(cell)) for cell in row))
    return drawn
