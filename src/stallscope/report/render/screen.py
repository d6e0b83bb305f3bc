"""Chooses what of a document goes on one screen.

Each brief block has forms of growing length, and each form has a `Need`. The forms are taken in
the order of need while they fit. Once one does not, the others of its need are passed over, so
that nothing is shown in place of what ranks above it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto

from stallscope.report import document as doc
from stallscope.report.plain import printable, shorten

_FEWEST_ROWS, _USUAL_ROWS, _MOST_ROWS = 3, 6, 35
_FIRST_FINDINGS = 4
_LEAST_CELL = 28
# What an indent, a label and the ragged end of a line take.
_MARGIN = 12
# A figure or a numbered name, but not a metric such as e2e_ms.
_FIGURE = re.compile(r"(?<!\S)(?=\S*\d)[^\s_]+(?!\S)")


class Need(IntEnum):
    # These are shown even if they do not fit: a command is never cut.
    ALWAYS = auto()
    NOTICE = auto()
    WARNING = auto()
    CAVEAT = auto()
    FINDING_NAMES = auto()
    VERDICT = auto()
    LONGER_WARNINGS = auto()
    LEADING = auto()
    FIXES = auto()
    WHOLE_TEXT = auto()
    MORE_NAMES = auto()
    ASSUMPTIONS = auto()
    FIGURES = auto()
    EVIDENCE = auto()
    MORE_ROWS = auto()
    POINTER = auto()


_Forms = list[tuple[Need, doc.Block]]


@dataclass(frozen=True)
class Screen:
    """`document` is what is shown. The counts are of what is left out altogether."""

    document: doc.Document
    findings: int
    warnings: int
    sections: int
    is_whole: bool


def fit(document: doc.Document, columns: int, fits: Callable[[Screen], bool]) -> Screen:
    layout = _Layout(document, columns)
    # All of a section begins before a table of it grows, so that its notes have room.
    offers = sorted(
        (need, layout.sections[place], step, place)
        for place, forms in enumerate(layout.forms)
        for step, (need, _) in enumerate(forms)
    )
    chosen: dict[int, int] = {}
    refused = set()
    for need, _, step, place in offers:
        if need in refused or chosen.get(place, -1) != step - 1:
            continue
        if need is Need.ALWAYS or fits(layout.screen(chosen | {place: step})):
            chosen[place] = step
        else:
            refused.add(need)
    return layout.screen(chosen)


@dataclass(frozen=True)
class _Place(doc.Block):
    """Stands in the outline for the block whose forms are at `index`."""

    index: int


class _Layout:
    def __init__(self, document: doc.Document, columns: int) -> None:
        self.forms: list[_Forms] = []
        self.sections: list[int] = []
        self._section = 0
        self._columns, self._cards, self._warnings = columns, 0, dict[int, int]()
        whole = list(doc.walk(document.without_charts(doc.Detail.FULL)))
        self._every_section = _count_sections(whole)
        self._contents = _contents(whole)
        subject = doc.Text(document.subject, "quiet")
        headline = doc.Text(document.headline, "strong")
        opening = [
            self._add(self._text(subject, {Need.ALWAYS: 1, Need.WHOLE_TEXT: 2})),
            self._add(self._text(headline, {Need.ALWAYS: 3, Need.VERDICT: 7})),
        ]
        self._outline = [
            *opening,
            *self._place(document.findings, Need.LEADING),
            *self._place([*document.budget, *document.body], Need.FIGURES),
            doc.Section("", list(self._place_warnings(document.warnings))),
            *self._place(document.next_steps, Need.LEADING),
        ]

    def screen(self, chosen: dict[int, int]) -> Screen:
        def filled(blocks: Sequence[doc.Block]) -> Iterator[doc.Block]:
            for block in blocks:
                if isinstance(block, doc.Section) and (inner := list(filled(block.blocks))):
                    yield replace(block, blocks=inner)
                elif isinstance(block, _Place) and block.index in chosen:
                    yield self.forms[block.index][chosen[block.index]][1]

        shown = doc.Document(body=list(filled(self._outline)))
        every = list(doc.walk(shown))
        return Screen(
            shown,
            findings=self._cards - sum(isinstance(one, doc.FindingCard) for one in every),
            warnings=sum(count for place, count in self._warnings.items() if place not in chosen),
            sections=self._every_section - _count_sections(every),
            is_whole=_contents(every) >= self._contents,
        )

    def _add(self, forms: _Forms) -> _Place:
        self.forms.append(forms)
        self.sections.append(self._section)
        return _Place(len(self.forms) - 1)

    def _place(self, blocks: Sequence[doc.Block], need: Need) -> Iterator[doc.Block]:
        brief = [b for b in blocks if b.detail is doc.Detail.BRIEF and not isinstance(b, doc.Chart)]
        while brief:
            block = brief.pop(0)
            if isinstance(block, doc.Document):
                yield from self._place(block.blocks, need)
            elif isinstance(block, doc.Section):
                self._section += 1
                title = self._cut(block.title, 2) * (block.title_detail is doc.Detail.BRIEF)
                yield doc.Section(title, list(self._place(block.blocks, need)))
            elif not doc.is_empty(block):
                forms = self._forms(block, need)
                if isinstance(block, doc.Table) and brief and _is_legend(brief[0]):
                    legend = self._forms(brief.pop(0), need)[0][1]
                    forms = [(one, doc.Document(body=[table, legend])) for one, table in forms]
                place = self._add(forms)
                if isinstance(block, doc.Text) and block.style == "warning":
                    self._warnings[place.index] = 1
                yield place

    def _place_warnings(self, warnings: Sequence[str]) -> Iterator[_Place]:
        """The first of several that differ only in their figures may stand for all of them."""
        alike = defaultdict(list)
        for warning in warnings:
            alike[_FIGURE.sub("", warning)].append(warning)
        for group in alike.values():
            many = len(group) > 1
            first = f"Warning{f' (1 of {len(group):,} like it)' * many}: {group[0]}"
            rows = {Need.WARNING: 1, Need.LONGER_WARNINGS: 3}
            forms = self._text(doc.Text(first, "warning"), rows)
            if len(group) <= _USUAL_ROWS:
                every = [doc.Text(f"Warning: {one}", "warning") for one in group]
                forms.append((Need.WHOLE_TEXT, doc.Document(body=every)))
            self._warnings[(place := self._add(forms)).index] = len(group)
            yield place

    def _forms(self, block: doc.Block, need: Need) -> _Forms:
        leads = need is Need.LEADING
        match block:
            case doc.Text(style="command"):
                return [(Need.ALWAYS if leads else need, block)]
            case doc.Text() if block.essential or block.style in ("warning", "strong"):
                first = Need.NOTICE if leads or block.essential else Need.CAVEAT
                return self._text(block, {first: 2, Need.WHOLE_TEXT: _USUAL_ROWS})
            case doc.Text():
                return self._text(block, {need: 3, Need.MORE_ROWS: _MOST_ROWS})
            case doc.FindingCard():
                self._cards += 1
                return self._first_card(block) if self._cards == 1 else self._later_card(block)
            case doc.Table():
                counts = _counts(len(block.ranked_rows), need)
                return [(one, self._narrowed(block.shortened(count))) for one, count in counts]
            case doc.Items(items):
                return [(one, self._items(items, n)) for one, n in _counts(len(items), need)]
        return [(need, block)]

    def _cut(self, text: str, rows: int) -> str:
        """The last row may be filled: no word moves on from it."""
        return shorten(text, rows * self._columns - (rows - 1) * _MARGIN - doc.INDENT)

    def _text(self, text: doc.Text, rows: dict[Need, int]) -> _Forms:
        cut = ((need, self._cut(text.text, count)) for need, count in rows.items())
        return [(need, replace(text, text=kept, rest="")) for need, kept in cut if kept]

    def _items(self, items: Sequence[tuple[str, str]], count: int) -> doc.Items:
        lines = [("", self._cut(line, 3)) for line in doc.Items(items[:count]).lines]
        return doc.Items(lines + [("", f"And {len(items) - count:,} more.")] * (count < len(items)))

    def _card(self, card: doc.FindingCard, evidence_rows: int, advice_rows: int) -> doc.FindingCard:
        """The last sentence of the advice stays, since it may be the exact change."""
        most, dot, last = card.advice.rpartition(". ")
        advice = f"{self._cut(most + dot, advice_rows)} {self._cut(last, advice_rows)}".split()
        return replace(
            card,
            cost=shorten(card.cost, self._columns - len(card.name) - doc.INDENT),
            evidence=[self._cut(" ".join(card.evidence), evidence_rows)] if evidence_rows else [],
            advice=" ".join(advice) * bool(advice_rows),
            gain=card.gain * bool(advice_rows),
            assumptions=(),
            about="",
        )

    def _first_card(self, card: doc.FindingCard) -> _Forms:
        usual = self._card(card, 7, 5)
        assumed = replace(usual, assumptions=card.assumptions)
        return [
            (Need.ALWAYS, self._card(card, 2, 2)),
            (Need.VERDICT, usual),
            (Need.ASSUMPTIONS, assumed),
            (Need.POINTER, replace(assumed, about=card.about.rpartition(". ")[2])),
        ]

    def _later_card(self, card: doc.FindingCard) -> _Forms:
        if self._cards > _FIRST_FINDINGS:
            return [(Need.MORE_NAMES, self._card(card, 0, 0))]
        whole = replace(self._card(card, 7, 5), assumptions=card.assumptions)
        return [
            (Need.FINDING_NAMES, self._card(card, 0, 0)),
            (Need.FIXES, self._card(card, 0, 3)),
            (Need.FIXES if self._cards == 2 else Need.EVIDENCE, self._card(card, 4, 5)),
            (Need.EVIDENCE, whole),
        ]

    def _narrowed(self, table: doc.Table) -> doc.Table:
        """Its widest cells are shortened, so that a row is seldom more than one line."""
        drawn = table.with_text_bars
        headings = [max(heading.split("\n"), key=len) for heading in drawn.headings]
        widths = [
            max(map(len, map(printable, column)))
            for column in zip(headings, *drawn.rows, strict=True)
        ]
        room, most = self._columns - table.spacing * (len(widths) - 1), self._columns
        while most > _LEAST_CELL and sum(min(width, most) for width in widths) > room:
            most -= 1
        rows = [tuple(shorten(cell, most) for cell in row) for row in table.rows]
        headings = [
            "\n".join(shorten(line, most) for line in h.split("\n")) for h in table.headings
        ]
        return replace(table, headings=tuple(headings), rows=rows, until=doc.Detail.BRIEF)


def _is_legend(block: doc.Block) -> bool:
    """Of the table before it, which cannot be read without it."""
    return isinstance(block, doc.Text) and block.style == "quiet" and bool(block.text)


def _counts(rows: int, need: Need) -> list[tuple[Need, int]]:
    """To say that one row is missing takes as much room as to show it."""
    counts = [*range(_FEWEST_ROWS, min(rows - 1, _MOST_ROWS)), min(rows, _MOST_ROWS)]
    later = ((Need.FIGURES if n <= _USUAL_ROWS else Need.MORE_ROWS, n) for n in counts[1:])
    return [(need, counts[0]), *later]


def _count_sections(blocks: Sequence[doc.Block]) -> int:
    sections = (block for block in blocks if isinstance(block, doc.Section))
    return sum(bool(one.title) and one.title_detail is doc.Detail.BRIEF for one in sections)


def _contents(blocks: Sequence[doc.Block]) -> set[str]:
    found: set[str] = set()
    for block in blocks:
        match block:
            case doc.Text(text) | doc.Check(text=text):
                found.add(printable(text))
            case doc.Items() | doc.FindingCard():
                found.update(map(printable, [*block.lines, getattr(block, "about", "")]))
            case doc.Table():
                found.update(printable(" ".join(row)) for row in block.rows)
    return found - {""}
