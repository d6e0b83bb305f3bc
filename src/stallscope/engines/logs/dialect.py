"""How one engine's log is read: what a line looks like, and what each message means."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from stallscope.engines.logs.start import Line, Start

GIB = 2**30
# What a collector puts before a line is not longer than this.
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
    """`begins` says, from the notes so far, whether the message is the first of another start.

    A message that other programs write too is not `telling`.
    """

    message: re.Pattern[str]
    handle: Handler
    begins: Callable[[Start], bool] | None
    telling: bool


@dataclass(frozen=True)
class Dialect:
    """`split` gives None for a line that is not the engine's. `finish` works out the phases."""

    engine: str
    split: Callable[[str], Line | None]
    finish: Callable[[Start], None]
    rules: list[Rule] = field(default_factory=list)

    def on(
        self, message: str, *, begins: Callable[[Start], bool] | None = None, telling: bool = True
    ) -> Callable[[Handler], Handler]:
        """Only the start of a message counts, so that a logged prompt is not taken for one."""

        def register(handle: Handler) -> Handler:
            self.rules.append(Rule(pattern(message), handle, begins, telling))
            return handle

        return register

    def marks(self, message: str, name: str, *, telling: bool = True) -> None:
        self.on(message, telling=telling)(lambda start, found: start.mark(name))

    def adds(self, message: str, name: str) -> None:
        self.on(message)(lambda start, found: start.add(name, float(found[1])))

    def notes(self, message: str, **facts: object) -> None:
        self.on(message)(lambda start, found: start.facts.update(facts))


def is_under_way(start: Start) -> bool:
    return start.opened or has_served(start)


def has_served(start: Start) -> bool:
    return start.answering or bool(start.tally.reports() or start.tally.timings())
