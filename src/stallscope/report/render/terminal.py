"""A document in a terminal, or in a pipe: whole, or on one screen."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stallscope.report import document as doc
from stallscope.report.plain import printable, words_of
from stallscope.report.render.screen import Screen, fit
from stallscope.units import counted

COLUMNS, ROWS = 100, 35

# A page or an export may be shared, so only the terminal shows where the package is installed.
_DOCS = Path(__file__).parents[2] / "docs"
_PROMPT_ROWS = 1
_FEWEST_COLUMNS = 40
_STYLES = {"strong": "bold", "quiet": "dim", "warning": "yellow", "command": "cyan"}
_CHECK_STYLES = {True: "green", False: "red", None: "dim"}
_GAP = Text()


@dataclass(frozen=True)
class Closing:
    """`more` says how to see what a screen leaves out. `error` is printed after it, by others."""

    more: str = "add --verbose"
    page: str = ""
    error: str = ""


def show(document: doc.Document, console: Console, page: str = "") -> None:
    """All of it."""
    writer = _Writer(console, console.width, wraps=console.is_terminal)
    whole = document.without_charts(doc.Detail.FULL)
    _print(console, [*writer.lines(whole), *_paths(document, page)])


def show_screen(document: doc.Document, console: Console, closing: Closing) -> None:
    """A pipe gets the same, but each paragraph stays one line."""
    columns = max(min(console.width, COLUMNS), _FEWEST_COLUMNS)
    wrapping = _Writer(console, columns, wraps=True)

    def lines(screen: Screen, writer: _Writer) -> list[Text]:
        end = [*_more(screen, closing.more), *_paths(document, closing.page)]
        return _with_single_gaps([*writer.lines(screen.document), *end])

    def fits(screen: Screen) -> bool:
        every = [*(line.plain for line in lines(screen, wrapping)), *closing.error.splitlines()]
        rows = sum(math.ceil(cell_len(line) / columns) or 1 for line in every)
        return rows <= ROWS - _PROMPT_ROWS

    writer = wrapping if console.is_terminal else _Writer(console, columns, wraps=False)
    _print(console, lines(fit(document, columns, fits), writer))


def _more(screen: Screen, how: str) -> Iterator[Text]:
    if screen.warnings:
        yield Text(f"Not shown: {counted(screen.warnings, 'more warning')}.", "yellow")
    if how and not screen.is_whole:
        counts = {"finding": screen.findings, "section": screen.sections}
        what = ", ".join(counted(count, noun) for noun, count in counts.items() if count > 0)
        yield Text(printable(f"More{f' ({what})' * bool(what)}: {how}"), "dim")


def _paths(document: doc.Document, page: str) -> list[Text]:
    paths = {"Page": page, "Run": document.run}
    return [Text(printable(f"{name}: {path}"), "dim") for name, path in paths.items() if path]


def _with_single_gaps(lines: Sequence[Text]) -> list[Text]:
    pairs = zip([_GAP, *lines], lines, strict=False)
    kept = [line for before, line in pairs if line is not _GAP or before is not _GAP]
    return kept[:-1] if kept and kept[-1] is _GAP else kept


def _print(console: Console, lines: Sequence[Text]) -> None:
    console.print(Text("\n").join(_with_single_gaps(lines)), soft_wrap=True)


class _Writer:
    def __init__(self, console: Console, columns: int, *, wraps: bool) -> None:
        self._console, self._columns, self._wraps = console, columns, wraps
        # A screen is measured many times. Each table is kept, so that its id stays its own.
        self._tables: dict[int, tuple[doc.Table, list[Text]]] = {}

    def lines(self, block: doc.Block, indent: int = 0) -> Iterator[Text]:
        match block:
            case doc.Document():
                yield from self._blocks(block.blocks, 0)
            case doc.Section(title, blocks):
                yield _GAP
                yield from self._wrapped(title, "bold")
                yield from self._blocks(blocks, doc.INDENT if title else 0)
                yield _GAP
            case doc.FindingCard():
                about = block.about.replace("See docs/", f"See {_DOCS}/")
                yield from self._wrapped(f"{block.name}   {block.cost}", "bold red", indent)
                for text in block.lines:
                    yield from self._wrapped(text, "", indent + doc.INDENT)
                yield from self._wrapped(about, "dim", indent + doc.INDENT)
            case doc.Table():
                if id(block) not in self._tables:
                    self._tables[id(block)] = block, self._table(block.with_text_bars)
                yield from self._tables[id(block)][1]
                yield from self._wrapped(block.caption, "dim", indent)
            case doc.Text(text, "command"):
                yield from [Text(" " * indent + printable(text), _STYLES["command"])] * bool(text)
            case doc.Text(text, style):
                yield from self._wrapped(text, _STYLES.get(style, ""), indent)
            case doc.Items():
                for text in block.lines:
                    yield from self._wrapped(text, "", indent)
            case doc.Check(passed, text, fix):
                answer = f"  {block.answer:3}  ", _CHECK_STYLES[passed]
                yield Text.assemble(answer, printable(text))
                yield from [Text(f"{'->':>11} {printable(fix)}", _STYLES["command"])] * bool(fix)
            case _:
                raise TypeError(block)

    def _blocks(self, blocks: Sequence[doc.Block], indent: int) -> Iterator[Text]:
        for before, block in zip([None, *blocks], blocks, strict=False):
            if isinstance(before, doc.Table) and isinstance(block, doc.Table):
                yield _GAP
            yield from self.lines(block, indent)

    def _wrapped(self, text: str, style: str, indent: int = 0) -> list[Text]:
        """A path or a command in it is not broken, so that it can be copied."""
        text, width = printable(text), self._columns - indent
        rows = [text] if text else []
        if self._wraps and cell_len(text) > width:
            rows = []
            for word in words_of(text):
                if rows and cell_len(rows[-1]) + cell_len(word) < width:
                    rows[-1] += f" {word}"
                else:
                    rows.append(word)
        return [Text(" " * indent + row, style) for row in rows]

    def _table(self, table: doc.Table) -> list[Text]:
        drawn = Table(box=None, pad_edge=False, collapse_padding=table.spacing == 1)
        for heading, left in zip(table.headings, table.left_aligned, strict=True):
            text = Text("\n".join(map(printable, heading.split("\n"))))
            drawn.add_column(text, justify="left" if left else "right", overflow="fold")
        for row in table.rows:
            drawn.add_row(*(Text(printable(cell)) for cell in row))
        options = self._console.options.update_width(self._columns)
        lines = self._console.render_lines(drawn, options, pad=False)
        rows = [Text.assemble(*((part.text, part.style or "") for part in line)) for line in lines]
        for line in rows:
            line.rstrip()
        return rows
