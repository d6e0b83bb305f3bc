"""From the pages of one server to what the counters gained."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stallscope.engines.engine import LAZY, Signal
from stallscope.run.saved import Page
from stallscope.signals.counters import Counters
from stallscope.signals.pages.pairing import Span, counters, pair, size

_NEGLIGIBLE_SHARE = 0.05


@dataclass(frozen=True)
class Window(Counters):
    """`pages` are those that count, the earlier first. `dropped` series were in only one.

    `moments` has the values of each engine on each page. `engines` is empty if there is only one.
    """

    span: Span
    pages: tuple[Page, ...]
    gains: dict[str, float]
    moments: tuple[Mapping[str, float], ...]
    dropped: tuple[str, ...] = ()
    engines: dict[str, "Window"] = field(default_factory=dict)

    def levels(self, gauge: Signal) -> list[float]:
        return [values.get(gauge, 0.0) for values in self.moments]


def open_window(given: Sequence[Page]) -> Window:
    """More than two pages must be of one run. Those between give only their gauges."""
    between: list[Page] = []
    if len(given) > 2:
        first, *between, last = sorted(given, key=size)
        given = first, last
    span, pages = pair(*given) if len(given) > 1 else (Span.SINCE_START, tuple(given))
    engines = {}
    for name in pages[-1].engines:
        if all(name in page.engines for page in pages):
            own = tuple(page.engines[name] for page in pages)
            more = (page.engines[name] for page in between if name in page.engines)
            engines[name] = Window(span, pages, _gains(own)[0], (*own, *more))
    whole = tuple(page.values for page in pages)
    gains, dropped = _gains(whole)
    moments = tuple(values for engine in engines.values() for values in engine.moments)
    moments = moments or (*whole, *(page.values for page in between))
    return Window(span, pages, gains, moments, dropped, engines)


def _gains(pages: Sequence[Mapping[str, float]]) -> tuple[dict[str, float], tuple[str, ...]]:
    if len(pages) == 1:
        return counters(pages[0]), ()
    before, after = map(counters, pages)
    # Before its first request an engine may list nothing. Else the page was cut or filtered.
    lazy = _lazy_series(before, after) if any(before.values()) else list(after)
    before = dict.fromkeys(lazy, 0.0) | before
    gains = {name: value - before[name] for name, value in after.items() if name in before}
    dropped = {name.partition(".")[0] for name in before.keys() ^ after.keys()}
    return gains, tuple(sorted(dropped))


def _lazy_series(before: Mapping[str, float], after: Mapping[str, float]) -> list[str]:
    """Gaps may be listed only from the first stream on, which a warm-up need not be."""
    total = f"{Signal.E2E_S}.sum"
    early = before.get(total, math.inf) <= _NEGLIGIBLE_SHARE * after.get(total, 0)
    gaps = early and not any(name.startswith(Signal.TOKEN_GAP_S) for name in before)
    return [n for n in after if n in LAZY or (gaps and n.startswith(Signal.TOKEN_GAP_S))]


def shows_a_queue(window: Window) -> bool:
    seen = zip(window.levels(Signal.WAITING), window.levels(Signal.RUNNING), strict=True)
    return any(waiting >= max(running / 2, 1) for waiting, running in seen)
