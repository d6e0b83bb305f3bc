"""Bars beside the rows of a table."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

_MIN_FACTOR = 1.1


@dataclass(frozen=True)
class Bar:
    """Each part has a name, a start and an end. All positions are shares of the column's width."""

    parts: Sequence[tuple[str, float, float]] = ()
    point: float | None = None
    rule: float | None = None


def stacks(rows: Sequence[Mapping[str, float]]) -> list[Bar]:
    """On one scale, which the longest fills."""
    most = max((sum(row.values()) for row in rows), default=0) or 1
    return [Bar(_end_to_end(row.items(), most)) for row in rows]


def waterfall(name: str, amounts: Sequence[float]) -> list[Bar]:
    """Each begins where the one before it ends."""
    return [Bar([part]) for part in _end_to_end(((name, a) for a in amounts), sum(amounts) or 1)]


def spans(each: Sequence[tuple[str, float, float]]) -> list[Bar]:
    """Each has a name and two ends, in either order. The farthest end fills the width."""
    width = max(end for _, *ends in each for end in ends) or 1
    return [Bar([(name, max(min(a, b), 0) / width, max(a, b, 0) / width)]) for name, a, b in each]


def changes(amounts: Sequence[tuple[str, float]]) -> list[Bar]:
    """To the left or right of a line at zero."""
    width = 2 * max(abs(amount) for _, amount in amounts) or 1
    ends = [(name, 0.5 + amount / width) for name, amount in amounts]
    return [Bar([(name, min(end, 0.5), max(end, 0.5))], rule=0.5) for name, end in ends]


def intervals(ratios: Sequence[tuple[float, float | None, float | None] | None]) -> list[Bar]:
    """Each is a ratio with its bounds. The scale is logarithmic, with a line at 1."""
    values = [value for ratio in ratios for value in ratio or () if value]
    reach = 2.1 * max(abs(math.log(value)) for value in (_MIN_FACTOR, *values) if value > 0)

    def position(value: float) -> float:
        return 0.5 + math.log(value) / reach if value > 0 else 0.0

    def bar(ratio: float, low: float | None, high: float | None) -> Bar:
        parts = [("interval", position(low), position(high))] if low and high else []
        return Bar(parts, point=position(ratio), rule=0.5)

    return [bar(*ratio) if ratio else Bar() for ratio in ratios]


def as_text(bars: Sequence[Bar], characters: float) -> list[str]:
    """Dots fill the rows of a waterfall, whose bars do not all begin at the left."""
    spans = [(round(b.parts[0][1] * characters), round(b.parts[-1][2] * characters)) for b in bars]
    filled = round(characters) if any(start for start, _ in spans) else 0
    return [("." * start + "#" * (end - start)).ljust(filled, ".") for start, end in spans]


def _end_to_end(
    amounts: Iterable[tuple[str, float]], whole: float
) -> list[tuple[str, float, float]]:
    parts = [(name, max(amount, 0) / whole) for name, amount in amounts]
    ends = itertools.accumulate(share for _, share in parts)
    return [(name, end - share, end) for (name, share), end in zip(parts, ends, strict=True)]
