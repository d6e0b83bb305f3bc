"""A document in a terminal, or in a pipe."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from stallscope.report import document as doc
from stallscope.report.plain import printable

# A page or an export may be shared, so only the terminal shows where the package is installed.
_DOCS = Path(__file__).parents[2] / "docs"
_INDENT = 3
_STYLES = {"strong": "bold", "quiet": "dim", "warning": "yellow"}
_CHECK_STYLES = {True: "green", False: "red", None: "dim"}
# A table of more columns has one space between them, so that it fits.
_MAX_SPACED_COLUMNS = 5


def show(document: doc.Document, console: Console, detail: doc.Detail = doc.Detail.BRIEF) -> None:
    _Printer(console).block(document.without_charts(detail), 0)


class _Printer:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._begun = self._gap_due = False

    def block(self, block: doc.Block, indent: int) -> None:
        match block:
            case doc.Document():
                self._blocks(block.blocks, 0)
                self._line(f"Run: {block.run}" if block.run else "", "dim", wrap=False)
            case doc.Section(title, blocks):
                self._gap_due = True
                self._line(title, "bold")
                self._blocks(blocks, _INDENT if title else 0)
                self._gap_due = True
            case doc.FindingCard():
                self._line(f"{block.name}   {block.cost}", "bold red", indent)
                for text in block.lines:
                    self._line(text, "", indent + _INDENT)
                self._line(
                    block.about.replace("See docs/", f"See {_DOCS}/"), "dim", indent + _INDENT
                )
            case doc.Table():
                self._print(_table(block.with_text_bars))
                self._line(block.caption, "dim", indent)
            case doc.Text(text, style):
                self._line(text, _STYLES.get(style, ""), indent, wrap=style != "command")
            case doc.Items():
                for text in block.lines:
                    self._line(text, "", indent)
            case doc.Check(passed, text, fix):
                answer = f"  {block.answer:3}  ", _CHECK_STYLES[passed]
                self._print(Text.assemble(answer, printable(text)), soft_wrap=True)
                self._line(fix and f"-> {fix}", "cyan", 3 * _INDENT, wrap=False)
            case _:
                raise TypeError(block)

    def _blocks(self, blocks: Sequence[doc.Block], indent: int) -> None:
        for before, block in zip([None, *blocks], blocks, strict=False):
            self._gap_due |= isinstance(before, doc.Table) and isinstance(block, doc.Table)
            self.block(block, indent)

    def _line(self, text: str, style: str = "", indent: int = 0, *, wrap: bool = True) -> None:
        if not text:
            return
        line = Text(printable(text), style=style)
        if wrap and self._console.is_terminal:
            self._print(Padding(line, (0, 0, 0, indent), expand=False))
        else:
            self._print(Text(" " * indent) + line, soft_wrap=True)

    def _print(self, renderable: object, *, soft_wrap: bool = False) -> None:
        if self._begun and self._gap_due:
            self._console.print()
        self._begun, self._gap_due = True, False
        self._console.print(renderable, soft_wrap=soft_wrap)


def _table(table: doc.Table) -> Table:
    narrow = len(table.headings) > _MAX_SPACED_COLUMNS
    drawn = Table(box=None, pad_edge=False, collapse_padding=narrow)
    for heading, left in zip(table.headings, table.left_aligned, strict=True):
        text = Text("\n".join(map(printable, heading.split("\n"))))
        drawn.add_column(text, justify="left" if left else "right", overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    return drawn
