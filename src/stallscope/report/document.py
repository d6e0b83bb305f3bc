"""What a result says, as blocks that the terminal, the page and Markdown all render."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

from stallscope.report.bars import Bar, as_text

if TYPE_CHECKING:
    from stallscope.diagnosis.overview.view import TimelineView
    from stallscope.report.flames import Flames
    from stallscope.report.plots import Plot

_Row = TypeVar("_Row")

# Of plain text under a title, and under a finding's name.
INDENT = 3
# A table of more columns has one space between them, so that it fits.
_MAX_SPACED_COLUMNS = 5


class Detail(IntEnum):
    """A screen has what fits of BRIEF, Markdown has SUMMARY, and the page and --verbose FULL."""

    BRIEF = 0
    SUMMARY = 1
    FULL = 2


@dataclass(frozen=True, kw_only=True)
class Block:
    """Shown from `detail` to `until`. A `private` block may hold a key, and is not exported."""

    detail: Detail = Detail.BRIEF
    until: Detail = Detail.FULL
    private: bool = False


@dataclass(frozen=True)
class Text(Block):
    """A paragraph. `rest` continues it at full detail. A command is never wrapped or cut.

    A screen keeps room for what is `essential` to a result's meaning, as it does for a warning.
    """

    text: str
    style: Literal["plain", "strong", "quiet", "warning", "command"] = "plain"
    rest: str = ""
    essential: bool = False


@dataclass(frozen=True)
class Items(Block):
    """A list. Each item has a name, which may be empty, and a text."""

    items: Sequence[tuple[str, str]]

    @property
    def lines(self) -> list[str]:
        return [f"{name}: {text}" if name else text for name, text in self.items]


@dataclass(frozen=True)
class Check(Block):
    """`passed` is None if it could not be tried. `fix` may hold a command."""

    passed: bool | None
    text: str
    fix: str = ""

    @property
    def answer(self) -> str:
        return {True: "yes", False: "no", None: "?"}[self.passed]


class Shade(NamedTuple):
    """A cell of a heat map. Level 0 is the best."""

    level: int | None = None
    is_default: bool = False
    tooltip: str = ""


@dataclass(frozen=True)
class Table(Block):
    """The first `text_columns` are aligned left. `bars` and `shades` go row by row.

    Below full detail only the rows at `brief_rows` are shown, and a full screen drops the last of
    those first. `total_rows` counts those of the JSON, if it has more. Plain text shows the bars if
    `bar_characters` gives them a width.
    """

    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    bars: Sequence[Bar] = ()
    bars_heading: str = ""
    bar_legend: bool = True
    bar_characters: float = 0
    shades: Sequence[Sequence[Shade]] = ()
    text_columns: int = 1
    brief_rows: Sequence[int] | None = None
    total_rows: int = 0

    @property
    def caption(self) -> str:
        if len(self.rows) >= self.total_rows:
            return ""
        # A screen says once where the rest is.
        where = "; --json has all" * (self.until > Detail.BRIEF)
        return f"{len(self.rows)} of {self.total_rows} rows{where}."

    @property
    def with_text_bars(self) -> Table:
        if not self.bar_characters:
            return self
        bars = as_text(self.bars, self.bar_characters)
        rows = [(*row, bar) for row, bar in zip(self.rows, bars, strict=True)]
        return replace(self, headings=(*self.headings, ""), rows=rows)

    @property
    def left_aligned(self) -> list[bool]:
        """For each column of `with_text_bars`."""
        bar = len(self.headings) - 1 if self.bar_characters else None
        return [i < self.text_columns or i == bar for i in range(len(self.headings))]

    @property
    def spacing(self) -> int:
        """Between the columns of plain text."""
        return 1 if len(self.headings) > _MAX_SPACED_COLUMNS else 2

    @property
    def ranked_rows(self) -> Sequence[int]:
        every = range(len(self.rows))
        return every if self.brief_rows is None else [n for n in self.brief_rows if n in every]

    def shortened(self, count: int | None = None) -> Table:
        kept = set(self.ranked_rows[:count])

        def pick(rows: Sequence[_Row]) -> list[_Row]:
            return [row for index, row in enumerate(rows) if index in kept]

        return replace(
            self,
            rows=pick(self.rows),
            bars=pick(self.bars),
            shades=pick(self.shades),
            brief_rows=None,
            total_rows=max(self.total_rows, len(self.rows)),
        )


@dataclass(frozen=True, kw_only=True)
class FindingCard(Block):
    """`cost` is the time that was lost, and `gain` what a fix is predicted to bring."""

    rank: int | None
    cause: str
    cost: str
    evidence: Sequence[str]
    advice: str
    gain: str
    assumptions: Sequence[str]
    about: str

    @property
    def name(self) -> str:
        return f"{self.rank}. {self.cause}" if self.rank else self.cause

    @property
    def lines(self) -> list[str]:
        assumed = (f"Assumed: {assumption}" for assumption in self.assumptions)
        return [*self.evidence, self.advice and f"Fix: {self.advice}", self.gain, *assumed]


class Chart(Block):
    """Only the page can draw it."""


@dataclass(frozen=True)
class StackedBar(Chart):
    bar: Bar


@dataclass(frozen=True)
class Plots(Chart):
    items: Sequence[Plot]


@dataclass(frozen=True)
class FlameGraph(Chart):
    flames: Flames


@dataclass(frozen=True)
class InteractiveTimeline(Chart):
    """A document has one at most."""

    data: TimelineView


@dataclass(frozen=True)
class Section(Block):
    """It is left out where none of its blocks is shown, and its title below `title_detail`."""

    title: str
    blocks: Sequence[Block]
    title_detail: Detail = Detail.BRIEF


@dataclass(frozen=True, kw_only=True)
class Document(Block):
    """`subject` says what was measured, and `headline` what came of it.

    The page sets `findings` and `budget` side by side. `warnings` and `next_steps` go where a
    reader looks first: on the page's first screen, and at the end of text, next to the prompt.
    """

    subject: str = ""
    headline: str = ""
    findings: Sequence[Block] = ()
    budget: Sequence[Block] = ()
    body: Sequence[Block] = ()
    warnings: Sequence[str] = ()
    next_steps: Sequence[Block] = ()
    run: str | None = None

    def select(self, detail: Detail, keep: Callable[[Block], bool] = lambda _: True) -> Document:
        """What is shown at `detail` of the blocks that `keep` accepts, without empty ones."""

        def shown(blocks: Sequence[Block]) -> list[Block]:
            kept = (cut(one) for one in blocks if one.detail <= detail <= one.until and keep(one))
            return [block for block in kept if not is_empty(block)]

        def cut(block: Block) -> Block:
            match block:
                case Document():
                    return block.select(detail, keep)
                case Section():
                    title = block.title if block.title_detail <= detail else ""
                    return replace(block, title=title, blocks=shown(block.blocks))
                case Table() if detail < Detail.FULL:
                    return block.shortened()
                case Text() if detail is Detail.FULL:
                    return replace(block, text=block.text + block.rest, rest="")
            return block

        return replace(
            self,
            findings=shown(self.findings),
            budget=shown(self.budget),
            body=shown(self.body),
            next_steps=shown(self.next_steps),
        )

    def without_charts(self, detail: Detail) -> Document:
        return self.select(detail, lambda block: not isinstance(block, Chart))

    @property
    def blocks(self) -> list[Block]:
        """In the order of plain text."""
        opening = Text(self.subject, "quiet"), Text(self.headline, "strong")
        warnings = (Text(f"Warning: {warning}", "warning") for warning in self.warnings)
        return [*opening, *self.findings, *self.budget, *self.body, *warnings, *self.next_steps]


def walk(block: Block) -> Iterator[Block]:
    """The block, and all that are inside it."""
    yield block
    for inner in block.blocks if isinstance(block, Section | Document) else ():
        yield from walk(inner)


def detail_of(index: int, brief_count: int) -> Detail:
    """For a ranked list, of which only the page shows more than the first `brief_count`."""
    return Detail.BRIEF if index < brief_count else Detail.FULL


def off_screen(blocks: Sequence[Block]) -> list[Block]:
    return [replace(block, detail=max(block.detail, Detail.SUMMARY)) for block in blocks]


def is_empty(block: Block) -> bool:
    match block:
        case Text(content) | Table(rows=content) | Section(blocks=content):
            return not content
        case Items(items) | Plots(items):
            return not items
    return False
