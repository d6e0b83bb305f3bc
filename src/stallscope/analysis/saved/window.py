"""From one or two pages to what the counters gained."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from stallscope.engines.engine import GAUGES, Signal
from stallscope.errors import InputError
from stallscope.run.saved import Page

_LATE = {Signal.PREEMPTIONS.value, Signal.CACHED_PROMPT_TOKENS.value}
# The start is worked out from the boot time, which moves as the clock is adjusted.
_SAME_START_S = 2


class Span(Enum):
    BETWEEN = auto()
    # Between pages given in reverse, of a server that does not say when it started.
    REVERSED = auto()
    SINCE_START = auto()
    SINCE_RESTART = auto()


@dataclass(frozen=True)
class Window:
    """`pages` are those that count, the earlier first. `dropped` series were in only one."""

    span: Span
    pages: tuple[Page, ...]
    gains: dict[str, float]
    dropped: tuple[str, ...] = ()

    def gained(self, name: str) -> float:
        return self.gains.get(name, 0.0)

    def mean(self, histogram: str) -> float | None:
        count, total = self.gained(f"{histogram}.count"), self.gains.get(f"{histogram}.sum")
        return total / count if count >= 1 and total is not None else None

    def levels(self, gauge: Signal) -> list[float]:
        return [page.values.get(gauge, 0.0) for page in self.pages]


def open_window(pages: Sequence[Page]) -> Window:
    if len(pages) == 1:
        return _since_start(pages[0], Span.SINCE_START)
    first, second = pages
    _check_same_server(first, second)
    dated = False
    if first.started_s is not None and second.started_s is not None:
        if abs(second.started_s - first.started_s) > _SAME_START_S:
            return _since_start(
                first if first.started_s > second.started_s else second, Span.SINCE_RESTART
            )
        dated = True
    changes = [
        v - first.values[name] for name, v in _counters(second).items() if name in first.values
    ]
    if min(changes, default=0) < 0 < max(changes):
        return _since_start(second, Span.SINCE_RESTART)
    if min(changes, default=0) < 0 or (not any(changes) and _size(second) < _size(first)):
        return _between(second, first, Span.BETWEEN if dated else Span.REVERSED)
    return _between(first, second, Span.BETWEEN)


def _check_same_server(first: Page, second: Page) -> None:
    if first.engine != second.engine:
        names = first.engine, second.engine
    elif first.models and second.models and not set(first.models) & set(second.models):
        names = ", ".join(first.models), ", ".join(second.models)
    else:
        return
    raise InputError(
        f"the pages are of different servers: {first.file} has {names[0]}, and {second.file} has "
        f"{names[1]}; give two pages of one server, or one page alone"
    )


def _counters(page: Page) -> dict[str, float]:
    return {name: value for name, value in page.values.items() if name not in GAUGES}


def _size(page: Page) -> float:
    return sum(_counters(page).values())


def _since_start(page: Page, span: Span) -> Window:
    return Window(span, (page,), _counters(page))


def _between(earlier: Page, later: Page, span: Span) -> Window:
    before, after = _counters(earlier), _counters(later)
    # An engine may list a series only from its first event on. Else the page was cut or filtered.
    lazy = after.keys() if not any(before.values()) else after.keys() & _LATE
    before = dict.fromkeys(lazy, 0.0) | before
    gains = {name: value - before[name] for name, value in after.items() if name in before}
    dropped = {name.partition(".")[0] for name in before.keys() ^ after.keys()}
    return Window(span, (earlier, later), gains, tuple(sorted(dropped)))
