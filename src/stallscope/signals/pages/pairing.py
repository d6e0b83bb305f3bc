"""Whether two pages are of one run of one server, and which is the later."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from itertools import pairwise

from stallscope.engines.engine import GAUGES
from stallscope.errors import InputError
from stallscope.run.saved import STARTUP_MARK, Page
from stallscope.signals.counters import buckets

# The start is worked out from the boot time, which moves by whole seconds as the clock is adjusted.
_SAME_START_S, _TICK_S = 2, 0.005
# Files whose times are this close may have been copied together, in any order.
_COPIED_TOGETHER_S = 5


class Span(Enum):
    BETWEEN = auto()
    # Between pages given in reverse, of a server that does not say when it started.
    REVERSED = auto()
    SINCE_START = auto()
    # Or the pages are of two replicas.
    SINCE_RESTART = auto()


def pair(first: Page, second: Page) -> tuple[Span, tuple[Page, ...]]:
    """The pages that count, the earlier first."""
    _check_same_kind(first, second)
    if first.started_s is not None and second.started_s is not None:
        apart_s = second.started_s - first.started_s
        if abs(apart_s) > _SAME_START_S or abs(apart_s - round(apart_s)) > _TICK_S:
            return Span.SINCE_RESTART, (second if apart_s > 0 else first,)
    dated = have_start_times(first, second)
    changes = list(_changes(first, second, by_bucket=not dated))
    fell, rose = min(changes, default=0) < 0, max(changes, default=0) > 0
    other_marks = any(second.marks.get(name, mark) != mark for name, mark in first.marks.items())
    if (fell and rose) or other_marks:
        return Span.SINCE_RESTART, (first if _saved_after(first, second) else second,)
    if not (fell or (not rose and size(second) < size(first))):
        later, earlier = second, first
    else:
        later, earlier = first, second
    if not dated and (fell or rose) and _saved_after(earlier, later):
        return Span.SINCE_RESTART, (earlier,)
    return Span.BETWEEN if dated or later is second else Span.REVERSED, (earlier, later)


def have_start_times(first: Page, second: Page) -> bool:
    """Whether a restart, or another replica, would certainly show."""
    started = first.started_s is not None and second.started_s is not None
    return started or (STARTUP_MARK in first.marks and STARTUP_MARK in second.marks)


def counters(values: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if name not in GAUGES}


def _check_same_kind(first: Page, second: Page) -> None:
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


def _saved_after(page: Page, other: Page) -> bool:
    if page.saved_s is None or other.saved_s is None:
        return False
    return page.saved_s - other.saved_s > _COPIED_TOGETHER_S


def size(page: Page) -> float:
    return sum(counters(page.values).values())


def _changes(first: Page, second: Page, *, by_bucket: bool) -> Iterator[float]:
    """A busier replica is ahead in every total, but rarely in each bucket of each engine too."""
    parts = [(own, second.engines.get(name, {})) for name, own in first.engines.items()]
    for before, after in ((first.values, second.values), *parts):
        gains = {name: v - before[name] for name, v in counters(after).items() if name in before}
        yield from gains.values()
        for histogram in {n.partition(".le.")[0] for n in gains if by_bucket and ".le." in n}:
            cumulative = [0.0, *(count for _, _, count in buckets(gains, histogram))]
            yield from (count - below for below, count in pairwise(cumulative))
