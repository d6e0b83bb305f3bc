"""How one engine's log is parsed: its line format, and a rule for each message."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stallscope.engines.logs.start import Line, Start

GIB = 2**30
# The longest prefix that a log collector may put before a line.
PREFIX_CHARS = 400
TIME_OF_DAY = r"(?P<h>\d\d):(?P<m>\d\d):(?P<s>\d\d(?:\.\d{1,9})?)"

Found = re.Match[str]
Handler = Callable[[Start, Found], None]


def pattern(text: str) -> re.Pattern[str]:
    """`<N>` stands for a number and `<I>` for a whole one, each as a group."""
    text = text.replace("<N>", r"(\d{1,12}(?:\.\d{1,9})?)").replace("<I>", r"(\d{1,9})")
    return re.compile(text, re.ASCII)


def seconds_of_day(found: Found) -> float:
    return int(found["h"]) * 3600 + int(found["m"]) * 60 + float(found["s"])


@dataclass(frozen=True)
class Rule:
    """`begins` says, from the state so far, whether the message is the first of a new start-up.

    A message that `may_begin` belongs to a new start-up only if that one's first message follows
    it. A message that other programs write too is not `distinctive`. One that is not `timed`
    says nothing of when the start-up began.
    """

    message: re.Pattern[str]
    handle: Handler
    begins: Callable[[Start], bool] | None
    may_begin: bool
    distinctive: bool
    timed: bool = True


@dataclass(frozen=True)
class LogFormat:
    """`split` gives None for a line that is not the engine's. `finish` computes the phases.

    `headless` finds the messages that are told even behind another logger's format, or none. A
    format that `holds` another has that one's lines among its own.
    """

    engine: str
    split: Callable[[str], Line | None]
    finish: Callable[[Start], None]
    headless: re.Pattern[str] | None = None
    holds: str | None = None
    rules: list[Rule] = field(default_factory=list)

    def on(
        self,
        *wordings: str,
        begins: Callable[[Start], bool] | None = None,
        may_begin: bool = False,
        distinctive: bool = True,
        timed: bool = True,
    ) -> Callable[[Handler], Handler]:
        """Only the start of a message counts, so that a logged prompt is not taken for one."""

        def register(handle: Handler) -> Handler:
            self.rules.extend(
                Rule(pattern(w), handle, begins, may_begin, distinctive, timed) for w in wordings
            )
            return handle

        return register

    def states(self, *wordings: str) -> Callable[[Handler], Handler]:
        """For a message that only describes the server."""
        return self.on(*wordings, distinctive=False, timed=False)

    def marks(self, message: str, name: str, *, distinctive: bool = True) -> None:
        self.on(message, distinctive=distinctive)(lambda start, found: start.mark(name))

    def answers(self, *wordings: str) -> None:
        self.on(*wordings)(lambda start, found: start.answer())

    def falls_back(self, name: str, value: str, *wordings: str, **options: Any) -> None:
        """The engine gave up a setting, and uses `value`. The `options` are those of `on`."""
        self.on(*wordings, **options)(lambda start, found: start.uses(name, value, fell_back=True))

    def adds(self, name: str, *wordings: str) -> None:
        self.on(*wordings)(lambda start, found: start.add(name, float(found[1])))

    def notes(self, *wordings: str, **facts: object) -> None:
        self.on(*wordings)(lambda start, found: start.facts.update(facts))

    def ends(self, *, stopping: tuple[str, ...], crashed: tuple[str, ...]) -> None:
        """The first of these messages counts, since errors follow a stop and a stop follows a
        crash.
        """
        self.on(*stopping, distinctive=False)(lambda start, found: start.end(crashed=False))
        self.on(*crashed)(lambda start, found: start.end(crashed=True))


def note_count(start: Start, name: str, digits: str) -> None:
    if digits.isdecimal() and 0 < int(digits) < 2**31:
        start.deployed[name] = int(digits)


def has_begun(start: Start) -> bool:
    return start.opened or has_served(start) or "crashed" in start.facts


def has_served(start: Start) -> bool:
    return start.answering or start.tally.has_served or start.slots.has_timed
