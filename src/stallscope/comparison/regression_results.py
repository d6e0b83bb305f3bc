"""What `bisect` and `gate` return. The field names are the keys of `--json`."""

from typing import Literal

import msgspec

from stallscope.comparison.agreement import Agreement
from stallscope.comparison.results import Explained, Ratio

GateVerdict = Literal["pass", "slower", "failing", "inconclusive", "no-start"]


class Culprit(msgspec.Struct, frozen=True):
    """One flag, variable or value of `--over`, or several that slow the server only together.

    `ratio` is of the good server with it over the one without. `settings` has each one's name.
    """

    change: str
    settings: tuple[str, ...]
    ratio: float
    low: float
    high: float


class Tried(msgspec.Struct, frozen=True):
    """The good server with `changes`. `ratio` is over the good one, or None if it did not start."""

    changes: tuple[str, ...]
    starts: int
    ratio: float | None
    error: str | None


class Bisection(msgspec.Struct, frozen=True, kw_only=True):
    """`mended` is the bad command without the culprits, and `left` its ratio over the good one.

    `answers` sets its logprobs beside the bad command's.
    """

    run: str
    ending: Literal["found", "not-slower", "interrupted"]
    summary: str
    metric: str
    slowdown: Ratio | None
    culprits: tuple[Culprit, ...]
    mended: str | None
    left: Ratio | None
    answers: Agreement | None = None
    differences: tuple[str, ...]
    starts: int
    tried: tuple[Tried, ...]
    explanation: tuple[Explained, ...]
    warnings: tuple[str, ...]


class Gate(msgspec.Struct, frozen=True, kw_only=True):
    """`a` and `b` are URLs. `ratio` is B over A; its interval holds however often it was read."""

    a: str
    b: str
    verdict: GateVerdict
    summary: str
    metric: str
    detect: float
    ratio: Ratio | None
    pairs: int
    seconds: float
    warnings: tuple[str, ...]
